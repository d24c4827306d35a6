from mxamp.training.step import late, outcome

import pytest
from training.late_cases import CALM


@pytest.fixture
def late_early(monkeypatch):
    monkeypatch.setattr(outcome, "CALM_STEPS", CALM)
    monkeypatch.setattr(late.Waits, "SHORT", 0)
    monkeypatch.setenv("MXAMP_KERNELS", "native")


@pytest.fixture
def heard(monkeypatch):
    """The result of each step, once Python has heard it."""
    results = []
    monkeypatch.setattr(late.results, "listeners", [results.append])
    return results
