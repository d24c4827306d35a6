"""Finding the model in a tar or zip archive. It is read in memory, and nothing is unpacked."""

from __future__ import annotations

import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Callable

from mxamp._util.messages import some
from mxamp.checkpoint import file_kinds
from mxamp.checkpoint.file_kinds import Member, ModelFile
from mxamp.errors import ModelFileError

MAX_BYTES = 2**31  # of all members together, unpacked
MAX_MEMBERS = 10_000
MAX_DEPTH = 3  # SageMaker's model.tar.gz holds model_algo-1, which is a zip archive itself

# zipfile raises RuntimeError for a password, and for a method of compression that it lacks.
DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, RuntimeError, UnicodeError),
)


def model_in(archive: Path, params: str | None) -> tuple[Member, ModelFile | None]:
    """A graph, and its parameters of the last epoch if there are any.

    `params` names a parameter file in the archive, which chooses the model, or one outside it.
    """
    contents = _Contents(archive)
    graphs, weights = contents.graphs, contents.weights
    if not graphs:
        found = f"only the arrays {some(weights)}" if weights else "no MXNet file at all"
        raise ModelFileError(f"{archive} holds no MXNet graph, but {found}")
    choices = {name: _weights_of(name, list(weights), len(graphs) == 1) for name in graphs}
    if params is None:
        pairs = [(graph, each) for graph, names in choices.items() for each in _last_epoch(names)]
    else:
        named = [name for name in weights if f"/{name}".endswith(f"/{params}")]
        if not named and len(graphs) == 1 and Path(params).exists():
            return next(iter(graphs.values())), Path(params)
        if not named:
            raise ModelFileError(
                f"{archive} holds no parameter file {params!r}; it has {some(weights, 8) or 'none'}"
            )
        pairs = [
            (graph, each)
            for each in ([params] if params in named else named)
            for graph in [name for name in graphs if each in choices[name]] or graphs
        ]
    if len(pairs) == 1:
        return graphs[pairs[0][0]], weights[pairs[0][1]]
    if len(graphs) == 1 and not pairs:
        return next(iter(graphs.values())), None
    if params is None and pairs:
        raise ModelFileError(
            f"{archive} holds several models; choose one by naming its parameter file after the "
            f"archive: {some(dict.fromkeys(each for _, each in pairs), 20)}"
        )
    raise ModelFileError(
        f"{archive} holds the graphs {some(graphs, 20)}, and their names do not say which "
        "parameters are whose; unpack it, and give the two files"
    )


def _weights_of(graph: str, weights: list[str], is_only_graph: bool) -> list[str]:
    prefix = re.sub(r"(-symbol)?\.json$", "", graph)
    named = [x for x in weights if re.fullmatch(re.escape(prefix) + r"(-\d+)?\.params", x)]
    if named or not is_only_graph:
        return named
    return [name for name in weights if name.endswith("params")] or weights


def _last_epoch(names: list[str]) -> list[str]:
    """Of each prefix."""
    last: dict[str, tuple[int, str]] = {}
    for name in names:
        match = re.fullmatch(r"(.*)-(\d{1,9})\.params", name)
        prefix, epoch = (match[1], int(match[2])) if match else (name, 0)
        last[prefix] = max(last.get(prefix, (epoch, name)), (epoch, name))
    return [name for _, name in last.values()]


class _Contents:
    """The graphs and parameter files of an archive and of those inside it, told by content."""

    def __init__(self, archive: Path) -> None:
        self._archive, self._bytes, self._members = archive, 0, 0
        self.graphs: dict[str, Member] = {}
        self.weights: dict[str, Member] = {}
        try:
            with open(archive, "rb") as file:
                self._read(file, file_kinds.kind_of(archive, "archive"), "", 1)
        except DAMAGE as error:
            cause = str(error).partition(":\n")[0]  # tarfile goes on to list each way that it tried
            raise ModelFileError(
                f"cannot read {archive} as a tar or zip archive: {cause}. It may be damaged or cut."
            ) from error

    def _read(self, file: IO[bytes], kind: str, folder: str, depth: int) -> None:
        for name, size, opened in (_in_zip if kind == file_kinds.ZIP else _in_tar)(file):
            self._count(size)
            if (stream := opened()) is None:
                continue
            start = stream.read(file_kinds.START_BYTES)
            found = file_kinds.kind_of_start(start)
            if found not in (file_kinds.GRAPH, file_kinds.PARAMS, *file_kinds.ARCHIVES):
                continue
            name = folder + name.removeprefix("./")
            member = Member(self._archive, name, start + stream.read())
            if found == file_kinds.GRAPH:
                if b'"heads"' in member.content.replace(b"\0", b""):
                    self.graphs[name] = member
            elif file_kinds.holds_parameters(member):
                self.weights[name] = member
            elif depth < MAX_DEPTH and (found != file_kinds.COMPRESSED or _is_tar(member)):
                self._read(io.BytesIO(member.content), found, f"{name}/", depth + 1)

    def _count(self, size: int) -> None:
        self._bytes, self._members = self._bytes + size, self._members + 1
        if self._bytes > MAX_BYTES or self._members > MAX_MEMBERS:
            raise ModelFileError(
                f"{self._archive} is past the limit for an archive, of {MAX_BYTES:,} bytes "
                f"unpacked and {MAX_MEMBERS:,} files; unpack it, and give the two files"
            )


_Members = Iterator[tuple[str, int, Callable[[], "IO[bytes] | None"]]]


def _in_zip(file: IO[bytes]) -> _Members:
    with zipfile.ZipFile(file) as archive:
        for each in archive.infolist():
            yield each.filename, each.file_size, partial(archive.open, each)


def _in_tar(file: IO[bytes]) -> _Members:
    with tarfile.open(fileobj=file) as archive:
        for each in archive:
            opened = partial(archive.extractfile, each) if each.isfile() else lambda: None
            yield each.name, each.size, opened
        # The checksum of a compressed stream is at its end, which tarfile does not reach.
        while archive.fileobj and (rest := archive.fileobj.read(2**20)):
            yield "", len(rest), lambda: None


def _is_tar(member: Member) -> bool:
    """A compressed vocabulary or log is not."""
    return tarfile.is_tarfile(io.BytesIO(member.content))
