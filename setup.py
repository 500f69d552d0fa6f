"""Builds the native library, if there is a compiler.

It is a plain shared library for ctypes, which needs neither Python's headers nor CUDA's. So a wheel
is tied to no version of Python, and `make wheels` cross-compiles by giving `CXX` and `--plat-name`.
"""

import os
import shlex
import shutil
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

COMPILER = shlex.split(os.environ.get("CXX") or "c++", posix=os.name == "posix")
FLAGS = ["-std=c++17", "-O2", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden"]
EXPORTS = "profiler/pool/native/os/linux.map"
# By how a platform's name starts. The files' names are those in `pool/_bindings/library.py`.
SYSTEMS = {
    # Zig makes an archive unless -shared comes last.
    "win": ("shoehorn.dll", ["-static", "-shared"]),
    "macosx": ("libshoehorn.dylib", ["-shared", "-Wl,-install_name,@rpath/libshoehorn.dylib"]),
    "": (
        "libshoehorn.so",
        ["-shared", "-fPIC", "-pthread", "-ldl", f"-Wl,--version-script={EXPORTS}"],
    ),
}


class BuildLibrary(build_ext):
    def system(self) -> tuple[str, list[str]]:
        wheel = self.distribution.get_command_obj("bdist_wheel")
        platform = wheel.plat_name or sysconfig.get_platform()
        return next(own for start, own in SYSTEMS.items() if platform.startswith(start))

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")[:-1], self.system()[0])

    def build_extension(self, extension: Extension) -> None:
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        own = shlex.split(f"{os.environ.get('CXXFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
        # Linkers leave other files beside their output.
        built = Path(self.build_temp, library.name)
        built.parent.mkdir(parents=True, exist_ok=True)
        self.spawn(
            [*COMPILER, *FLAGS, *extension.sources, *self.system()[1], *own, "-o", str(built)]
        )
        shutil.move(built, library)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        platform = "any" if self.root_is_pure else self.plat_name
        return "py3", "none", platform.replace("-", "_").replace(".", "_")


pool = Extension(
    "shoehorn.profiler.pool.library",
    sources=sorted(glob("profiler/pool/native/*.cc")),
    depends=sorted(glob("profiler/pool/*/*.h") + glob("profiler/pool/native/os/*")),
)

setup(
    ext_modules=[pool] if shutil.which(COMPILER[0]) else [],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
