"""The record of a training run: JSON lines, and the page that is made from them."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypedDict

from mxamp._util.files import atomic_path
from mxamp.casting.usage import Usage
from mxamp.errors import ModelFileError
from mxamp.numerics.formats import FORMATS
from mxamp.report.page import rendered

FORMAT_VERSION = 1
_START = '{"format_version":'
_WIDTH, _HEIGHT = 1000, 100


class GradientSample(TypedDict):
    count: int  # of the values sampled
    zero_share: float
    underflow_share: float
    histogram: dict[str, int]  # of the scaled values, from 2**key up to 2**(key + 1)


class Line(TypedDict, total=False):
    format_version: int
    trainer: str
    step: int
    skipped_steps: int
    loss_scale: float
    reason: str | None  # for which this step was skipped
    dtype: str
    gradients: dict[str, GradientSample]  # by parameter


@dataclass
class Series:
    """All that the page shows of one Trainer or Module."""

    steps: list[Line] = field(default_factory=list)
    latest: Line | None = None  # that has gradients
    worst: dict[str, float] = field(default_factory=dict)  # underflow, by parameter

    def add(self, line: Line) -> None:
        if self.steps and line["step"] < self.steps[-1]["step"]:  # a new run, or a resumed one
            self.steps = [each for each in self.steps if each["step"] < line["step"]]
            self.worst = self.worst if self.steps else {}
        if gradients := line.get("gradients"):
            self.latest = line
            for name, sample in gradients.items():
                self.worst[name] = max(self.worst.get(name, 0.0), sample["underflow_share"])
        self.steps.append({**line, "gradients": {}})

    def chart(self) -> dict[str, object]:
        exponents = [math.log2(line["loss_scale"]) for line in self.steps]
        low, high = math.floor(min(exponents)) - 1, math.ceil(max(exponents)) + 1
        first, last = self.steps[0]["step"], self.steps[-1]["step"]
        xs = [round(_WIDTH * (line["step"] - first) / max(last - first, 1)) for line in self.steps]
        ys = [round(_HEIGHT * (high - each) / (high - low), 1) for each in exponents]
        moves = "".join(f"H{x}V{y}" for x, y in dict(zip(xs, ys)).items())
        counts = [0, *(line["skipped_steps"] for line in self.steps)]  # a repeat is no skip
        rises = (now > before for before, now in zip(counts, counts[1:]))
        skips = sorted(
            {x for x, line, rose in zip(xs, self.steps, rises) if rose and line["reason"]}
        )
        return {
            "scale": f"M0 {ys[0]}{moves}H{_WIDTH}",
            "skips": "".join(f"M{x} {_HEIGHT}v-12" for x in skips),
            **{"low": low, "high": high, "first": first, "last": last},
        }


def check_appendable(record: Path) -> None:
    """Another program's JSON lines, such as a data set, must not be added to."""
    if record.is_file():
        with open(record, encoding="utf-8-sig", errors="replace") as file:
            # A line may be torn anywhere, and a power cut can leave zero bytes in its place.
            lines = (line.strip("\0 \n") for line in iter(partial(file.readline, 2**16), ""))
            first = next((line for line in lines if not _START.startswith(line)), _START)
        if not first.startswith(_START):
            raise FileExistsError(f"{record} is no Monitor's record; give the page another name")


def append_line(file: BinaryIO, line: Line) -> None:
    """`file` is unbuffered. After a torn line, this one starts on a line of its own."""
    end = file.seek(0, os.SEEK_END)
    is_torn = end > 0 and os.pread(file.fileno(), 1, end - 1) != b"\n"
    data = b"\n" * is_torn + json.dumps(line).encode() + b"\n"
    while data:  # a disk that is almost full takes a part, and raises on the rest
        data = data[file.write(data) :]


def write_page(record: Path, page: Path, usage: Usage | None = None) -> None:
    series: dict[str, Series] = {}
    with open(record, encoding="utf-8-sig", errors="replace") as lines:
        for number, text in enumerate(lines, 1):
            try:
                line = json.loads(text)
            except ValueError:  # a run was killed in the middle of this line
                continue
            try:
                if line["format_version"] > FORMAT_VERSION:
                    raise ModelFileError(f"{record} was written by a newer mxamp")
                series.setdefault(line["trainer"], Series()).add(line)
            except (KeyError, TypeError) as error:
                raise ModelFileError(f"line {number} of {record} is not a Monitor's") from error
    html = rendered("run.html", name=record.stem, series=series, formats=FORMATS, usage=usage)
    with atomic_path(page) as scratch:
        scratch.write_bytes(html.encode())
