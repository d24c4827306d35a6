"""Running an unedited script, which may be written for `mxnet.contrib.amp` and an older numpy."""

from __future__ import annotations

import os
import runpy
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType

from mxamp._mxnet import ScopeDtype, mx
from mxamp._mxnet.dtypes import FASTEST, scope_dtype
from mxamp._mxnet.modern import forking
from mxamp._mxnet.runtime import gpus
from mxamp._util.messages import count, printable
from mxamp.casting import scope
from mxamp.casting.usage import Usage
from mxamp.compiler.backends import bfloat16_choice
from mxamp.kernels import cpu_choice
from mxamp.tools import old_numpy
from mxamp.tools.monitor import Monitor
from mxamp.tools.skip_advice import SkipAdvice
from mxamp.tools.verifying.capture import Capture
from mxamp.tools.verifying.summary import verdicts
from mxamp.training import advice
from mxamp.training.step import late
from mxamp.training.step.outcome import StepResult, skip_cause
from mxamp.training.switch import init

_PACKAGE = "mxnet.contrib.amp"
# The tables in mxnet.contrib.amp.lists, and our function for each. {} is FP16 or BF16.
_LISTS = {
    "{}_FUNCS": "list_lp16_ops",
    "{}_FP32_FUNCS": "list_lp16_fp32_ops",
    "{}_USE_FP32_PARAMS": "list_lp16_use_fp32_params",
    "FP32_FUNCS": "list_fp32_ops",
    "CONDITIONAL_FP32_FUNCS": "list_conditional_fp32_ops",
    "WIDEST_TYPE_CASTS": "list_widest_type_cast",
    "LOSS_OUTPUT_FUNCTIONS": "list_loss_output_functions",
}


def run_script(
    script: str, arguments: Sequence[str], amp: ModuleType, is_module: bool = False
) -> int:
    """As `python script` or `python -m script` would, with `amp` for `mxnet.contrib.amp`.

    A `SystemExit` passes through.
    """
    old_numpy.restore_aliases()
    forking.make_the_default()
    _stand_in_for_contrib_amp(amp)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        # The traceback starts at the script, as Python's own would.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        if remedy := old_numpy.remedy_for(error):
            _tell([remedy])
        return 1
    return 0


def check_script(script: str, is_module: bool) -> None:
    """Only a module's top package is looked for, since finding the rest would run its code."""
    if not is_module:
        if not os.path.exists(script):
            raise ValueError(f"the script {script} does not exist")
        return
    package = script.partition(".")[0]
    if os.sep in script or script.endswith(".py") or not package:
        raise ValueError(f"-m takes the name of a module, such as package.train, not {script}")
    if not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise ValueError(f"there is no module named {package}, here or among those installed")


@contextmanager
def switched_on(
    dtype: ScopeDtype | None, exclude: Sequence[str], report: str | None, verify: bool = False
) -> Iterator[None]:
    """The options of `mxamp run`. With a dtype, a summary goes to standard error at the end."""
    results: Counter[bool] = Counter()
    latest: dict[str, str] = {}  # lines of the summary

    def tally(result: StepResult) -> None:
        results[result.applied] += 1
        latest["scale"] = f"final loss scale {result.loss_scale:g}"
        if not result.applied:
            latest["skip"] = f"the last skip was because {skip_cause(result)}"

    def advise(skips: SkipAdvice) -> None:
        if layers := skips.layers_to_exclude():
            option = f"--exclude {shlex.quote(','.join(layers))}"
            latest["cure"] = (
                f"its batch is finite with these layers in float32: {printable(option)}"
            )

    usage, capture = Usage(), Capture()
    with ExitStack() as stack:
        if verify:  # it runs last, so that no report counts its calls
            stack.callback(_tell, verdicts(capture))
        if dtype is not None:  # early, so that it lasts until the report is written
            scope.process.observer = usage
            stack.callback(setattr, scope.process, "observer", None)
        if report is not None:
            stack.enter_context(Monitor(None, report))
        if dtype is not None:
            if scope_dtype(dtype) != "float16":
                bfloat16_choice()  # refuses a bad setting before the script starts
            init(dtype, auto=True, exclude=exclude)
            late.results.listeners.append(tally)
            stack.callback(late.results.listeners.remove, tally)
            stack.callback(_print_summary, scope_dtype(dtype), results, latest, usage, report)
            stack.callback(advise, SkipAdvice(stack))
            stack.push(_finish_run)
        if verify:
            capture.start(stack)
        yield


def _finish_run(_: object, ending: BaseException | None, __: object) -> None:
    """A last step that failed makes the run fail, unless the script has a failure of its own."""
    is_success = ending is None or (isinstance(ending, SystemExit) and not ending.code)
    if not late.results.finish_run() and is_success:
        raise SystemExit(1)


def _print_summary(
    dtype: str, results: Counter[bool], latest: dict[str, str], usage: Usage, report: str | None
) -> None:
    advice.report_unmatched_exclusions()
    lines = [
        f"{count(sum(results.values()), 'step')}, {results[False]:,} skipped",
        *latest.values(),
        f"backend: {_backend(dtype)}",
        *_work_done(usage),
        *([f"report: {printable(report)}"] if report else []),
    ]
    _tell(lines)


def _work_done(usage: Usage) -> Iterator[str]:
    if usage.total:
        yield f"{usage.low_share:.0%} of the work ran in low precision"
    if own := sum(layer.kernel.startswith("mxamp") for layer in usage.layers.values()):
        yield f"{count(own, 'layer')} ran on mxamp's own operators"
    for obstacle in usage.obstacles()[:1]:
        yield f"largest obstacle: {obstacle}"
    if kept := usage.kept():
        yield kept
    if apart := usage.not_hybridized():
        yield str(apart)


def _tell(lines: Iterable[str]) -> None:
    for line in lines:
        # A full or closed stream must not replace the script's exit status.
        with suppress(OSError, ValueError):
            print(f"mxamp: {line}", file=sys.stderr)


def _backend(dtype: str) -> str:
    if dtype == FASTEST:
        is_real, reason = bfloat16_choice()
        on_cpu = f"{'bfloat16 or float32 for each layer' if is_real else 'float32'} ({reason})"
        if missing := cpu_choice()[0].operators.missing_products:
            on_cpu += f"; {missing}"
        return f"real float16 on a GPU; elsewhere {on_cpu}" if gpus() else on_cpu
    if dtype == "bfloat16":
        is_real, reason = bfloat16_choice()
        return f"{'real' if is_real else 'emulated'} bfloat16 ({reason})"
    emulated = "emulated float16, which on a CPU is slower than float32"
    return f"real float16 on a GPU; elsewhere {emulated}" if gpus() else emulated


def _stand_in_for_contrib_amp(ours: ModuleType) -> None:
    lists = _module("lists")
    for name, dtype, stem in (
        ("symbol_fp16", "float16", "FP16"),
        ("symbol_bf16", "bfloat16", "BF16"),
    ):
        tables = {key.format(stem): getattr(ours, maker)(dtype) for key, maker in _LISTS.items()}
        vars(_module(f"lists.{name}")).update(tables)
        setattr(lists, name, sys.modules[f"{_PACKAGE}.lists.{name}"])
    for name in (_PACKAGE, f"{_PACKAGE}.amp", f"{_PACKAGE}.loss_scaler"):
        sys.modules[name] = ours
    mx.contrib.amp = ours
    vars(ours).update(amp=ours, loss_scaler=ours, lists=lists, __getattr__=_stock_flag)


def _stock_flag(name: str) -> bool:
    """GluonNLP reads the first to choose the value that masks attention."""
    if name not in ("_amp_initialized", "_amp_loss_scale_initialized"):
        raise AttributeError(f"module 'mxamp' has no attribute {name!r}")
    return scope.current_policy() is not None


def _module(name: str) -> ModuleType:
    module = sys.modules[f"{_PACKAGE}.{name}"] = ModuleType(f"{_PACKAGE}.{name}")
    module.__spec__, module.__path__ = ModuleSpec(module.__name__, None), []
    return module
