"""What `migrate` and `export_onnx` do alike: search for the float32 layers, save, and report."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Callable, NamedTuple

from mxamp._mxnet import NDArray
from mxamp.graph.ir import Graph
from mxamp.graph.types import has_low_values
from mxamp.report.building import kept_layers, layer_rows, new_report, overflow_share
from mxamp.report.schema import Command, Report
from mxamp.report.verdicts import conversion_verdict
from mxamp.tools.preparation import Job, Settings, converter_for
from mxamp.tools.progress import ProgressBar
from mxamp.verify.comparison import OutputResult
from mxamp.verify.layer_ranges import LayerRanges, measure_ranges
from mxamp.verify.search import Search

_STRICTER_SHARES = (0.5, 0.25)  # of the tolerance, for a second and a third search


class Saved(NamedTuple):
    """How the written model compares with the original. One that failed has no files."""

    outputs: list[OutputResult]
    files: Sequence[str] = ()
    size: int | None = None


Save = Callable[[Graph, Mapping[str, NDArray]], Saved]


class Origin(NamedTuple):
    source: dict[str, str]
    size: int  # in bytes


class Conversion:
    def __init__(self, command: Command, job: Job, settings: Settings, bar: ProgressBar) -> None:
        self._samples, self._converter, self._excluded, self._comparison = job
        self._dtype, self._tolerance, self._bar = settings.dtype, settings.tolerance, bar
        self._command = command
        self._ranges = cache(self._measure_ranges)
        self._notes: list[str] = []
        self._runs = 0

    def run(self, origin: Origin, save: Save, with_layers: bool) -> Report:
        search, found = self._search()
        kept, saved = self._attempt(search, found, save)
        for share in _STRICTER_SHARES:
            # Another runtime rounds differently, and can miss what the emulation only just met.
            error = max(each["error"] for each in saved.outputs)
            if not (found and self._tolerance < error <= self._tolerance / share):
                break
            stricter = Search(
                self._converter, self._error_of, self._ranges, share * self._tolerance
            )
            if stricter.run(self._excluded) and stricter.kept.keys() != search.kept.keys():
                search, (kept, saved) = stricter, self._attempt(stricter, True, save)
        converter = self._converter
        report = self._report(origin, saved)
        report["float32_layers"] = kept_layers({k: v for k, v in search.kept.items() if k in kept})
        report["verdict"] = conversion_verdict(report)
        if with_layers:
            rows = layer_rows(converter, self._ranges(), kept)
            rows.sort(key=lambda row: (row["name"] not in kept, -overflow_share(row)))
            report["layers"] = rows
        return report

    def run_in_float32(self, origin: Origin, save: Save) -> Report:
        self._verifying()
        converter = self._converter
        report = self._report(origin, save(converter.plain, converter.storage.wide_arrays()))
        report["dtype"] = "float32"
        report["verdict"] = conversion_verdict(report)
        return report

    def _attempt(self, search: Search, found: bool, save: Save) -> tuple[Collection[str], Saved]:
        """The layers in float32, and the result of saving the model with them."""
        # After a failure, the closest run says how far off the tolerance is.
        kept = search.kept if found else search.closest()
        result = self._converter.convert(kept)
        arrays = self._converter.storage.arrays(result.dtypes)
        self._verifying()
        # Kept layers can share the weights of all the others.
        if found and has_low_values(result.graph):
            return kept, save(result.graph, arrays)
        return kept, Saved(self._comparison.outputs(result.graph, arrays))

    def _verifying(self) -> None:
        self._bar.expect(1)
        self._bar.step("verifying")

    def _report(self, origin: Origin, saved: Saved) -> Report:
        converter, (outputs, files, size) = self._converter, saved
        report = new_report(
            self._command,
            origin.source,
            self._samples,
            self._comparison,
            converter,
            self._tolerance,
            outputs,
        )
        report["passed"], report["float32_layers"] = size is not None, []
        report["layer_count"], report["runs"] = len(converter.convertible()), self._runs
        report["files"] = list(files)
        report["original_bytes"], report["converted_bytes"] = origin.size, size
        report["size_ratio"] = size / origin.size if size and origin.size else None
        report["notes"] += self._notes
        return report

    def _search(self) -> tuple[Search, bool]:
        search = Search(self._converter, self._error_of, self._ranges, self._tolerance)
        if search.run(self._excluded):
            return search, True
        causes = {reason.cause for reason in search.kept.values()}
        if "activation_overflow" in causes and not causes & {"sensitive", "underflow"}:
            # No layer can compute in low precision, but weights may still be stored in it.
            first = self._converter
            self._converter = converter_for(self._samples.model, self._dtype, "cpu")
            second = Search(self._converter, self._error_of, self._ranges, self._tolerance)
            if second.run(self._excluded):
                self._notes.append(
                    f"Every layer overflows {self._dtype} on this data, so the model only stores "
                    "its weights in it and computes in float32, as with --target cpu."
                )
                return second, True
            self._converter = first
        return search, False

    def _error_of(self, kept: Collection[str]) -> float:
        self._runs += 1
        self._bar.expect(2)
        self._bar.step("converting" if self._runs == 1 else f"searching, run {self._runs}")
        result = self._converter.convert(kept)
        return self._comparison.worst_error(
            result.graph, self._converter.storage.arrays(result.dtypes)
        )

    def _measure_ranges(self) -> dict[str, LayerRanges]:
        self._bar.step("measuring ranges")
        return measure_ranges(self._converter, self._samples)
