"""Rescores a shortlist by MaxSim only as far as it needs to.

The candidates scored so far show how far the estimates are from the true scores. That gives each
unscored candidate's chance of beating the k-th best score. Scoring stops once those chances add up
to less than the budget's `allowed_misses`.
"""

import numpy as np

from colplug.index.budget import SearchBudget
from colplug.index.shortlist import Shortlist
from colplug.quantization.maxsim import Operands, score_range
from colplug.simd.jit import helper, kernel
from colplug.utils.arrays import Floats, Mask

# Errors are taken to be logistic, at this scale for each standard deviation. 0.55 would match a
# normal distribution, but large errors are commoner than that.
_LOGISTIC_SCALE = 0.65
_NO_CHANCE = 11  # So many scales below the score to beat, a candidate is not counted.
_BISECTIONS = 14
_LEAST_STEP = 8  # Candidates that are scored between two looks at the rule.
_STEP_DIVISOR = 3  # A step also takes one candidate for so many that are scored.

# A hard query would go on for long. So beyond this many scored candidates for each of the k, the
# allowed misses grow, by up to `_MOST_LENIENCE` times.
_EASY_PER_HIT = 5
_MOST_LENIENCE = 3


def score_until_sure(
    operands: Operands,
    fetched: int,
    shortlist: Shortlist,
    bm25_part: Floats,
    scores: Floats,
    scored: int,
    budget: SearchBudget,
) -> tuple[int, int]:
    """Fill `scores` from `scored` on, until the rest are unlikely to be among the best.

    `operands` hold the vectors of the next `fetched` candidates, and `bm25_part` what is added to
    each candidate's MaxSim. Returns how many candidates are now scored, and how many should be:
    more than that only if the vectors ran out.
    """
    min_rescored = min(budget.min_rescored, len(scores))
    return _score_until_sure(
        operands,
        fetched,
        shortlist.estimates,
        shortlist.is_original,
        bm25_part,
        scores,
        scored,
        budget.k,
        min_rescored,
        budget.allowed_misses,
    )


@kernel
def _score_until_sure(
    operands: Operands,
    fetched: int,
    estimates: Floats,
    is_original: Mask,
    bm25_part: Floats,
    scores: Floats,
    scored: int,
    k: int,
    min_rescored: int,
    allowed_misses: float,
) -> tuple[int, int]:
    """Every array has shape (candidates,). Passage 0 of `operands` is candidate `scored`."""
    first = scored
    target = max(min_rescored, scored + 1)
    while scored < min(target, first + fetched):
        # Small steps: each may raise the score to beat, and so lower what is wanted.
        step_end = max(min_rescored, scored + _LEAST_STEP + scored // _STEP_DIVISOR)
        stop = min(target, first + fetched, step_end)
        score_range(operands, scored - first, stop - first, scores[first:])
        for i in range(scored, stop):
            scores[i] += bm25_part[i]
        scored = stop
        if scored >= min_rescored:
            lenience = min(max(scored / max(min_rescored, _EASY_PER_HIT * k), 1), _MOST_LENIENCE)
            target = _target(estimates, is_original, scores[:scored], k, allowed_misses * lenience)
    return scored, target


@helper
def _target(estimates: Floats, is_original: Mask, scores: Floats, k: int, misses: float) -> int:
    """How many candidates to score, so that `misses` of the best k are expected among the rest."""
    bias, deviation = _errors(estimates, is_original, scores)
    score_to_beat = _kth_best(scores, k)
    for i in range(len(estimates) - 1, len(scores) - 1, -1):
        gap = (score_to_beat - bias - estimates[i]) / (_LOGISTIC_SCALE * deviation)
        if gap < _NO_CHANCE:
            misses -= 1 / (1 + np.exp(gap))
            if misses < 0:
                return i + 1
    return len(scores)


@helper
def _errors(estimates: Floats, is_original: Mask, scores: Floats) -> tuple[float, float]:
    """The mean and standard deviation of score less estimate.

    Near-copies are no new evidence, so they cannot narrow the deviation. They can widen it, which
    matters where a filter leaves little else.
    """
    originals = 0
    total = 0.0
    for i in range(len(scores)):
        originals += is_original[i]
        total += is_original[i] * (np.float64(scores[i]) - estimates[i])
    mean = total / originals

    squares = 0.0
    originals_squares = 0.0
    for i in range(len(scores)):
        square = (np.float64(scores[i]) - estimates[i] - mean) ** 2
        squares += square
        originals_squares += is_original[i] * square
    return mean, np.sqrt(max(originals_squares / originals, squares / len(scores), 1e-30))


@helper
def _kth_best(scores: Floats, k: int) -> np.float32:
    """Just under the k-th highest score, by bisection."""
    low: np.float32 = scores[0]
    high = scores[0]
    for i in range(len(scores)):
        low = min(low, scores[i])
        high = max(high, scores[i])
    for _ in range(_BISECTIONS):
        middle = np.float32((low + high) / 2)
        above = 0
        for i in range(len(scores)):
            above += scores[i] >= middle
        if above >= k:
            low = middle
        else:
            high = middle
    return low
