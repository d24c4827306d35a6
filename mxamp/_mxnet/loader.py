"""Makes `import mxnet` work, or says what to do when it cannot."""

from __future__ import annotations

import os
import platform
import sys
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from types import ModuleType

from mxamp._mxnet import modern
from mxamp._mxnet.threads import every_core
from mxamp._util.command_line import runs_fastest
from mxamp._util.runtime import runtime

# MXNet's own requirements would replace numpy 2, and from Python 3.13 on build numpy 1 from source.
_INSTALL = "pip install --no-deps mxnet==1.9.1 (or a CUDA build, such as mxnet-cu117)"


@dataclass
class _Server:
    is_postponed: bool = False


_server = runtime.process_state(_Server)


def import_mxnet() -> ModuleType:
    try:
        takes_cores = _is_the_command() and runs_fastest(sys.argv[1:])
        with every_core() if takes_cores else nullcontext():
            return _checked_import()
    except ImportError as error:
        # The package is imported before the command's own handler of errors exists.
        if not _is_the_command():
            raise
        print("mxamp: error:", *str(error).split(), file=sys.stderr)
        raise SystemExit(2) from None


def _is_the_command() -> bool:
    """Whether this process is `mxamp` or `python -m mxamp`."""
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    if program != "-m":
        return program == "mxamp"
    frames = (frame for frame, _ in traceback.walk_stack(None))
    starters = (frame for frame in frames if frame.f_globals.get("__name__") == "runpy")
    return any(frame.f_locals.get("mod_name") == "mxamp" for frame in starters)


def _checked_import() -> ModuleType:
    try:
        with modern.removed_names():
            mxnet = _import_without_serving()
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise ImportError(_advice(error)) from error
    version = getattr(mxnet, "__version__", "of unknown version")
    if not version.startswith("1.9."):
        raise ImportError(f"mxamp needs MXNet 1.9.x but found MXNet {version}. Run: {_INSTALL}")
    modern.adapt(mxnet)
    return mxnet


def serve_if_parameter_server() -> None:
    """In a scheduler or server process, serve and exit, as `import mxnet` would have."""
    if _server.is_postponed:
        sys.modules["mxnet.kvstore.kvstore_server"]._init_kvstore_server_module()


def _import_without_serving() -> ModuleType:
    # A server runs inside `import mxnet`, where it could not unpickle mxamp.AdaGrad and would
    # silently store summed gradients as weights. It starts once mxamp is whole instead.
    role = os.environ.get("DMLC_ROLE", "worker")
    _server.is_postponed = role != "worker" and "mxnet" not in sys.modules
    if _server.is_postponed:
        del os.environ["DMLC_ROLE"]
    try:
        import mxnet
    finally:
        if _server.is_postponed:
            os.environ["DMLC_ROLE"] = role
    return mxnet


def _advice(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "mxnet":
        return f"MXNet is not installed. Run: {_INSTALL}"
    if isinstance(error, ModuleNotFoundError) and error.name == "requests":
        return "MXNet needs the package requests. Run: pip install requests"
    text = str(error)
    if any(name in text for name in ("libarmpl", "libamath", "libastring")):
        remedy = (
            f"MXNet's {platform.machine()} wheel needs the Arm Performance Libraries, which it "
            "does not ship. Install them and add their folder to LD_LIBRARY_PATH."
        )
    elif any(name in text for name in ("libcu", "libnccl", "libnv")):
        remedy = (
            "This is a CUDA build: install the CUDA, cuDNN and NCCL versions it was built for, "
            "or replace it with the CPU build, `mxnet`."
        )
    elif "libquadmath" in text or "libgomp" in text:
        remedy = "Install the system library (Debian: apt-get install libquadmath0 libgomp1)."
    else:
        remedy = f"Reinstall it: {_INSTALL}"
    return f"MXNet is installed but does not load ({text}). {remedy}"
