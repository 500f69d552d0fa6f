"""The pool as a library of its own, on the tiers that every machine has."""

import copy as copying
import shlex
import signal
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from shoehorn.profiler.pool import Tier, copy

MIB = 1 << 20
OPENING = """
        import os, sys, numpy as np
        from shoehorn.profiler.pool import Tier, copy

        def failure(attempt):
            try:
                attempt()
            except Exception as error:
                return f"{type(error).__name__}: {error}"
"""

pytestmark = pytest.mark.filterwarnings("ignore:The folder .* is itself in RAM")


@pytest.fixture
def file(tmp_path):
    return Tier.file(tmp_path)


def contents(block):
    copy(seen := bytearray(block.size), block)
    return seen


def open_files(folder, process="self"):
    links = Path(f"/proc/{process}/fd").iterdir()
    return [link for link in links if link.exists() and str(folder) in str(link.readlink())]


def test_it_works_without_jax(python):
    program = """
        import sys
        sys.modules["jax"] = sys.modules["jaxlib"] = None
        from shoehorn.profiler.pool import Tier
        view = memoryview(Tier.host().allocate("1KiB"))
        view[:2] = b"ok"
        print(bytes(view[:2]).decode(), len(view), view.format)
    """
    assert python(program) == "ok 1024 B\n"


def test_a_view_keeps_the_bytes_of_a_freed_block(pool):
    host = Tier.host()
    before = host.stats().live_bytes
    with host.allocate(MIB) as block:
        view, address = np.frombuffer(block, np.float32), block.address
    assert view.ctypes.data == address != host.allocate(MIB).address
    assert host.stats().live_bytes == before + MIB
    del view
    assert host.stats().live_bytes == before
    with pytest.raises(ValueError, match="was freed"):
        memoryview(block)


def test_a_block_is_freed_once(file):
    block = file.allocate(100)
    with pytest.raises(TypeError, match="duplicated"):
        copying.copy(block)
    block.free()
    assert file.stats().live_bytes == 0
    for misuse in (block.free, lambda: contents(block), lambda: block.address):
        with pytest.raises(ValueError, match="was freed"):
            misuse()


def test_a_blocks_streams_last_until_it_is_freed(file):
    class Stream:
        def __init__(self, ptr):
            self.ptr = ptr

    streams = [Stream(16), Stream(32)]
    block, alive = file.allocate(1, streams[0]), weakref.WeakSet(streams)
    for stream in (32, streams[1], 32):
        block.use_on(stream)
    del streams
    assert len(alive) == 2
    block.free()
    assert not alive
    with pytest.raises(TypeError, match="not a stream"):
        file.allocate(1, "fast")


def test_empty_blocks_are_distinct_and_bad_sizes_are_refused(file):
    blocks = [file.allocate(0), file.allocate(0)]
    assert blocks[0].address != blocks[1].address
    assert contents(blocks[0]) == bytes(Tier.host().allocate(0)) == b""
    for size, error in ((-1, ValueError), (2**64 + 1, ValueError), (0.5, ValueError)):
        with pytest.raises(error, match="size"):
            file.allocate(size)
    for tier in (file, Tier.host()):
        with pytest.raises(MemoryError, match="that the system can give"):
            tier.allocate(2**62)


def test_copies_take_any_contiguous_buffer_and_check_their_bounds(file):
    block, array = file.allocate(24), np.arange(12).reshape(3, 4).astype(jnp.bfloat16)
    copy(block, array)
    copy(block, b"abc", size=2, destination_offset=22)
    assert contents(block) == array.tobytes()[:22] + b"ab"
    misuses = {
        "contiguous": lambda: copy(block, array.T),
        "read-only": lambda: copy(bytes(24), block),
        "25 bytes can't be copied": lambda: copy(block, bytes(25)),
        "offset -1": lambda: copy(block, b"a", destination_offset=-1),
        "overlap": lambda: copy(block, block, source_offset=1),
    }
    for message, misuse in misuses.items():
        with pytest.raises(ValueError, match=message):
            misuse()
    with pytest.raises(BufferError, match="file block"):
        memoryview(block)
    assert contents(block) == array.tobytes()[:22] + b"ab"


def test_a_refusal_explains_itself(file):
    file.set_limit("10MiB")
    small, large = file.allocate("1MiB"), file.allocate("6MiB")
    with pytest.raises(MemoryError) as refusal:
        file.allocate("4MiB")
    for part in (
        "no room for 4.00 MiB (4194304 bytes)",
        "limit of 10.0 MiB, 7.00 MiB is live and 3.00 MiB is free",
        "largest hole takes 3.00 MiB",
        f"6.00 MiB at {large.address:#x}, 1.00 MiB at {small.address:#x}",
    ):
        assert part in str(refusal.value)
    with pytest.raises(ValueError, match=r"already hold 7\.00 MiB"):
        file.set_limit("6MiB")
    file.set_limit(None)
    assert file.allocate("4MiB").size == 4 * MIB


def test_trim_gives_pages_back_to_the_system(python, tmp_path):
    program = f"""{OPENING}
        page = os.sysconf("SC_PAGESIZE")
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * page
        host, before = Tier.host(), resident()
        np.asarray(host.allocate("256MiB"))[:] = 1
        kept = resident() - before
        host.trim()
        print(kept >> 20, (resident() - before) >> 20)
    """
    kept, left = map(int, python(program).split())
    assert kept >= 250
    assert left < 8

    file = Tier.file(tmp_path)
    (link,) = open_files(tmp_path)
    file.allocate("8MiB").free()
    assert link.stat().st_blocks * 512 >= 8 * MIB
    file.trim()
    assert link.stat().st_blocks * 512 < MIB


def test_a_file_is_private_and_goes_with_its_last_block(tmp_path):
    block = Tier.file(tmp_path).allocate(10)
    (link,) = open_files(tmp_path)
    assert (link.stat().st_mode & 0o777, link.stat().st_nlink) == (0o600, 0)
    del block
    assert not open_files(tmp_path)
    with pytest.raises(FileNotFoundError, match="missing"):
        Tier.file(tmp_path / "missing")


def test_a_kill_leaves_nothing_behind(tmp_path):
    program = f"""{OPENING}
        block = Tier.file({str(tmp_path)!r}).allocate("1MiB")
        os.kill(os.getpid(), 9)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)])
    assert done.returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_a_folder_in_ram_gets_a_warning():
    with pytest.warns(UserWarning, match="/dev/shm is itself in RAM"):
        Tier.file("/dev/shm")


FILLS_THE_DISK = f"""{OPENING}
        import signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        file, sent = Tier.file(sys.argv[1]), os.urandom(1 << 20)
        copy(kept := file.allocate(len(sent)), sent)
        print(failure(lambda: file.allocate("8MiB")))
        copy(file.allocate(len(sent)), kept)
        copy(received := bytearray(len(sent)), kept)
        print(received == sent)
"""


@pytest.mark.parametrize("setup", ["ulimit -f 8192", 'mount -t tmpfs -o size=4m none "$0"'])
def test_a_full_disk_is_an_exception_that_harms_nothing(tmp_path, setup):
    shell = ["unshare", "--map-root-user", "--mount"] * ("mount" in setup) + ["sh", "-c"]
    if subprocess.run([*shell, setup, tmp_path], capture_output=True).returncode:
        pytest.skip("This user can't mount a small disk.")
    program = [tmp_path, sys.executable, "-c", textwrap.dedent(FILLS_THE_DISK), tmp_path]
    done = subprocess.run([*shell, f'{setup} && exec "$@"', *program], capture_output=True)
    assert done.stdout.startswith(b"MemoryError: There is no room for 8.00 MiB"), done.stderr
    assert (b"under `ulimit -f`" in done.stdout) == ("ulimit" in setup)
    assert done.stdout.endswith(b"make room outside the pool.\nTrue\n")


def test_under_a_data_limit_only_what_is_committed_counts(python):
    program = f"""{OPENING}
        import resource
        used = int(open("/proc/self/statm").read().split()[5]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_DATA, (used + (256 << 20),) * 2)
        host = Tier.host()
        with host.allocate("200MiB") as block:
            np.asarray(block)[::1 << 20] = 1
            print(failure(lambda: host.allocate("100MiB")).splitlines()[0])
        host.trim()
        print(len(np.empty(200 << 20, np.uint8)) >> 20, host.allocate("220MiB").size >> 20)
    """
    refusal, sizes = python(program).splitlines()
    assert "that the system can give under `ulimit -d`, 200.0 MiB is live" in refusal
    assert sizes == "200 220"


def test_an_address_limit_is_named(python):
    program = f"""{OPENING}
        import resource
        used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
        print(failure(Tier.host))
    """
    assert python(program).endswith("Raise or lift `ulimit -v`.\n")


def test_many_holes_make_few_mappings():
    def mappings():
        return Path("/proc/self/maps").read_text().count("\n")

    host, before = Tier.host(), mappings()
    blocks = [host.allocate(16 << 10) for _ in range(2000)]
    del blocks[::2]
    host.trim()
    assert mappings() < before + 100
    for block in blocks:
        copy(block, b"kept")
    assert contents(blocks[-1]).startswith(b"kept")


def test_a_forked_child_has_its_own_host_and_cannot_harm_the_file(python, tmp_path):
    program = f"""{OPENING}
        import threading, warnings
        warnings.simplefilter("ignore")
        host, file = Tier.host(), Tier.file({str(tmp_path)!r})
        in_memory, on_disk = host.allocate(5), file.allocate(5)
        for block in (in_memory, on_disk):
            copy(block, b"first")

        def churn():
            while True:
                host.allocate("64MiB")
                host.trim()

        threading.Thread(target=churn, daemon=True).start()
        for _ in range(30):
            if not os.fork():
                copy(in_memory, b"child")
                host.allocate(1)
                said = failure(lambda: file.allocate(1)), failure(lambda: copy(on_disk, b"child"))
                on_disk.free()
                file.trim()
                Tier.file().allocate(1)
                sys.exit(not all("is a fork" in text for text in said))
            assert os.wait()[1] == 0
        copy(seen := bytearray(5), on_disk)
        print(bytes(in_memory).decode(), seen.decode())
    """
    assert python(program) == "first first\n"


def test_blocks_and_threads_may_outlive_the_interpreter(python):
    program = f"""{OPENING}
        import atexit, threading
        blocks = [Tier.host().allocate(100), Tier.file().allocate(100)]
        view = memoryview(blocks[0])
        blocks.append(blocks)

        def churn(tier):
            while True:
                copy(tier.allocate("1MiB"), blocks[1])

        for tier in (Tier.host(), Tier.file()):
            threading.Thread(target=churn, args=[tier], daemon=True).start()
        atexit.register(lambda: print(copy(view, blocks[1]), Tier.host().allocate(7).size))
    """
    assert python(program) == "None 7\n"


def test_threads_keep_their_bytes_apart(file):
    def round_trip(value):
        sent = bytes([value % 256]) * (1 + value * 997)
        with Tier.host().allocate(len(sent)) as block, file.allocate(len(sent)) as spilled:
            copy(block, sent)
            copy(spilled, block)
            if not value % 50:
                file.trim()
            return contents(spilled) == sent

    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(round_trip, range(600)))
    assert file.stats().live_bytes == 0


def test_the_manuals_c_program_runs(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/reference/pool.md").read_text()
    (tmp_path / "spill.c").write_text(manual.split("```c\n")[1].split("```")[0])
    flags = subprocess.check_output([sys.executable, "-m", "shoehorn.profiler.pool"], text=True)
    strict = ["-std=c99", "-pedantic", "-Wall", "-Werror"]
    subprocess.run(["cc", *strict, "spill.c", *shlex.split(flags)], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"], cwd=tmp_path, text=True)
    assert printed.startswith("hello, from 6 live bytes\nNo block starts at 0x")
