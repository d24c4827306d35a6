"""Writing a file so that a kill or a full disk leaves the previous one whole."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Union

PathLike = Union[str, "os.PathLike[str]"]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block ends without an exception."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        # A device or a pipe, such as /dev/null, has to be written to and never replaced.
        with tempfile.TemporaryDirectory() as folder:
            yield (scratch := Path(folder, "scratch"))
            with open(scratch, "rb") as source, open(path, "wb") as device:
                shutil.copyfileobj(source, device)
        return
    target = Path(os.path.realpath(path))  # write through a symbolic link, as open() does
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    scratch = target.with_name(f".mxamp-{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        with open(scratch, "rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        os.replace(scratch, target)
    except OSError as error:
        names_scratch = error.filename is None or os.fspath(error.filename) == str(scratch)
        if error.errno is None or not names_scratch:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):  # as in a folder that cannot be written
            scratch.unlink()
