"""mxamp beside its peers. docs/performance.md has the method and the figures."""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

# Each is a module with a function `measure`, which prints its figures and returns them.
SECTIONS = {
    "models": "speed",
    "operators": "operators",
    "loops": "loops",
    "libraries": "libraries",
    "optimizer": "optimizer",
    "convergence": "convergence",
    "inference": "inference",
    "int8": "int8",
    "conversion": "conversion",
    "cuda": "cuda_adagrad",
}


def names(text: str) -> list[str]:
    return text.split(",")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default models")
    add("--only", type=names, metavar="NAME,...", help="these rows of the section")
    add("--forms", type=names, default=["train"], help="train, infer, eager, module, or all")
    add("--peers", type=names, default=["stock"], help="stock, pytorch, compiled, or all")
    add("--without", type=names, default=[], metavar="PASS,...", help="switch these passes off")
    add("--ablate", action="store_true", help="also run with each pass switched off in turn")
    add("--dtype", default="fastest", choices=["fastest", "bfloat16", "float16"])
    add("--repeats", type=positive, help="turns, timed calls or seeds; each section has a default")
    add("--pairs", type=positive, default=1, help="how often to start the processes anew")
    add("--default-threads", action="store_true", help="leave OMP_NUM_THREADS unset")
    add("--checkpoints", type=Path, metavar="FOLDER", help="real models, with an index.json")
    add("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    options.sections = options.sections or ["models"]
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]}; choose from {', '.join(SECTIONS)}")
    return options


def main() -> None:
    options, results = parse(), {}
    # MXNet reads this on import, and by default takes only half of the cores.
    if not options.default_threads:
        os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    if options.without:
        from timing import chosen, optional_passes

        os.environ["MXAMP_PASSES_OFF"] = ",".join(chosen(options.without, optional_passes()))
    if options.sections != ["cuda"]:  # that section runs where MXNet is not installed
        from mxamp.tools.info import facts

        results["machine"] = dict(facts())
        print("\n".join(f"{label}: {value}" for label, value in results["machine"].items()))
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.sections:
        print()
        results[name] = importlib.import_module(SECTIONS[name]).measure(options)
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(json.dumps(results, indent=1, default=float))


if __name__ == "__main__":
    main()
