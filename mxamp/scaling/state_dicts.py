"""The scaler's saved form, and reading PyTorch's and PaddlePaddle's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from mxamp.scaling.schedule import COUNTER, POSITIVE, Settings, State, checked

import numpy

VERSION = 1

# Their keys and ours.
PADDLE_KEYS = {
    "scale": "loss_scale",
    "incr_ratio": "growth_factor",
    "decr_ratio": "backoff_factor",
    "incr_every_n_steps": "scale_seq_len",
    "decr_every_n_nan_or_inf": "hysteresis",
    "incr_count": "clean_streak",
    "decr_count": "overflow_streak",
    "use_dynamic_loss_scaling": "dynamic",
}
_TORCH_KEYS = {
    "scale": "loss_scale",
    "growth_factor": "growth_factor",
    "backoff_factor": "backoff_factor",
    "growth_interval": "scale_seq_len",
    "_growth_tracker": "clean_streak",
}
_SETTINGS = [field.name for field in fields(Settings)]
_STATE = [field.name for field in fields(State)]


def to_dict(settings: Settings, state: State) -> dict[str, Any]:
    return {"version": VERSION, **asdict(settings), **asdict(state)}


def from_dict(saved: Mapping[str, Any], current: Settings) -> tuple[Settings, State]:
    """Settings that `saved` lacks, being another framework's, stay as in `current`."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"a scaler's state must be a dict, got {type(saved).__name__}")
    if not saved:
        raise ValueError("the scaler state is empty; was it saved from a disabled GradScaler?")
    if "incr_ratio" in saved:
        keys = PADDLE_KEYS
    elif "growth_interval" in saved:
        keys = _TORCH_KEYS
    elif saved.get("version") == VERSION:
        keys = {name: name for name in _SETTINGS + _STATE}
    elif "version" in saved:
        raise ValueError(f"scaler state of version {saved['version']!r} needs a newer mxamp")
    else:
        raise ValueError(f"not an mxamp, PyTorch or PaddlePaddle scaler state: {list(saved)}")
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(f"the scaler state lacks {', '.join(missing)}")
    values = {ours: _plain(saved[theirs]) for theirs, ours in keys.items()}
    state = State(
        **{
            name: checked(name, values[name], *(POSITIVE if name == "loss_scale" else COUNTER))
            for name in _STATE
            if name in values
        }
    )
    # The other frameworks have no limits, so ours make room for their scale.
    values.setdefault("min_scale", min(current.min_scale, state.loss_scale))
    values.setdefault("max_scale", max(current.max_scale, state.loss_scale))
    settings = replace(current, **{name: values[name] for name in _SETTINGS if name in values})
    return settings, replace(state, loss_scale=settings.clamp(state.loss_scale))


def _plain(value: Any) -> Any:
    """PaddlePaddle keeps the scale in an array of one element."""
    return numpy.asarray(value).item() if hasattr(value, "shape") else value
