"""Finding the two files of a checkpoint, and checking that an output harms no other file."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from mxamp._util.files import PathLike
from mxamp.checkpoint import file_kinds
from mxamp.checkpoint.archives import model_in
from mxamp.checkpoint.file_kinds import ModelFile
from mxamp.checkpoint.symbol_file import FORMAT_KEY
from mxamp.errors import ModelFileError


class NoParameterFile(ModelFileError):
    def __init__(self, message: str, graph: ModelFile) -> None:
        super().__init__(message)
        self.graph = graph  # the symbol file, which was found


def checkpoint_paths(prefix: PathLike, epoch: int = 0) -> tuple[Path, Path]:
    return Path(f"{os.fspath(prefix)}-symbol.json"), Path(f"{os.fspath(prefix)}-{epoch:04d}.params")


def locate(symbol: PathLike, params: PathLike | None) -> tuple[ModelFile, ModelFile]:
    """The two files, from both paths, a checkpoint prefix, one file of a pair, or an archive."""
    given = Path(symbol)
    prefix = str(given)
    if _is_archive(given):
        member, held = model_in(given, None if params is None else os.fspath(params))
        if held is None:
            raise NoParameterFile(f"{given} holds no parameter file; name one after it", member)
        return member, held
    if params is not None:
        graph = checkpoint_paths(prefix)[0]
        if str(params).isdecimal() and not os.path.exists(str(params)):
            weights = checkpoint_paths(prefix.removesuffix("-symbol.json"), int(str(params)))[1]
            raise ModelFileError(f"give a parameter file, not an epoch: {weights} for {params}")
        return graph if graph.is_file() and not given.is_file() else given, Path(params)
    if given.is_file() and not os.path.exists(f"{prefix}-symbol.json"):
        if file_kinds.holds_parameters(given):
            graph = Path(re.sub(r"(-\d+)?\.params$", "", prefix) + "-symbol.json")
            if not graph.is_file():
                raise without_graph(given)
            return graph, given
        graph, prefix = given, prefix.removesuffix("-symbol.json")
    else:
        graph = Path(f"{prefix}-symbol.json")
        if not graph.exists():
            found = "is a folder" if given.is_dir() else "does not exist"
            raise ModelFileError(f"{given} {found}, and as a prefix it names no file {graph}")
    epochs = _epochs(prefix)
    if not epochs:
        raise NoParameterFile(
            f"found no parameter file {prefix}-NNNN.params; name it after {graph}", graph
        )
    return graph, epochs[max(epochs)]


def check_outputs(outputs: Iterable[Path], inputs: Collection[ModelFile]) -> None:
    """Refuse before the work is done, not after."""
    taken: list[Path] = []
    for path in outputs:
        if any(_is_same(path, file_kinds.on_disk(other)) for other in inputs):
            raise ValueError(f"writing {path} would overwrite an input; choose another name")
        if any(_is_same(path, other) for other in taken):
            raise ValueError(f"{path} is named for two outputs")
        folder = Path(os.path.realpath(path)).parent
        if not folder.is_dir():
            raise FileNotFoundError(f"cannot write {path}: the folder {folder} does not exist")
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is a folder, a pipe or a device")
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"cannot write {path}: the folder {folder} is read-only")
        taken.append(path)


def check_replaceable(prefix: PathLike) -> None:
    """All epochs of a checkpoint share its symbol file, and are lost with it."""
    graph, params = checkpoint_paths(prefix)
    if not graph.is_file():
        return
    others = sorted(path for path in _epochs(os.fspath(prefix)).values() if path != params)
    if others and not (params.exists() and f'"{FORMAT_KEY}"'.encode() in graph.read_bytes()):
        raise ValueError(
            f"writing {graph} would replace the graph that {others[-1]} needs; choose another name"
        )


def without_graph(path: ModelFile) -> ModelFileError:
    return ModelFileError(
        f"{path} holds parameters without a graph, as `save_parameters` writes them; give the "
        "symbol file too, or build the network in Python and call its `export`"
    )


def _is_archive(path: Path) -> bool:
    if not path.is_file() or os.path.exists(f"{path}-symbol.json"):
        return False
    kind = file_kinds.kind_of(path, "symbol file")
    return kind in file_kinds.ARCHIVES and not file_kinds.holds_parameters(path)


def _epochs(prefix: str) -> dict[int, Path]:
    folder, name = os.path.split(prefix)
    pattern = re.compile(re.escape(name) + r"-(\d+)\.params")
    return {int(m[1]): p for p in Path(folder).iterdir() if (m := pattern.fullmatch(p.name))}


def _is_same(a: Path, b: Path) -> bool:
    if a.exists() and b.exists():
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)
