"""Small files in the layouts of published data sets, and a way to run the data tools on them."""

import gzip
import io
import struct
import tarfile

import numpy as np
from click.testing import CliRunner
from PIL import Image

from shoehorn.convert import _commands
from shoehorn.convert._output.record import RECORD_FILE

WEB_PAGE = b"\n<!DOCTYPE html>\n<html><body><h1>403 Forbidden</h1></body></html>\n"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)
STAND_INS = {"empty": b"", "HTML": WEB_PAGE, "Git LFS": LFS_POINTER}


def run(name, *arguments):
    result = CliRunner().invoke(getattr(_commands, name), list(map(str, arguments)))
    assert result.exception is None or isinstance(result.exception, SystemExit)
    return result


def contents(folder):
    """Without the record, which has the sources' paths."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != RECORD_FILE}


def converted(name, source, out, *arguments):
    result = run(name, source, out, *arguments)
    assert result.exit_code == 0, result.stderr
    return contents(out)


def assert_refused(result, *words):
    assert result.exit_code == 1
    assert result.stderr.count("Error:") == 1
    for word in words:
        assert str(word) in result.stderr


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encoded(pixels, kind="PNG", **options):
    content = io.BytesIO()
    picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    picture.save(content, kind, **options)
    return content.getvalue()


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def container(array):
    """An images file for four dimensions, and a labels file for one."""
    array = np.asarray(array)
    content = array.astype(np.uint8 if array.ndim == 4 else "<i4").tobytes()
    return struct.pack("<4Q", *(*array.shape, 1, 1, 1)[:4]) + content


def cifar_batch(records, *label_ranges, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, label_ranges, (records, len(label_ranges)), np.uint8)
    return np.hstack([labels, noise(records, 3072, seed=seed)]).tobytes()


def cifar10_files(seed=0):
    names = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
    return {name: cifar_batch(4, 10, seed=10 * seed + n) for n, name in enumerate(names)}


def write_all(folder, files):
    for name, content in files.items():
        write(folder / name, content)
    return folder


def tar_gz(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return gzip.compress(content.getvalue(), 1, mtime=0)
