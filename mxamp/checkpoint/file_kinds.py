"""Telling what a file is from its first bytes, so that an error can name the real cause."""

from __future__ import annotations

import io
import os
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Union

from mxamp.errors import ModelFileError

PARAMS, GRAPH = "MXNet parameters", "JSON"
NPY, ZIP = "a NumPy array", "a zip archive"
TAR, COMPRESSED = "a tar archive", "a compressed file (unpack it first)"
ARCHIVES = (ZIP, TAR, COMPRESSED)
UNKNOWN = "something else"
START_BYTES = 4096

_PARAMS_SIGNATURE = b"\x12\x01\0\0"
_SIGNATURES = {
    _PARAMS_SIGNATURE: PARAMS,
    b"\x93NUMPY": NPY,
    **dict.fromkeys((b"PK\3\4", b"PK\5\6"), ZIP),
    **dict.fromkeys((b"\x1f\x8b", b"BZh", b"\xfd7zXZ"), COMPRESSED),
    b"\x89HDF": "an HDF5 file",
    **{bytes([0x80, protocol]): "a pickle (never loaded)" for protocol in range(2, 6)},
}


@dataclass(frozen=True)
class Member:
    """A file in an archive."""

    archive: Path
    name: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return f"{self.archive}/{self.name}"

    def read_bytes(self) -> bytes:
        return self.content


ModelFile = Union[Path, Member]


def on_disk(file: ModelFile) -> Path:
    return file.archive if isinstance(file, Member) else file


def byte_count(file: ModelFile) -> int:
    return len(file.content) if isinstance(file, Member) else file.stat().st_size


def opened(file: ModelFile) -> IO[bytes]:
    return io.BytesIO(file.content) if isinstance(file, Member) else open(file, "rb")


def kind_of(path: ModelFile, role: str) -> str:
    """One of this module's constants or a description. Raises if there is nothing to read."""
    if not os.path.exists(on_disk(path)):
        raise ModelFileError(f"the {role} {path} does not exist")
    if not on_disk(path).is_file():
        what = "a folder" if on_disk(path).is_dir() else "a device or pipe"
        raise ModelFileError(f"the {role} {path} is {what}, not a file")
    try:
        with opened(path) as file:
            start = file.read(START_BYTES)
    except OSError as error:
        raise ModelFileError(f"cannot read the {role} {path}: {error.strerror}") from error
    text = _as_text(start)
    if not start or (not text and start.strip(b"\0") and len(start) < START_BYTES):
        raise ModelFileError(f"the {role} {path} is empty")
    if text.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"the {role} {path} is a Git LFS pointer; run `git lfs pull`")
    return kind_of_start(start)


def kind_of_start(start: bytes) -> str:
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    if start and _PARAMS_SIGNATURE.startswith(start):  # cut off within the signature
        return PARAMS
    if start[257:263] in (b"ustar\0", b"ustar "):
        return TAR
    text = _as_text(start)
    if text.startswith(b"<"):
        return "a web page (the download went wrong)"
    return GRAPH if text.startswith((b"{", b"[")) else UNKNOWN


def holds_parameters(path: ModelFile) -> bool:
    """In the layout of MXNet 1, or in that of MXNet 2, which is NumPy's .npz."""
    if (kind := kind_of(path, "file")) != ZIP:
        return kind == PARAMS
    try:
        with opened(path) as file:
            names = zipfile.ZipFile(file).namelist()
    except zipfile.BadZipFile:
        return False
    return bool(names) and all(name.endswith(".npy") for name in names)


def wrong_kind(path: ModelFile, wanted: str, kind: str) -> ModelFileError:
    found = "" if kind == UNKNOWN else f": it is {kind}"
    return ModelFileError(f"{path} is not {wanted}{found}")


def _as_text(start: bytes) -> bytes:
    """Without byte-order marks and zero bytes, UTF-16 text reads like any other."""
    return start.lstrip(b"\xef\xbb\xbf\xff\xfe\0").replace(b"\0", b"").lstrip()
