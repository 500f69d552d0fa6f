from glob import glob

from setuptools import Extension, setup

# A plain shared library for ctypes: it needs neither Python's headers nor CUDA's.
pool = Extension(
    "shoehorn.profiler.pool._libpool",
    sources=sorted(glob("profiler/pool/native/*.cc")),
    depends=sorted(glob("profiler/pool/*/*.h")),
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden"],
    libraries=["dl", "pthread"],
    language="c++",
)

setup(ext_modules=[pool])
