"""Unedited loops over every kind of model, beside stock MXNet and PyTorch."""

from argparse import Namespace
from functools import partial
from statistics import geometric_mean
from typing import Any

from mxamp._mxnet.runtime import onednn_bfloat16

import gluon_kit
from models import MODELS
from timing import (
    Contender,
    Figures,
    check_agreement,
    chosen,
    optional_passes,
    side_by_side,
)

FORMS = {
    "train": "Training, hybridized",
    "infer": "Inference, hybridized",
    "eager": "Training, not hybridized",
    "module": "Training, as a Module",
}
PEERS = ["stock", "pytorch", "compiled"]
LEGEND = """mxamp's speed over each peer, and over itself without a -pass. Beside stock MXNet: the
extra seconds of the first step, and the share of its peak memory above the imports."""


def contenders(name: str, form: str, options: Namespace) -> dict[str, Contender]:
    plain = partial(gluon_kit.make_step, name, form)
    found = {"stock": Contender(plain), "mxamp": Contender(plain, options.dtype)}
    for peer in chosen(options.peers, PEERS):
        if peer != "stock" and name in MODELS:
            from torch_kit import make_step

            settings = onednn_bfloat16().is_fast, peer == "compiled"
            found[peer] = Contender(partial(make_step, name, form, *settings))
    for each in optional_passes() if options.ablate else ():
        found[f"-{each}"] = Contender(plain, options.dtype, each)
    return found


def columns(found: dict[str, Figures]) -> Figures:
    stock, own = found["stock"], found["mxamp"]
    return {
        "stock ms": stock["ms"],
        "mxamp ms": own["ms"],
        "first +s": own["first_s"] - stock["first_s"],
        "memory": stock["memory"],
        **{name: each["speed"] for name, each in found.items() if name != "mxamp"},
    }


def summary(rows: list[Figures]) -> dict[str, Figures]:
    mean, worst = {}, {}
    for key in dict.fromkeys(key for row in rows for key in row if not key.endswith(" ms")):
        values = [row[key] for row in rows if key in row]
        worst[key] = (max if key in ("first +s", "memory") else min)(values)
        if key != "first +s":
            mean[key] = geometric_mean(values)
    return {"geometric mean": mean, "worst": worst}


def print_row(label: str, cells: dict[str, Any], heads: list[str]) -> None:
    texts = (f"{x:.2f}" if isinstance(x, float) else x for x in (cells.get(h, "") for h in heads))
    print(f"{label:18}", *(text.rjust(max(len(head), 8)) for head, text in zip(heads, texts)))


def measure_form(form: str, names: list[str], options: Namespace) -> dict[str, Any]:
    print(f"\n{FORMS[form]}")
    results, rows, heads = {}, [], []
    for name in sorted(names, key=lambda name: name not in MODELS):
        try:
            found = side_by_side(
                contenders(name, form, options), options.repeats or 3, options.pairs
            )
        except ChildProcessError as error:
            print(f"{name:18} FAILED, and left out of the mean: {error}")
            results[name] = {"failed": str(error)}
            continue
        # This is loose, since Dropout draws other masks under mxamp.
        check_agreement(
            {f"{k} on {name}": x["result"] for k, x in found.items() if "result" in x}, 0.2
        )
        results[name] = found
        rows.append(columns(found))
        if not heads:
            heads = list(rows[0])
            print_row("", dict(zip(heads, heads)), heads)
        print_row(name, rows[-1], heads)
    for label, cells in (totals := summary(rows)).items():
        print_row(label, cells, heads)
    return {"models": results, **totals}


def measure(options: Namespace) -> dict[str, Any]:
    names = chosen(options.only or list(MODELS), MODELS | gluon_kit.GLUON_ONLY)
    print(LEGEND)
    return {form: measure_form(form, names, options) for form in chosen(options.forms, FORMS)}
