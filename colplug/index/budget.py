"""How much work each stage of a search does. All of the shortlist's tuning is in this file.

The numbers were fitted on SciFact and SQuAD with `benchmarks.search`, and on simulated tables of
up to a million passages with `benchmarks.scale`.
"""

from dataclasses import dataclass

from colplug.utils.parallel import cores

EXHAUSTIVE_VECTORS = 30_000  # Up to here, scoring every passage is as quick as using an index.

# Candidate generation.
SCAN_ENTRIES = 2_500_000  # Up to this many (passage, centroid) pairs, a scan beats inverted lists.
PASSAGES_PER_CORE = 200_000  # A search takes one core for each so many passages.
_MIN_CANDIDATES = 1_024
_MIN_CANDIDATE_VECTORS = 40_000  # Short passages are cheap, so there can be more of them.
_CANDIDATES_PER_HIT = 8

# Inverted lists, in a table of the reference size. Each grows four times with a tenfold table.
_REFERENCE_PASSAGES = 100_000
_GROWTH_EXPONENT = 0.6
_POSTINGS_PER_TOKEN = 10_000
_MEANS_SCORED = 28_000
_CENTROID_SCORED = 1_500

# Rescoring. The stop rule needs a sample of the estimates' errors before it can be trusted.
_BASE_RESCORED = 16
_RESCORED_PER_HIT = 1.2
_SAMPLE_VECTORS = 10_000  # What the sample may cost.
_MAX_SAMPLE = 100  # In passages, before the part that grows with the table.
_SAMPLE_EXPONENT = 0.4  # The more passages are left unscored, the more a sound sample is worth.
_SAMPLE_IN_BASE = 28  # The part of the sample that the base and ten hits already give.
_MISSED_SHARE = 0.02  # Of the best k, what may be expected to stay unscored.


@dataclass(frozen=True)
class SearchBudget:
    """The limits of one search, in the order of its stages."""

    k: int
    exhaustive: bool
    """Whether so few passages can match that all are scored by MaxSim, with no index."""
    cores: int
    scan_entries: int
    """With more entries than this to scan, the inverted lists choose which passages to estimate."""
    postings_per_token: int
    """How much of the inverted lists each query token reads, to vote for passages."""
    means_scored: int
    """Of the passages with the most votes, how many are scored by their mean vectors."""
    centroid_scored: int
    """Of the best of those, how many are scored by their centroids."""
    candidates: int
    """The length of the shortlist."""
    min_rescored: int
    """How many candidates are scored by MaxSim before the stop rule is asked."""
    allowed_misses: float
    """How many of the best k may be expected among the candidates that stay unscored."""

    @classmethod
    def for_query(
        cls, k: int, *, effort: float, matching: int, passages: int, mean_length: float
    ) -> "SearchBudget":
        """The budget for the best `k` of the `matching` passages, in a table of `passages`."""
        mean_length = max(mean_length, 1)
        sample = min(_SAMPLE_VECTORS / mean_length, _MAX_SAMPLE) + matching**_SAMPLE_EXPONENT
        extra_sample = max(sample - _SAMPLE_IN_BASE, 0) * effort
        min_rescored = int(_BASE_RESCORED + _RESCORED_PER_HIT * k + extra_sample)

        pool = max(_MIN_CANDIDATES, _MIN_CANDIDATE_VECTORS // mean_length, 2 * matching**0.5)
        candidates = max(int((pool + _CANDIDATES_PER_HIT * k) * effort), min_rescored)

        growth = effort * (passages / _REFERENCE_PASSAGES) ** _GROWTH_EXPONENT
        return cls(
            k=k,
            exhaustive=matching * mean_length <= EXHAUSTIVE_VECTORS or matching <= 2 * min_rescored,
            cores=max(1, min(cores(), passages // PASSAGES_PER_CORE)),
            scan_entries=int(SCAN_ENTRIES * effort),
            postings_per_token=max(int(_POSTINGS_PER_TOKEN * growth), 2 * candidates),
            means_scored=max(int(_MEANS_SCORED * growth), 2 * candidates),
            centroid_scored=max(int(_CENTROID_SCORED * growth), 2 * candidates),
            candidates=candidates,
            min_rescored=min_rescored,
            allowed_misses=_MISSED_SHARE * k / effort**2,
        )
