"""The container of `save_states`: the pickle that plain Gluon reads, and then mxamp's own.

Gluon's pickle opens with a header that makes damage evident, which the unpickler discards. It
holds the arrays, and mxamp's pickle only says where. Pickling an array would copy it three times
and hold the copies to the end, so arrays go between their own memory and the file.
"""

from __future__ import annotations

import io
import os
import pickle
import struct
import uuid
import zlib
from collections.abc import Iterable
from functools import partial
from typing import Any, BinaryIO, Optional

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import empty, is_on_gpu
from mxamp._mxnet.dtypes import dtype_of
from mxamp._mxnet.memory import host_bytes
from mxamp._util.files import PathLike, atomic_path
from mxamp.errors import ModelFileError

import numpy

VERSION = 3
_MAGIC = b"mxampTS\n"
_HEADER = struct.Struct("<8sIQI")  # magic, version, length and CRC-32 of the rest
# From version 3 on, these opcodes come before the header and make it a string of bytes.
_OPENING = pickle.PROTO + b"\3" + pickle.SHORT_BINBYTES + bytes([_HEADER.size])
_NUMBER = struct.Struct("<Q")
_CHUNK = 2**16

# An array's offset, shape and dtype. Without a shape, a pickle of the array is at that offset.
_Place = tuple[int, Optional[tuple[int, ...]], str]


class _Values:
    """Is unpickled as a numpy array over the bytes."""

    def __init__(self, array: NDArray, data: bytes) -> None:
        self._arguments = array.shape, dtype_of(array), data

    def __reduce__(self) -> tuple[Any, ...]:
        return numpy.ndarray, self._arguments


def write(
    path: PathLike, for_gluon: object, content: dict[str, object], arrays: Iterable[NDArray]
) -> None:
    """`arrays` are those of both parts that need not come back on the device where they are."""
    known = {id(array): array for array in arrays}
    first, *others = _pickled_with_gaps(for_gluon, known)
    places: dict[int, _Place] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> _Place | None:
            return places.get(id(item))

    with atomic_path(path) as scratch, open(scratch, "wb") as file:
        start, checksum = file.seek(len(_OPENING) + _HEADER.size), 0

        def put(data: bytes | memoryview) -> None:
            nonlocal checksum
            checksum = zlib.crc32(data, checksum)
            file.write(data)

        def put_array(array: NDArray) -> None:
            is_plain = _is_plain(array)
            on_host = array.as_in_context(mx.cpu()) if is_on_gpu(array) else array
            data = host_bytes(on_host) if is_plain else memoryview(pickle.dumps(on_host, 4))
            put(pickle.BINBYTES8 + _NUMBER.pack(len(data)))
            places[id(array)] = file.tell(), array.shape if is_plain else None, dtype_of(array)
            put(data)

        put(pickle.POP + first)
        for piece in others:
            put_array(known.pop(*_NUMBER.unpack_from(piece)))
            put(piece[_NUMBER.size :])
        for array in known.values():
            put_array(array)
        Pickler(own := io.BytesIO(), protocol=4).dump(content)
        put(own.getvalue() + _NUMBER.pack(file.tell()))
        header = _HEADER.pack(_MAGIC, VERSION, file.tell() - start, checksum)
        file.seek(0)
        file.write(_OPENING + header)


def read(path: PathLike) -> tuple[Any, bool]:
    """The unpickled content, and whether it is in our format; if not, it may be Gluon's."""
    name = os.fspath(path)
    with open(path, "rb") as opened:
        file: BinaryIO = opened if opened.seekable() else io.BytesIO(opened.read())
        head = file.read(len(_OPENING) + len(_MAGIC))
        # Either sign is enough, or damage to the other would make it pass for a file of Gluon's.
        has_opening = head.startswith(_OPENING) or head.endswith(_MAGIC, len(_OPENING))
        is_ours = has_opening or _MAGIC.startswith(head[: len(_MAGIC)])
        file.seek(len(_OPENING) if has_opening else 0)
        version = _checked_version(file, name) if is_ours else 1
        try:
            return pickle.load(file) if version == 1 else _own_part(file, version), is_ours
        except (ImportError, AttributeError) as error:
            message = f"{name} needs a class that cannot be imported: {error}"
            raise ModelFileError(message) from error
        except Exception as error:  # unpickling garbage can raise anything
            message = f"{name} is truncated, or is no file of optimizer states"
            raise ModelFileError(message) from error


def _is_plain(array: NDArray) -> bool:
    """Whether numpy could hold its memory as it is."""
    has_values = type(array) is mx.nd.NDArray and array.ndim and array.size
    return bool(has_values) and dtype_of(array) != "bfloat16"


def _pickled_with_gaps(item: object, arrays: dict[int, NDArray]) -> list[bytes]:
    """A pickle, cut where the bytes of one of `arrays` belong. Its id opens the next piece."""
    mark = uuid.uuid4().bytes

    class Pickler(pickle.Pickler):
        def reducer_override(self, array: Any) -> Any:
            if id(array) not in arrays:
                return NotImplemented
            gap = mark + _NUMBER.pack(id(array))
            if _is_plain(array):
                return mx.nd.array, (_Values(array, gap), None, dtype_of(array))
            return pickle.loads, (gap,)

    Pickler(pickled := io.BytesIO(), protocol=3).dump(item)  # later ones record lengths of frames
    return pickled.getvalue().split(
        pickle.SHORT_BINBYTES + bytes([len(mark) + _NUMBER.size]) + mark
    )


def _checked_version(file: BinaryIO, name: str) -> int:
    """Reads the file from its header on, and leaves it at the end of the header."""
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise ModelFileError(f"{name} is empty or truncated")
    magic, version, length, expected = _HEADER.unpack(header)
    if version > VERSION:
        raise ModelFileError(f"{name} has format version {version}, and needs a newer mxamp")
    start, checksum = file.tell(), 0
    for chunk in iter(partial(file.read, _CHUNK), b""):
        checksum = zlib.crc32(chunk, checksum)
    if (found := file.tell() - start) < length:
        raise ModelFileError(f"{name} is truncated: {found} of {length} bytes are there")
    if (magic, checksum, version > 2) != (_MAGIC, expected, start > _HEADER.size):
        raise ModelFileError(f"{name} is damaged: its header or its checksum is wrong")
    file.seek(start)
    return int(version)


def _own_part(file: BinaryIO, version: int) -> object:
    if version == 2:  # the pickle's length, the pickle, and arrays whose offsets count from there
        pickled = file.read(*_NUMBER.unpack(file.read(_NUMBER.size)))
        origin = file.tell()
    else:
        file.seek(-_NUMBER.size, os.SEEK_END)
        file.seek(*_NUMBER.unpack(file.read()))
        pickled, origin = file.read(), 0

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: _Place) -> NDArray:
            offset, shape, dtype = place
            file.seek(origin + offset)
            if shape is None:
                return pickle.load(file)
            array = empty(shape, mx.cpu(), dtype)
            memory = host_bytes(array)
            if file.readinto(memory) != len(memory):  # type: ignore[attr-defined]
                raise EOFError
            return array

    return Unpickler(io.BytesIO(pickled)).load()
