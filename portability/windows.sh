#!/usr/bin/env bash
# Runs the native stress test, and test_system.py on the Windows wheel, under Wine.
# Its arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

place=$PWD/build/portability/windows
stress=build/portability/x86_64-windows/stress.exe
pip=("${PYTHON:-.venv/bin/python}" -m pip)
# The latest ones of these need functions that Wine 8 lacks.
python_version=3.11 pinned=(jax==0.10.2 safetensors==0.4.3)

fail() {
  echo "$0: $*" >&2
  exit 1
}

# Without this, Wine offers to fetch Mono and Gecko, and starts a debugger after a crash.
overrides="mscoree,mshtml,winedbg.exe="

# Wine's server ends with the command, so that none is left in a namespace of its own.
offline_wine() {
  WINEPREFIX=$place/prefix WINEDEBUG=-all LC_ALL=C.UTF-8 WINEDLLOVERRIDES=$overrides \
    unshare --map-root-user --net \
    sh -c 'wine "$@"; status=$?; wineserver --kill; wineserver --wait; exit $status' wine "$@" \
    < /dev/null 2>&1 | cat
}

install_into() {
  "${pip[@]}" install --quiet --no-compile --no-warn-conflicts --platform win_amd64 \
    --python-version $python_version --only-binary=:all: --target "$@"
}

command -v wine > /dev/null || fail "Wine is missing. Run: apt-get install wine wine64"
command -v micromamba > /dev/null || fail "micromamba is missing. It fetches Python for Windows."
"${pip[@]}" --version > /dev/null || fail "pip is missing. Run make install, or set PYTHON."
unshare --map-root-user --net true || fail "unshare can't make a namespace without a network."
[ -f $stress ] || fail "$stress is missing. Run: make $stress"
wheels=(dist/*win_amd64.whl)
[[ ${#wheels[@]} = 1 && -f $wheels ]] || fail "dist needs one wheel for Windows. Run: make wheels"

# What is set up stays until this script or the dependencies change.
recipe=$(cat portability/windows.sh setup.cfg | cksum)
if [ "$(cat "$place/recipe" 2> /dev/null)" != "$recipe" ]; then
  rm -rf "$place"
  mkdir -p "$place"
  micromamba create --yes --quiet --platform win-64 --override-channels --channel conda-forge \
    --root-prefix "$place/mamba" --prefix "$place/python" python=$python_version
  # micromamba puts pip there, as on Linux, and Wine could take that folder for Lib.
  rm -rf "$place/python/lib"
  # pip evaluates markers for this system, so it misses what only Windows needs.
  install_into "$place/python/Lib/site-packages" "$wheels" "${pinned[@]}" \
    pytest colorama filelock
  offline_wine winecfg -v win10
  echo "$recipe" > "$place/recipe"
fi
rm -rf "$place"/python/Lib/site-packages/jax_shoehorn-*
install_into "$place/python/Lib/site-packages" --upgrade --no-deps "$wheels"

offline_wine $stress
echo "The native stress test passed under Wine."

# JAX needs Microsoft's C and C++ runtime, which lies beside python.exe.
overrides+=";ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
offline_wine "$place/python/python.exe" -P -m pytest -p no:cacheprovider portability/test_system.py "$@"
