"""The trial that a fast path must pass: it has to be faithful to float32, and quicker."""

import logging
import time

import numpy as np

from colplug.encoding.calibration_texts import CHECK_PASSAGES, CHECK_QUERIES, OTHER_LANGUAGES
from colplug.encoding.protocol import DEFAULT_WINDOW
from colplug.encoding.text_model import Network
from colplug.encoding.windows import Splitter, Task, Window, WindowSize
from colplug.utils.arrays import TokenVectors

logger = logging.getLogger(__name__)

MIN_COSINE = 0.995
"""For each group of check texts, between token vectors from which their mean was subtracted."""

_TIMED_RUNS = 3  # The first one warms up, and the best one counts.

type Samples = dict[str, TokenVectors]
"""Unit token vectors, for each group of check texts."""


class Trial:
    """The check texts as one model's windows, to be run by each of its networks."""

    def __init__(self, splitter: Splitter) -> None:
        def windows(texts: tuple[str, ...], task: Task) -> list[Window]:
            size = WindowSize(DEFAULT_WINDOW, overlap=0)
            return [window for of_text in splitter.split(texts, task, size) for window in of_text]

        self._groups = {
            "queries": windows(CHECK_QUERIES, "query"),
            "passages": windows(CHECK_PASSAGES, "document"),
            # ModernBERT's local layers attend to 128 tokens, which only a long text exceeds.
            "long text": windows((" ".join(CHECK_PASSAGES),), "document"),
            "other languages": windows(OTHER_LANGUAGES, "document"),
        }

    def samples(self, network: Network) -> Samples:
        samples = {}
        for group, windows in self._groups.items():
            if windows:
                outputs = zip(network.run(windows), windows, strict=True)
                vectors = np.concatenate([output[window.kept] for output, window in outputs])
                samples[group] = _unit(vectors)
        return samples

    def seconds(self, network: Network, copies: int = 1) -> float:
        """The time that the network takes for the queries, and then for copies of the passages."""
        times = []
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            network.run(self._groups["queries"])
            network.run(self._groups["passages"] * copies)
            times.append(time.perf_counter() - start)
        return min(times)


def centred_cosines(samples: Samples, reference: Samples) -> dict[str, float]:
    """Each group's mean cosine to the reference, after the reference's mean vector is subtracted.

    Many models put all their vectors in a narrow cone. There even unrelated tokens have a plain
    cosine near 1, and only the differences from the mean decide a ranking.
    """
    mean = np.concatenate(list(reference.values())).mean(axis=0)
    return {
        group: float((_unit(samples[group] - mean) * _unit(vectors - mean)).sum(axis=1).mean())
        for group, vectors in reference.items()
    }


def is_faithful(samples: Samples, reference: Samples, precision: str) -> bool:
    cosines = centred_cosines(samples, reference)
    figures = ", ".join(f"{cosine:.4f} on {group}" for group, cosine in cosines.items())
    logger.info("%s: its centred cosine to float32 is %s.", precision, figures)
    return all(cosine >= MIN_COSINE for cosine in cosines.values())  # A NaN fails too.


def is_quicker(seconds: float, reference_seconds: float, precision: str) -> bool:
    logger.info("%s: %.1f times the speed of float32.", precision, reference_seconds / seconds)
    return seconds < reference_seconds


def _unit(vectors: TokenVectors) -> TokenVectors:
    with np.errstate(all="ignore"):  # float16 may have overflowed.
        unit: TokenVectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return unit
