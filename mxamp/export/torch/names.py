"""Identifiers for the names in a user's model, which may be any text."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable

_LONGEST = 60
# What the written file means by these names, and those that ruff calls ambiguous.
GLOBALS = """
    self super torch nn F Path Model load load_model int min max ValueError l O I
""".split()  # noqa: SIM905
# An attribute must not hide one of nn.Module's own.
MODULE_ATTRIBUTES = """
    add_module apply bfloat16 buffers call_super_init children compile cpu cuda double
    dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu load_state_dict modules mtia named_buffers named_children named_modules
    named_parameters parameters requires_grad_ set_extra_state set_submodule share_memory
    state_dict to to_empty train training type xpu zero_grad T_destination
""".split()  # noqa: SIM905


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)

    def new(self, wish: str, prefix: str = "layer") -> str:
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", wish))[-_LONGEST:].lstrip("_")
        if not stem[:1].isalpha() or stem.startswith("register_"):
            stem = prefix + stem
        name, number = stem, 1
        while name in self._taken or keyword.iskeyword(name):
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name
