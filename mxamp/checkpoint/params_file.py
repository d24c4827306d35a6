"""Reading a `.params` file. MXNet allocates whatever a file declares, so that is checked first."""

from __future__ import annotations

import math
import struct
import zipfile
from typing import NamedTuple

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import is_sparse
from mxamp._mxnet.dtypes import NAME_OF_CODE, numpy_dtype
from mxamp._util.messages import mxnet_cause
from mxamp.checkpoint import archives, file_kinds
from mxamp.checkpoint.file_kinds import ModelFile
from mxamp.errors import ModelFileError
from mxamp.graph.running import from_numpy, shape_mode

import numpy

# An array starts with one of these, or in the oldest layout with its number of axes.
_WIDE_SHAPES, _WITH_STORAGE, _NUMPY_SHAPES = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_INDEX_ARRAYS = {0: 0, 1: 1, 2: 2}  # of dense, row_sparse and csr storage
_MAX_AXES = 32


class Parameters(NamedTuple):
    arrays: dict[str, NDArray]  # on the CPU, by name without `arg:` or `aux:`
    numpy_shapes: bool | None  # saved under `npx.set_np()`; MXNet 2 leaves that to the graph


def read_params(path: ModelFile) -> Parameters:
    kind = file_kinds.kind_of(path, "parameter file")
    if kind == file_kinds.ZIP:
        return Parameters(_read_npz(path), None)
    if kind != file_kinds.PARAMS:
        raise file_kinds.wrong_kind(path, "an MXNet parameter file", kind)
    content = path.read_bytes()
    layout = _Layout(path, content)
    if not layout.array_count:
        return Parameters({}, False)
    try:
        with shape_mode(layout.numpy_shapes):
            loaded = mx.nd.load_frombuffer(content)
            for array in filter(is_sparse, loaded.values()):
                array.check_format()
    except (mx.MXNetError, UnicodeDecodeError) as error:
        raise ModelFileError(f"{path} is damaged: {mxnet_cause(error)}") from error
    arrays = {
        _name(key): array.as_in_context(mx.cpu())
        for number, (key, array) in enumerate(loaded.items())
        if number not in layout.blanks
    }
    return Parameters(arrays, layout.numpy_shapes)


def _name(key: str) -> str:
    return key[4:] if key.startswith(("arg:", "aux:")) else key


def _read_npz(path: ModelFile) -> dict[str, NDArray]:
    """MXNet 2 saves its parameters as NumPy does."""
    arrays = {}
    try:
        with file_kinds.opened(path) as file, zipfile.ZipFile(file) as archive, shape_mode(True):
            if not file_kinds.holds_parameters(path):
                raise file_kinds.wrong_kind(path, "an MXNet parameter file", file_kinds.ZIP)
            limit = max(archives.MAX_BYTES, file_kinds.byte_count(path))
            if sum(each.file_size for each in archive.infolist()) > limit:
                raise ModelFileError(f"{path} unpacks to more than the limit of {limit:,} bytes")
            for name in archive.namelist():
                values = numpy.lib.format.read_array(archive.open(name), allow_pickle=False)
                if name.endswith("/format.npy") or values.dtype.name not in NAME_OF_CODE.values():
                    raise ModelFileError(
                        f"{path} holds {name!r}, which is no dense array of a dtype that MXNet has"
                    )
                arrays[_name(name.removesuffix(".npy"))] = from_numpy(values)
    except ModelFileError:
        raise
    except (*archives.DAMAGE, ValueError, MemoryError) as error:
        raise ModelFileError(f"{path} is truncated or damaged: {error}") from error
    return arrays


class _Layout:
    """A walk over the file that allocates nothing."""

    def __init__(self, path: ModelFile, content: bytes) -> None:
        self._path, self._content, self._at = path, content, 0
        self.numpy_shapes = False
        self.blanks: set[int] = set()
        self._place = "its header"
        _, _, self.array_count = self._read("3Q")
        self._require(8 * self.array_count)
        for number in range(self.array_count):
            self._place = f"array {number + 1} of {self.array_count}"
            if not self._array():
                self.blanks.add(number)
        self._place = "its list of names"
        (name_count,) = self._read("Q")
        if name_count == 0 and self.array_count:
            raise ModelFileError(f"{path} holds a list of arrays without names, not parameters")
        if name_count != self.array_count:
            raise self._damaged()
        for _ in range(name_count):
            self._skip(*self._read("Q"))

    def _array(self) -> bool:
        """Step over one array. False if it is a placeholder without a value."""
        (magic,) = self._read("I")
        index_arrays, stored_shape = 0, None
        if magic in (_WITH_STORAGE, _NUMPY_SHAPES):
            (storage,) = self._read("i")
            if storage not in (-1, *_INDEX_ARRAYS):
                raise self._damaged()
            index_arrays = _INDEX_ARRAYS.get(storage, 0)
            stored_shape = self._shape() if index_arrays else None
            shape = self._shape()
        else:
            shape = self._shape() if magic == _WIDE_SHAPES else self._extents(magic, "I")
        self.numpy_shapes |= magic == _NUMPY_SHAPES
        if not shape and magic != _NUMPY_SHAPES:
            return False
        device, _ = self._read("2i")
        if not 1 <= device <= 5:
            raise self._damaged()
        size = self._item_size() * math.prod(shape if stored_shape is None else stored_shape)
        size += sum(self._item_size() * math.prod(self._shape()) for _ in range(index_arrays))
        self._skip(size)
        return True

    def _item_size(self) -> int:
        (code,) = self._read("i")
        if code not in NAME_OF_CODE:
            raise self._damaged()
        return numpy.dtype(numpy_dtype(NAME_OF_CODE[code])).itemsize

    def _shape(self) -> tuple[int, ...]:
        return self._extents(self._read("I")[0], "q")

    def _extents(self, axes: int, code: str) -> tuple[int, ...]:
        if axes > _MAX_AXES:
            raise self._damaged()
        extents = self._read(f"{axes}{code}")
        if any(extent < 0 for extent in extents):
            raise self._damaged()
        return extents

    def _read(self, fields: str) -> tuple[int, ...]:
        start = self._at
        self._skip(struct.calcsize("<" + fields))
        return struct.unpack_from("<" + fields, self._content, start)

    def _skip(self, size: int) -> None:
        self._require(size)
        self._at += size

    def _require(self, size: int) -> None:
        left = len(self._content) - self._at
        if size > left:
            raise ModelFileError(
                f"{self._path} is truncated or damaged: {self._place} declares {size:,} bytes "
                f"where {left:,} are left{self._line_end_hint()}"
            )

    def _damaged(self) -> ModelFileError:
        return ModelFileError(f"{self._path} is damaged at {self._place}{self._line_end_hint()}")

    def _line_end_hint(self) -> str:
        # In binary data, one line feed in 256 follows a carriage return.
        feeds, pairs = self._content.count(b"\n"), self._content.count(b"\r\n")
        if pairs == feeds > 1 or (pairs == 0 and feeds > 4096):
            return "; its line ends were converted as if it were text, so copy it again as binary"
        return ""
