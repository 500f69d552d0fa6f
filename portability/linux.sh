#!/usr/bin/env bash
# Runs test_system.py on the x86-64 wheel, and test_no_compiler.py on the source archive, in a new
# environment whose PATH has no compiler.
set -euo pipefail
cd "$(dirname "$0")/.."

place=$PWD/build/portability/linux
rm -rf "$place"
"${PYTHON:-.venv/bin/python}" -m venv "$place"
unset CC CXX PYTHONPATH PYTHONDONTWRITEBYTECODE

python() {
  PATH=$place/bin "$place/bin/python" -P "$@"
}

python -m pip install --quiet dist/*manylinux*x86_64.whl pytest
python -m pytest -p no:cacheprovider portability/test_system.py
eval "c++ portability/client.cc $(python -m shoehorn.profiler.pool) -o '$place/client'"
"$place/client"

python -m pip install --quiet --force-reinstall --no-deps --no-cache-dir dist/*.tar.gz
python -m pytest -p no:cacheprovider portability/test_no_compiler.py
