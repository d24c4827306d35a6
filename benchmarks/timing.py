"""Timing contenders in turn, so that a change in the machine's load hits all of them alike."""

import resource
import time
from typing import Protocol

import numpy as np


class Contender(Protocol):
    def prepare(self) -> None:
        """Untimed: put fresh gradients in place."""

    def step(self) -> None:
        """Timed, and finished on return."""


def alternate(contenders: dict[str, Contender], repeats: int) -> dict[str, dict[str, float]]:
    """Median and quartiles in milliseconds, and memory newly touched in a step, after warm-up."""
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in contenders}
    for _ in range(repeats + 2):
        for name, contender in contenders.items():
            contender.prepare()
            time.sleep(0.02)  # lets the last contender's OpenMP threads stop spinning
            faults, start = page_faults(), time.perf_counter()
            contender.step()
            samples[name].append((time.perf_counter() - start, page_faults() - faults))
    results = {}
    for name, pairs in samples.items():
        seconds, faults = np.transpose(pairs[2:])
        low, median, high = np.percentile(seconds * 1000, [25, 50, 75])
        new_mb = np.median(faults) * resource.getpagesize() / 1e6
        results[name] = {"ms": median, "low": low, "high": high, "new_mb": new_mb}
    return results


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def check_agreement(changes: dict[str, np.ndarray], tolerance: float) -> None:
    """Stop unless every contender has moved the weights as the first one has."""
    (first, expected), *others = changes.items()
    for name, change in others:
        error = np.linalg.norm(change - expected) / np.linalg.norm(expected)
        if not error < tolerance:
            raise SystemExit(f"{name} and {first} disagree: relative error {error:.3g}")
