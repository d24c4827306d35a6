"""What it takes to run a script's blocks and Modules again, once the script has ended."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mxamp._mxnet import Block
from mxamp._mxnet.gluon import descendants, forget_graph


@contextmanager
def quietened(block: Block, drops_out: bool) -> Iterator[None]:
    """Its hooks do nothing. They stay in place, since a hooked block may take another path."""
    before: list[tuple[Any, dict[str, Any]]] = []
    for each in dict.fromkeys(descendants(block)):
        state, changes = vars(each), dict[str, Any]()
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            changes[name] = dict.fromkeys(state[name], _ignore)
        if state.get("_callback"):
            changes["_callback"] = _ignore
        if not drops_out:
            rates = (name for name in ("_rate", "_dropout") if type(state.get(name)) is float)
            changes.update(dict.fromkeys(rates, 0.0))
        before.append((each, {name: state[name] for name in changes}))
        state.update(changes)
        forget_graph(each)
    try:
        yield
    finally:
        for each, values in before:
            vars(each).update(values)
            forget_graph(each)


def _ignore(*_: object) -> None:
    pass


def module_settings(module: Any) -> dict[str, Any]:
    """The arguments, but for the symbol, that make a Module like this one."""
    names = ("data_names", "label_names", "state_names", "context", "group2ctxs")
    settings = {name: getattr(module, f"_{name}") for name in names}
    group = module._exec_group
    fixed = [name for name in group.param_names if group.grad_req[name] == "null"]
    return {**settings, "fixed_param_names": fixed}
