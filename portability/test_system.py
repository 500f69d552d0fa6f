"""The main job of an installed Shoehorn, on any system. It needs nothing from `tests/`."""

import gzip
import hashlib
import json
import os
import signal
import struct
import subprocess
import sys
import textwrap
from importlib.metadata import entry_points
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from shoehorn.convert import read_images, read_labels, read_mean
from shoehorn.profiler import HostArray, fit, install, profile
from shoehorn.profiler.pool import Tier, copy

MIB = 1 << 20
CIFAR = Path(__file__).parents[1] / "demo" / "cifar-10-batches-bin"
# No single code page of Windows has all of these letters.
FOREIGN = "données 猫"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}

SCRIPT = """
    import jax, jax.numpy as jnp

    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)  # 層
        return x.sum()

    weights = [jnp.eye(64) for _ in range(12)]
    x = jnp.ones((8192, 64))
    print(jax.jit(jax.grad(loss))(weights, x)[0].block_until_ready().shape)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current one."""
    (tmp_path / FOREIGN).mkdir()
    monkeypatch.chdir(tmp_path / FOREIGN)
    return tmp_path / FOREIGN


@pytest.fixture
def pool():
    yield install()
    install(limit=2**62)


def start(name, *arguments):
    """Starts a command as its launcher would, since `pip --target` makes none that runs."""
    (point,) = entry_points(group="console_scripts", name=name)
    program = f"from {point.module} import {point.attr}; {point.attr}()"
    return subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], **PIPES)


def command(name, *arguments, status=0):
    """Gives all that it printed."""
    process = start(name, *arguments)
    printed = "".join(process.communicate(timeout=300))
    assert process.returncode == status, printed
    return printed


def script(text, name="model.py"):
    Path(name).write_text(textwrap.dedent(text).lstrip(), "utf-8")
    return name


def summary_of(run):
    return json.loads(Path(run, "summary.json").read_bytes())


def contents(folder):
    """Without the converters' record, which has the sources' paths."""
    paths = sorted(Path(folder).iterdir(), key=lambda path: path.name)
    return {path.name: path.read_bytes() for path in paths if path.name != ".shoehorn-sources.json"}


def checksum(folder):
    digest = hashlib.sha256()
    for name, content in contents(folder).items():
        digest.update(name.encode() + content)
    return digest.hexdigest()[:16]


def noise(*shape, seed=0):
    """The same in every NumPy. It has the line ends that a file in text mode would change."""
    content = hashlib.shake_128(bytes(seed)).digest(int(np.prod(shape)))
    return np.frombuffer(content, np.uint8).reshape(shape)


def write_mnist(folder):
    folder.mkdir()
    arrays = {}
    for split, count in (("train", 256), ("t10k", 64)):
        arrays[f"{split}-images-idx3-ubyte"] = noise(count, 28, 28, seed=count)
        arrays[f"{split}-labels-idx1-ubyte"] = noise(count) % 10
    for name, array in arrays.items():
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        (folder / f"{name}.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return arrays


def write_picture(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def test_cifar_and_its_mean_have_the_bytes_that_linux_gives(folder):
    out = folder / "out"
    command("convert_cifar10", CIFAR, out, 3, 2)
    # These replace the earlier shards.
    assert "1,000 images of 3x32x32" in command("convert_cifar10", CIFAR, out)
    command("compute_image_mean", out / "cifar10_train_image_0.bin", out / "train.mean")

    batches = [np.fromfile(CIFAR / f"data_batch_{n}.bin", np.uint8) for n in range(1, 6)]
    records = np.concatenate(batches).reshape(-1, 3073)
    images = records[:, 1:].reshape(-1, 3, 32, 32)
    np.testing.assert_array_equal(read_images(out / "cifar10_train_image_0.bin"), images)
    np.testing.assert_array_equal(read_labels(out / "cifar10_train_label_0.bin"), records[:, 0])
    np.testing.assert_allclose(read_mean(out / "train.mean", (3, 32, 32)), images.mean(0), 1e-6)
    assert checksum(out) == "8b6191d5b562c43c"
    assert "airplane" in command("shoehorn", "inspect", out)


def test_mnist_has_the_bytes_that_linux_gives(folder):
    arrays = write_mnist(folder / "mnist")
    command("convert_mnist", folder / "mnist", folder / "out")
    (images,) = folder.glob("out/*train_image*.bin")
    np.testing.assert_array_equal(read_images(images)[:, 0], arrays["train-images-idx3-ubyte"])
    assert checksum("out") == "82e1150514035091"


def test_folders_of_pictures_have_the_bytes_that_linux_gives(folder):
    for label, name in enumerate(["Zebra", "ant", FOREIGN]):
        for number, stem in enumerate("aBcDe"):
            pixels = noise(9, 12, 3, seed=5 * label + number)
            write_picture(folder / "pictures" / name / f"{stem}.png", pixels)
    command("convert_folders", "pictures", "out", "--size", "9x12")
    assert contents("out")["classes.txt"] == f"Zebra\nant\n{FOREIGN}\n".encode()
    assert checksum("out") == "abf0bff4a557e682"


def test_workers_decode_a_list_and_its_pictures_are_deleted(folder):
    pictures = noise(1000, 4, 4, 3)
    for label, pixels in enumerate(pictures):
        write_picture(folder / "pictures" / "all" / f"{label}.bmp", pixels)
    Path("list.txt").write_bytes(b"".join(b"all\\%d.bmp %d\r\n" % (n, n) for n in range(1000)))
    command("convert_jpeg", "pictures", "list.txt", "out", "train", 4, 4, 2, "-d")
    images, labels = read_images("out/train_data_1.bin"), read_labels("out/train_label_1.bin")
    np.testing.assert_array_equal(images.transpose(0, 2, 3, 1), pictures[labels])
    assert checksum("out") == "80aeae34195ad12e"
    assert not os.listdir("pictures/all")


def test_output_that_is_being_read_is_replaced_whole_or_not_at_all(folder):
    command("convert_cifar10", CIFAR, "new", 2, 2)
    command("convert_cifar10", CIFAR, "out")
    earlier, mapped = contents("out"), read_images("out/cifar10_train_image_0.bin")
    process = start("convert_cifar10", CIFAR, "out", 2, 2)
    assert "Traceback" not in process.communicate(timeout=300)[1]
    assert contents("out") == (earlier if process.returncode else contents("new"))
    assert mapped.tobytes() == earlier["cifar10_train_image_0.bin"][32:]


def test_bytes_go_through_the_hosts_tier_and_a_files(folder):
    host, disk, content = Tier.host(), Tier.file(folder), noise(3 * MIB)
    with host.allocate("3MiB") as there, disk.allocate("4MiB") as spilled:
        np.frombuffer(there, np.uint8)[:] = content
        copy(spilled, there, size=3 * MIB, destination_offset=5)
        back = np.zeros_like(content)
        copy(back, spilled, size=3 * MIB, source_offset=5)
        assert disk.stats().live_bytes == 4 * MIB
    np.testing.assert_array_equal(back, content)
    disk.trim()
    assert (disk.stats().live_bytes, disk.stats().reserved_bytes) == (0, 0)
    disk.set_limit("1MiB")
    with pytest.raises(MemoryError, match="limit"):
        disk.allocate("2MiB")


def test_the_pool_holds_xlas_arrays_and_refuses_them_past_its_limit(pool):
    before = pool.stats().live_bytes
    array = jnp.arange(2 * MIB).block_until_ready()
    assert pool.stats().live_bytes - before >= 8 * MIB
    install(limit="64MiB")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="RESOURCE_EXHAUSTED"):
        jnp.ones(32 * MIB).block_until_ready()
    assert int(array[-1]) == 2 * MIB - 1


def layers(side, depth, batch):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((depth, side, side), np.float32) / np.float32(side**0.5)
    return list(weights), rng.standard_normal((batch, side), np.float32)


def descend(weights, x):
    def loss(weights):
        y = x
        for weight in weights:
            y = jnp.tanh(y @ weight)
        return (y**2).mean()

    return jax.tree.map(lambda weight, slope: weight - slope, weights, jax.grad(loss)(weights))


@jax.grad
def gradient(weight, x):
    """No axis runs through all of its layers, so tiling alone doesn't make it fit."""
    for _ in range(24):
        x = jnp.tanh(x @ weight).T
    return (x**2).sum()


@pytest.mark.parametrize("policy", ["none", "recompute", "offload", "auto"])
def test_fit_gives_jits_results_within_the_budget(pool, folder, policy):
    (weight,), x = layers(512, 1, 512)
    expected = np.array(jax.jit(gradient)(weight, x))
    step = fit(gradient, "100%" if policy == "none" else "50%", policy=policy)
    step.plan(weight, x)
    others = pool.stats().live_bytes
    with profile("run") as recording:
        np.testing.assert_allclose(step(weight, x), expected, atol=1e-4 * abs(expected).max())
    summary = summary_of("run")
    assert MIB < recording.peak_bytes - others <= summary["budget_bytes"] <= summary["jit_bytes"]
    if policy != "auto":
        assert bool(summary["offloaded_bytes"]) == (policy == "offload")
        assert bool(summary["recomputed_ops"]) == (policy == "recompute")


def test_state_streams_through_a_budget_that_is_smaller(pool):
    weights, x = layers(256, 16, 8)
    expected = [np.array(weight) for weight in jax.jit(descend)(descend(weights, x), x)]
    step = fit(descend, 3 * MIB, offload_state=True, donate_argnums=0)
    weights = step(weights, x)
    others = pool.stats().live_bytes
    with profile() as recording:
        weights = jax.block_until_ready(step(weights, x))
    assert any(isinstance(weight, HostArray) for weight in weights)
    assert recording.peak_bytes - others <= 3 * MIB
    for own, other in zip(weights, expected, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-5)


def test_a_script_is_recorded_reported_and_fitted(folder):
    run = "shoehorn", "run", "--force", "--out", folder / "run"
    assert "(64, 64)" in command(*run, script(SCRIPT))
    assert summary_of("run")["peak_bytes"] > 24 * MIB
    for _ in range(2):
        assert "model.py:5" in command("shoehorn", "report", folder / "run", "--trace", "trace")
    assert "# 層" in Path("run/report.html").read_text("utf-8")
    assert json.loads(Path("trace").read_bytes())["traceEvents"]

    assert "fit would help" in command(*run, "--limit", "16MiB", "model.py", status=1)
    assert "(64, 64)" in command(*run, "--budget", "16MiB", "model.py")
    (changed,) = summary_of("run")["changed_programs"]
    assert summary_of("run")["peak_bytes"] <= 16 * MIB < changed["jit_bytes"]
    assert sorted(os.listdir("run")) == ["recording", "report.html", "summary.json"]


def test_a_scripts_arguments_and_status_pass_through(folder):
    arguments = ["*.py", "~", "a b", "", FOREIGN]
    program = f"import sys; assert sys.argv[1:] == {arguments}, sys.argv; sys.exit(3)"
    printed = command("shoehorn", "run", "--out", "run", script(program), *arguments, status=3)
    assert "ended with status 3" in printed


def test_a_crash_passes_through(folder):
    script("import ctypes; ctypes.pythonapi.Py_FatalError(b'crash')")
    status = subprocess.run([sys.executable, "model.py"], capture_output=True).returncode
    assert "The run " in command("shoehorn", "run", "--out", "run", "model.py", status=status)


@pytest.mark.parametrize(
    ("status", "words"),
    [(-9, "was killed"), (-31, "by signal 31"), (0xC0000005, "status 0xC0000005")],
)
def test_the_ending_of_another_systems_run_is_read(folder, status, words):
    Path("run/recording").mkdir(parents=True)
    lines = ["shoehorn recording", 2], ["note", {"status": status}]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    Path("run/recording/labels.jsonl").write_bytes(text.encode())
    assert words in command("shoehorn", "report", "run")


def test_a_second_run_keeps_out_and_a_killed_one_takes_its_script_along(folder):
    program = """
        import time, jax.numpy as jnp
        held = jnp.ones(1 << 20).block_until_ready()
        print("started", flush=True)
        time.sleep(200)
    """
    first = start("shoehorn", "run", "--out", "run", script(program))
    try:
        assert first.stdout.readline() == "started\n"
        second = "shoehorn", "run", "--force", "--out", "run", script("", "other.py")
        assert "concurrent-run-1" in command(*second)
    finally:
        first.kill()
    # The pipes close only once the script is gone too.
    first.communicate(timeout=60)
    assert "model.py:2" in command("shoehorn", "report", "run")
    assert "concurrent-run" not in command(*second)


def test_training_keeps_its_budget_and_resumes_to_the_same_weights(folder):
    write_mnist(folder / "mnist")
    command("convert_mnist", "mnist", "data")
    train = ["train", "lenet", "--data", "data", "--steps", "6", "--batch-size", "128"]
    train += ["--rate", "0.01", "--budget", "70%", "--checkpoint-every", "2"]
    command("shoehorn", *train, "--out", "whole")
    whole = summary_of("whole")
    assert whole["peak_bytes"] <= whole["budget_bytes"] < whole["jit_bytes"]

    # No other process can send Ctrl-C to just this one on Windows.
    program = """
        import signal
        from shoehorn.nets._training import runner
        from shoehorn.profiler._commands import main

        def save(run, checkpoint, save=runner.save_checkpoint):
            save(run, checkpoint)
            if len(checkpoint.losses) == 2:
                print("saved", flush=True)
                input()
                signal.raise_signal(signal.SIGINT)

        runner.save_checkpoint = save
        main()
    """
    interrupted = [sys.executable, script(program), *train, "--out", "run"]
    with subprocess.Popen(interrupted, stdin=subprocess.PIPE, **PIPES) as process:
        assert process.stdout.readline() == "saved\n", process.stderr.read()
        second = command("shoehorn", *train, "--out", "run", "--resume", status=1)
        assert "Stopped after step 3" in process.communicate("\n", timeout=300)[1]
    assert process.returncode == 128 + signal.SIGINT
    assert "still training" in second

    command("shoehorn", *train, "--out", "run", "--resume")
    assert summary_of("run")["losses"] == whole["losses"]
    expected, found = (load_file(f"{run}/checkpoint.safetensors") for run in ("whole", "run"))
    np.testing.assert_equal(found, expected)
