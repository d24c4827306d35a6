"""Builds the native libraries. Without a compiler the install goes on with the portable kernels."""

import platform
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("mxamp/kernels/csrc")
COMMON = ["-std=c++14", "-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden"]
# Without contraction into FMA, an optimizer gives the same bits with every instruction set.
FLAGS = [*COMMON, "-ffp-contract=off"]
# The compiler vectorises a choice between two floats only if computing both cannot trap.
OPERATOR_FLAGS = [*COMMON, "-ffp-contract=fast", "-fno-trapping-math", "-mfma"]
# In rising order, since the linker keeps the first copy of a standard template that it meets.
OPERATOR_TABLES = {
    "kAvx2Operators": ["-mavx2"],
    "kAvx512Operators": ["-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"],
}
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# The operators read MXNet's random generators, as they are laid out on Linux.
HAS_OPERATORS = IS_X86 and platform.system() == "Linux"


def listing(folder: str, macro: str, suffix: str = "") -> str:
    """A header by which the C++ code finds each file in a folder, under that file's name."""
    names = sorted(path.stem for path in SOURCES.glob(f"{folder}/*.h"))
    includes = "".join(f'namespace {x}{suffix} {{\n#include "{folder}/{x}.h"\n}}\n' for x in names)
    return f"{includes}#define {macro}(X) {' '.join(f'X({name})' for name in names)}\n"


def installed_file(distribution: str, name: str) -> Path:
    (found,) = (file for file in metadata.files(distribution) or () if file.name == name)
    return Path(found.locate()).resolve()


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if ext.name.endswith("onednn"):
            self._build_products(ext)
            return
        ext.include_dirs = [self.build_temp, str(SOURCES)]
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        Path(self.build_temp, "all_rules.h").write_text(listing("rules", "MXAMP_EACH_RULE"))
        operators = listing("operators", "MXAMP_EACH_OPERATOR", "_operator")
        Path(self.build_temp, "all_operators.h").write_text(operators)
        try:
            self._build_with(ext, ["-fopenmp"])
        except CCompilerError:
            self.warn("building the kernels without OpenMP: they will use one thread")
            self._build_with(ext, ["-fopenmp-simd"])

    def _build_with(self, ext: Extension, flags: list[str]) -> None:
        # Only these objects may hold vector instructions; they are entered after a CPUID check.
        ext.extra_objects = []
        if IS_X86:
            self._add_object(ext, "loops_avx2.cc", "loops", [*FLAGS, "-mavx2", "-mf16c"])
        for table, instructions in OPERATOR_TABLES.items() if HAS_OPERATORS else ():
            options = [*OPERATOR_FLAGS, *instructions, *flags, f"-DMXAMP_TABLE={table}"]
            self._add_object(ext, "operator_table.cc", table, options)
        ext.extra_compile_args = FLAGS + flags
        ext.extra_link_args = flags
        super().build_extension(ext)

    def _add_object(self, ext: Extension, source: str, folder: str, options: list[str]) -> None:
        ext.extra_objects += self.compiler.compile(
            [str(SOURCES / source)],
            output_dir=str(Path(self.build_temp, folder)),
            include_dirs=ext.include_dirs,
            extra_postargs=options,
        )

    def _build_products(self, ext: Extension) -> None:
        """No path to oneDNN is built in, so that a wheel can move: Python loads it first."""
        try:
            header = installed_file("onednn-devel-cpu-gomp", "dnnl_graph.hpp")
            ext.include_dirs = [str(header.parents[2])]  # it lies in oneapi/dnnl/
            ext.extra_objects = [str(installed_file("onednn-cpu-gomp", "libdnnl.so.3"))]
        except metadata.PackageNotFoundError as error:
            raise CCompilerError(f"oneDNN is not installed: {error}") from error
        ext.extra_compile_args = [*COMMON, "-O1"]
        super().build_extension(ext)


def library(name: str, sources: list[Path], **settings: object) -> Extension:
    depends = sorted(map(str, SOURCES.rglob("*.*")))
    paths = sorted(map(str, sources))
    return Extension(
        f"mxamp.kernels.{name}", paths, depends=depends, language="c++", optional=True, **settings
    )


plain = [x for x in SOURCES.glob("*.cc") if x.stem not in ("loops_avx2", "operator_table")]
macros = {"MXAMP_HAS_AVX2": IS_X86, "MXAMP_HAS_OPERATORS": HAS_OPERATORS}
libraries = [library("_libmxamp", plain, define_macros=[(x, "1") for x in macros if macros[x]])]
if HAS_OPERATORS:
    libraries.append(library("_libmxamp_onednn", list(SOURCES.glob("onednn/*.cc"))))

setup(cmdclass={"build_ext": BuildKernels}, ext_modules=libraries)
