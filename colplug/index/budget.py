"""How much work each stage of a search does. All of the shortlist's tuning is in this file.

The numbers were fitted on SciFact and SQuAD with `benchmarks.search`, and on simulated tables of
up to a million passages with `benchmarks.scale`.
"""

from typing import NamedTuple

from colplug.utils.cores import cores

EXHAUSTIVE_VECTORS = 30_000  # Up to here, scoring every passage is as quick as using an index.

# Candidate generation. Up to this many (passage, centroid) pairs, which is about 25,000 passages of
# 120 vectors, scanning them all beats the inverted lists.
SCAN_ENTRIES = 2_500_000
PASSAGES_PER_CORE = 200_000  # A search takes one core for each so many passages,
VECTORS_PER_CORE = 250_000  # or for each so many vectors in its shortlist, as pages have many.
_MIN_CANDIDATES = 1_024
_MIN_CANDIDATE_VECTORS = 40_000  # Short passages are cheap, so there can be more of them.
_CANDIDATES_PER_HIT = 8
_CANDIDATES_PER_ROOT = 2  # A large table gets this many times the square root of its passages.
_LEAST_NARROWING = 2  # A stage is worth running only if it drops at least half of what it is given.

# Inverted lists, in a table of the reference size. Each grows four times with a tenfold table.
_REFERENCE_PASSAGES = 100_000
_GROWTH_EXPONENT = 0.6
_POSTINGS_PER_TOKEN = 10_000
_SCORED_BY_MEAN = 28_000
_SCORED_BY_CENTROIDS = 1_500

# Rescoring. The stop rule needs a sample of the estimates' errors before it can be trusted.
_BASE_RESCORED = 16
_RESCORED_PER_HIT = 1.2
_SAMPLE_VECTORS = 10_000  # What the sample may cost.
_MAX_SAMPLE = 100  # In passages, before the part that grows with the table.
_SAMPLE_EXPONENT = 0.4  # The more passages are left unscored, the more a sound sample is worth.
_USUAL_K = 10
_USUAL_RESCORED = _BASE_RESCORED + _RESCORED_PER_HIT * _USUAL_K  # These count towards the sample.
_MISSED_SHARE = 0.02  # Of the best k, what may be expected to stay unscored.


class SearchBudget(NamedTuple):
    """The limits of one search, in the order of its stages."""

    k: int
    exhaustive: bool
    """Whether so few passages can match that all are scored by MaxSim, with no index."""
    cores: int
    scan_entries: int
    """With more entries than this to scan, the inverted lists choose which passages to estimate."""
    postings_per_token: int
    """How much of the inverted lists each query token reads, to vote for passages."""
    max_scored_by_mean: int
    """Of the passages with the most votes, how many are scored by their mean vectors."""
    max_scored_by_centroids: int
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
    ) -> SearchBudget:
        """The budget for the best `k` of the `matching` passages, in a table of `passages`."""
        mean_length = max(mean_length, 1)
        sample = min(_SAMPLE_VECTORS / mean_length, _MAX_SAMPLE) + matching**_SAMPLE_EXPONENT
        extra_sample = max(sample - _USUAL_RESCORED, 0) * effort
        min_rescored = int(_BASE_RESCORED + _RESCORED_PER_HIT * k + extra_sample)

        for_short = _MIN_CANDIDATE_VECTORS // mean_length
        for_many = _CANDIDATES_PER_ROOT * matching**0.5
        pool = max(_MIN_CANDIDATES, for_short, for_many)
        candidates = max(int((pool + _CANDIDATES_PER_HIT * k) * effort), min_rescored)

        growth = effort * (passages / _REFERENCE_PASSAGES) ** _GROWTH_EXPONENT
        least_input = _LEAST_NARROWING * candidates
        useful_cores = max(
            passages // PASSAGES_PER_CORE,
            int(min(pool, matching) * mean_length) // VECTORS_PER_CORE,
        )
        few_vectors = matching * mean_length <= EXHAUSTIVE_VECTORS
        few_passages = matching <= _LEAST_NARROWING * min_rescored
        return cls(
            k=k,
            exhaustive=few_vectors or few_passages,
            cores=min(cores(), useful_cores) if useful_cores > 1 else 1,
            scan_entries=int(SCAN_ENTRIES * effort),
            postings_per_token=max(int(_POSTINGS_PER_TOKEN * growth), least_input),
            max_scored_by_mean=max(int(_SCORED_BY_MEAN * growth), least_input),
            max_scored_by_centroids=max(int(_SCORED_BY_CENTROIDS * growth), least_input),
            candidates=candidates,
            min_rescored=min_rescored,
            allowed_misses=_MISSED_SHARE * k / effort**2,
        )
