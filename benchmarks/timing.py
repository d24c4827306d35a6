"""Timing contenders in turn, so that a change in the machine's load hits all of them alike."""

import time
from typing import Protocol

import numpy as np


class Contender(Protocol):
    def prepare(self) -> None:
        """Untimed: put fresh gradients in place."""

    def step(self) -> None:
        """Timed, and finished on return."""


def alternate(contenders: dict[str, Contender], repeats: int) -> dict[str, dict[str, float]]:
    """Median and quartiles in milliseconds, after warm-up."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats + 2):
        for name, contender in contenders.items():
            contender.prepare()
            time.sleep(0.02)  # lets the last contender's OpenMP threads stop spinning
            start = time.perf_counter()
            contender.step()
            samples[name].append(time.perf_counter() - start)
    quartiles = {name: np.percentile(s[2:], [25, 50, 75]) * 1000 for name, s in samples.items()}
    return {name: dict(zip(("low", "ms", "high"), q)) for name, q in quartiles.items()}


def check_agreement(changes: dict[str, np.ndarray], tolerance: float) -> None:
    """Stop unless every contender has moved the weights as the first one has."""
    (first, expected), *others = changes.items()
    for name, change in others:
        error = np.linalg.norm(change - expected) / np.linalg.norm(expected)
        if not error < tolerance:
            raise SystemExit(f"{name} and {first} disagree: relative error {error:.3g}")
