"""CPU time of packing and of MaxSim for each storage type: python -m benchmarks.kernels"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.measure import report
from colplug.quantization import maxsim
from colplug.quantization.codec import Codec, new_rotation
from colplug.settings import Storage

# The storage, the dimension and the query's length: ColBERTv2's shapes, and then MiniLM's.
CASES: list[tuple[Storage, int, int]] = [
    ("float16", 128, 32),
    ("int4", 128, 32),
    ("int2", 128, 32),
    ("int4", 384, 16),
    ("int1", 384, 8),
    ("int1", 384, 16),
    ("int1", 384, 25),
]
PASSAGES = 100
PASSAGE_TOKENS = (60, 260)
REPEATS = 30


def least_seconds(work: Callable[[], object]) -> float:
    """The CPU time of the quickest of many runs, so compiling does not count."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    for storage, dimension, query_tokens in CASES:
        rng = np.random.default_rng(0)
        lengths = rng.integers(*PASSAGE_TOKENS, size=PASSAGES)
        passages = [rng.standard_normal((length, dimension), np.float32) for length in lengths]
        vectors = rng.standard_normal((query_tokens, dimension), np.float32)
        codec = Codec(storage, dimension, new_rotation(dimension))
        packed = codec.pack(passages)
        query = maxsim.prepare(vectors, codec)
        packing = least_seconds(partial(codec.pack, passages))
        preparing = least_seconds(partial(maxsim.prepare, vectors, codec))
        scoring = least_seconds(partial(maxsim.score, query, packed, codec))
        report(
            f"{storage}, {dimension} dimensions, {query_tokens} query vectors",
            pack_ns_a_token=1e9 * packing / len(packed.codes),
            prepare_us=1e6 * preparing,
            score_ns_a_token=1e9 * scoring / len(packed.codes),
        )


if __name__ == "__main__":
    main()
