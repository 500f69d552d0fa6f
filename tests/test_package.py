import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_runs_outside_the_checkout(python, tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    subprocess.run(
        [sys.executable, "-m", "zipfile", "-e", *tmp_path.glob("*.whl"), tmp_path / "site"],
        check=True,
    )
    program = f"""
        import shoehorn.nets._commands.classification
        from shoehorn.profiler import fit, profile
        from shoehorn.profiler.pool._bindings.library import native

        with profile({str(tmp_path / "run")!r}):
            print(fit(lambda x: x + 1)(1), native._name)
    """
    assert python(program, PYTHONPATH=str(tmp_path / "site")).startswith(f"2 {tmp_path}/site/")
    assert (tmp_path / "site/shoehorn/profiler/pool/include/shoehorn.h").exists()
    assert (tmp_path / "run" / "report.html").exists()
    for needed in ("_shoehorn_pytest.py", "shoehorn/profiler/_run/startup/sitecustomize.py"):
        assert (tmp_path / "site" / needed).exists()


def built_with(compiler, folder):
    source, unbuilt = folder / "source", shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("convert", "nets", "profiler"):
        shutil.copytree(ROOT / name, source / name, ignore=unbuilt)
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "_shoehorn_pytest.py"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", folder, source]
    return subprocess.run(build, env=os.environ | {"CXX": compiler}, capture_output=True, text=True)


def test_without_a_compiler_the_wheel_is_pure_python(tmp_path):
    assert built_with("no-such-compiler", tmp_path).returncode == 0
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "shoehorn/convert/__init__.py" in names
    assert "shoehorn/profiler/pool/libshoehorn.so" not in names


def test_a_compiler_that_fails_is_an_error(tmp_path):
    done = built_with("false", tmp_path)
    assert done.returncode
    assert "false" in done.stderr + done.stdout
    assert not list(tmp_path.glob("*.whl"))
