#!/usr/bin/env bash
# Runs the native stress test, and the allocator hook of the ARM64 wheel, under QEMU.
set -euo pipefail
cd "$(dirname "$0")/.."

place=$PWD/build/portability/arm64
stress=build/portability/aarch64-linux-gnu
packages=$place/packages
wheels=(dist/*manylinux*aarch64.whl)

install() {
  "${PYTHON:-.venv/bin/python}" -m pip install --quiet --no-warn-conflicts --only-binary=:all: \
    --platform=manylinux{2014,_2_{17,24,26,27,28}}_aarch64 \
    --python-version 3.11 --target "$packages" "$@"
}
emulate() {
  qemu-aarch64 -L "$place/python/aarch64-conda-linux-gnu/sysroot" "$@"
}

for program in qemu-aarch64 micromamba; do
  command -v $program > /dev/null || { echo "$0: $program is missing." >&2 && exit 1; }
done

# What is set up stays until this script or the dependencies change.
recipe=$(cat portability/arm64.sh setup.cfg | cksum)
if [ "$(cat "$place/recipe" 2> /dev/null)" != "$recipe" ]; then
  rm -rf "$place"
  micromamba create --yes --quiet --platform linux-aarch64 --override-channels \
    --channel conda-forge --root-prefix "$place/mamba" --prefix "$place/python" \
    python=3.11 libstdcxx sysroot_linux-aarch64=2.28
  install "$wheels" pytest
  echo "$recipe" > "$place/recipe"
fi
rm -rf "$packages"/jax_shoehorn-*
install --upgrade --no-deps "$wheels"

emulate -E LD_LIBRARY_PATH=$stress $stress/stress
# QEMU doesn't follow a program into the ones that it starts, so these stay in one process.
unset PYTHONDONTWRITEBYTECODE
PYTHONPATH=$packages emulate "$place/python/bin/python3.11" -P -m pytest -p no:cacheprovider \
  portability/test_system.py -k "tier or past_its_limit or (jits_results and offload)"
