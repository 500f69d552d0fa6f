import gzip
import hashlib
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from data_files import container, contents, run
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shoehorn.convert import DataError, read_images, read_labels, read_mean

# What SuperNeurons' C++ tools write from the official data.
CHECKSUMS = """
20f8da7691cce9d8167f3f6c4bf81524293496984b70afcafab264a19a0efb19  cifar10_train_image_0.bin
06ba4d75f2d97ea1bc6f6e2aa5b1afc2cc96cd762d9a676ae96290cf2c00dc07  cifar10_train_label_0.bin
818fcaefd007a08f43eea8611276ef57ae6ca2b8c60bfcd6f1dc6b37417fe181  cifar10_test_image_0.bin
58b24f733959ad9189024513204e72ac356423b8bf559f8dbc795f72cea29409  cifar10_test_label_0.bin
a23d885cf1ef90b3b68e3737bd55738c7e573c7b2d2ab1e24f3452cfcf1729a0  mnist_train_image.bin
6bc4d6a08d4ab92191e4e7836006a18c970494397e9407ee67487a7cff3dd977  mnist_train_label.bin
ee1522fbfb2ef713cd0e4117d362acdaa9b10d898e8ebc7bfbf0027f24bdf9a4  mnist_test_image.bin
d0db77ec442ad9894734a7ec20f71d4f26cf8caedc1352aaf6d3cdf148ed3971  mnist_test_label.bin
"""


@pytest.fixture
def cifar(cifar_sample, tmp_path):
    return shutil.copytree(cifar_sample, tmp_path / "source")


def write_mnist(folder, zipped=False):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (30, 28, 28), np.uint8), rng.integers(0, 10, 30, np.uint8)
    for prefix in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            data = (
                struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
                + array.tobytes()
            )
            path = folder / f"{prefix}-{name}-ubyte{'.gz' * zipped}"
            path.write_bytes(gzip.compress(data) if zipped else data)
    return images, labels


@pytest.mark.slow
@pytest.mark.skipif("SHOEHORN_DATASETS" not in os.environ, reason="SHOEHORN_DATASETS is not set")
def test_the_official_data_gives_the_files_of_the_cpp_tools(tmp_path):
    source = Path(os.environ["SHOEHORN_DATASETS"])
    run("convert_cifar10", source / "cifar-10-batches-bin", tmp_path, 1, 1)
    run("convert_mnist", source / "mnist", tmp_path)
    for checksum, name in map(str.split, CHECKSUMS.strip().splitlines()):
        assert hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() == checksum, name
    result = run("compute_image_mean", tmp_path / "cifar10_train_image_0.bin", tmp_path / "mean")
    assert "125.307, 122.950, 113.865" in result.stdout


@pytest.mark.parametrize(("shards", "counts"), [(1, [1000]), (3, [333, 333, 334])])
def test_cifar_shards_hold_the_records_in_order(cifar, tmp_path, shards, counts):
    assert run("convert_cifar10", cifar, tmp_path, shards, 1).exit_code == 0
    batches = [np.fromfile(path, np.uint8) for path in sorted(cifar.glob("data_batch_*"))]
    parts = np.split(np.concatenate(batches).reshape(-1, 3073), np.cumsum(counts)[:-1])
    for index, records in enumerate(parts):
        images = struct.pack("<4Q", len(records), 3, 32, 32) + records[:, 1:].tobytes()
        labels = struct.pack("<4Q", len(records), 1, 1, 1) + records[:, 0].astype("<i4").tobytes()
        assert (tmp_path / f"cifar10_train_image_{index}.bin").read_bytes() == images
        assert (tmp_path / f"cifar10_train_label_{index}.bin").read_bytes() == labels
    assert (tmp_path / "classes.txt").read_text().split()[::9] == ["airplane", "truck"]


def test_a_rerun_with_fewer_shards_leaves_no_stale_one(cifar, tmp_path):
    run("convert_cifar10", cifar, tmp_path / "again", 4, 2)
    run("convert_cifar10", cifar, tmp_path / "again")
    run("convert_cifar10", cifar, tmp_path / "fresh")
    assert contents(tmp_path / "again") == contents(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (None, "missing"),
        (lambda data: b"", "empty"),
        (lambda data: data[:-5], "ends inside record 200"),
        (lambda data: data[:-3073], "199 records"),
        (lambda data: b"\x63" + data[1:], "label 99"),
    ],
)
def test_a_damaged_batch_is_named_and_earlier_output_stays(cifar, tmp_path, damage, cause):
    out, batch = tmp_path / "out", cifar / "data_batch_4.bin"
    run("convert_cifar10", cifar, out, 2, 1)
    before = contents(out)
    batch.write_bytes(damage(batch.read_bytes())) if damage else batch.unlink()
    result = run("convert_cifar10", cifar, out)
    assert result.exit_code == 1
    assert batch.name in result.stderr
    assert cause in result.stderr
    assert contents(out) == before


@pytest.mark.parametrize("zipped", [False, True])
def test_mnist(tmp_path, zipped):
    images, labels = write_mnist(tmp_path, zipped)
    assert run("convert_mnist", tmp_path, tmp_path).exit_code == 0
    for split in ("train", "test"):
        np.testing.assert_array_equal(
            read_images(tmp_path / f"mnist_{split}_image.bin")[:, 0], images
        )
        np.testing.assert_array_equal(read_labels(tmp_path / f"mnist_{split}_label.bin"), labels)


@given(zipped=st.booleans(), number=st.integers(0, 3), kept=st.floats(0, 0.999))
def test_an_mnist_file_cut_anywhere_is_named(tmp_path_factory, zipped, number, kept):
    source, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("out")
    write_mnist(source, zipped)
    path = sorted(source.iterdir())[number]
    os.truncate(path, int(kept * path.stat().st_size))
    result = run("convert_mnist", source, out)
    assert (result.exit_code, contents(out)) == (1, {})
    assert path.name in result.stderr


def test_the_mean_is_exact_over_all_shards(cifar, tmp_path):
    run("convert_cifar10", cifar, tmp_path, 3, 1)
    shards = sorted(tmp_path.glob("cifar10_train_image_*"))
    assert run("compute_image_mean", *shards, tmp_path / "mean").exit_code == 0
    expected = np.concatenate(list(map(read_images, shards))).mean(0, np.float64).astype("<f4")
    assert (tmp_path / "mean").read_bytes() == expected.tobytes()
    np.testing.assert_array_equal(read_mean(tmp_path / "mean", (3, 32, 32)), expected)


def test_the_mean_refuses_what_would_give_a_wrong_one_or_lose_data(cifar, tmp_path):
    run("convert_cifar10", cifar, tmp_path, 2, 1)
    first, second = sorted(tmp_path.glob("cifar10_train_image_*"))
    assert "would replace it" in run("compute_image_mean", first, second).stderr
    assert len(read_images(second)) == 500
    mean = tmp_path / "mean"
    labels = tmp_path / "cifar10_train_label_0.bin"
    assert "holds labels" in run("compute_image_mean", labels, mean).stderr
    os.truncate(second, 100_000)
    assert "cut short" in run("compute_image_mean", first, second, mean).stderr
    assert not mean.exists()


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB")])
def test_the_mean_as_a_picture(tmp_path, channels, mode):
    images = np.random.default_rng(0).integers(0, 256, (5, channels, 4, 6))
    (tmp_path / "images").write_bytes(container(images))
    arguments = tmp_path / "images", tmp_path / "mean", "--picture"
    assert ".png" in run("compute_image_mean", *arguments, tmp_path / "images").stderr
    assert contents(tmp_path) == {"images": container(images)}
    assert run("compute_image_mean", *arguments, tmp_path / "mean.png").exit_code == 0
    with Image.open(tmp_path / "mean.png") as picture:
        assert picture.mode == mode
        np.testing.assert_array_equal(
            np.atleast_3d(picture), images.mean(0).round().transpose(1, 2, 0)
        )


def test_labels_with_the_cpp_cifar100_header_are_read(tmp_path):
    (tmp_path / "labels").write_bytes(struct.pack("<4Q2i", 2, 3, 1, 1, 7, 99))
    assert read_labels(tmp_path / "labels").tolist() == [7, 99]


@given(
    header=st.lists(st.integers(0, 3) | st.integers(0, 2**64 - 1), max_size=4),
    body=st.binary(max_size=12),
)
def test_any_file_is_read_whole_or_refused_by_name(tmp_path, header, body):
    path = tmp_path / "file.bin"
    path.write_bytes(struct.pack(f"<{len(header)}Q", *header) + body)
    for read in (read_images, read_labels):
        try:
            outcome = read(path).tobytes() == path.read_bytes()[32:]
        except DataError as error:
            outcome = path.name in str(error)
        assert outcome


def test_the_converters_never_import_jax(python):
    program = "import sys, shoehorn.convert._commands; print('jax' in sys.modules)"
    assert python(program) == "False\n"


def test_no_data_tool_imports_jax_and_cifar_needs_no_heavy_module(python, cifar_sample, tmp_path):
    program = f"""
        import importlib, pkgutil, sys
        import shoehorn.convert as package
        from shoehorn.convert._commands import convert_cifar10

        convert_cifar10([{str(cifar_sample)!r}, {str(tmp_path)!r}], standalone_mode=False)
        print(sorted(sys.modules.keys() & {{"numpy", "PIL", "tqdm"}}))
        for module in pkgutil.walk_packages(package.__path__, "shoehorn.convert."):
            if not module.name.endswith("windows"):
                importlib.import_module(module.name)
        print("PIL" in sys.modules, "jax" in sys.modules)
    """
    assert python(program).splitlines()[-2:] == ["[]", "True False"]
