"""Unedited loops under `mxamp run --amp fastest` beside stock MXNet. See docs/performance.md."""

import argparse
from collections.abc import Callable
from functools import partial

from side_by_side import HEADING, compare  # isort: skip (first, since it sets the threads)

from mxamp.tools.info import facts

from models import SMALL_MODELS
from whole_step import GluonStep, Workload

LARGE = ["mlp", "resnet18", "unet", "prelu", "bert-layer", "decoder"]
LARGE += ["lstm", "gru", "bilstm", "cells"]
WORKLOADS = {
    **{name: Workload(name) for name in [*LARGE, *SMALL_MODELS]},
    **{
        f"{name}-imperative": Workload(name, hybridize=None)
        for name in ["resnet18", "bert-layer", "lstm", *SMALL_MODELS]
    },
    **{
        f"{name}-inference": Workload(name, training=False)
        for name in ["bert-layer", "lstm", *SMALL_MODELS]
    },
}


def plain_step(name: str) -> Callable[[], None]:
    return GluonStep(WORKLOADS[name], "stock").step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--dtype", default="fastest")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--pairs", type=int, default=1, help="of processes")
    options = parser.parse_args()
    print("\n".join(f"{label}: {value}" for label, value in facts()))
    print(f"\n{'':28}{HEADING}")
    for name in options.only:
        result = compare(partial(plain_step, name), options.dtype, options.turns, options.pairs)
        is_slower = result.speedup < 0.95 and result.switch_ms > result.stock_ms + 0.5
        print(f"{name:28}{result}{'  SLOWER' * bool(is_slower)}", flush=True)


if __name__ == "__main__":
    main()
