"""Races between streams, each of which a missing wait would lose. `test_streams.py` runs them.

They use the driver directly, so that they run on a GPU and on its stand-in alike.
"""

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest
from transfers import AWAIT, OFFLOAD, PREFETCH, RELEASE, transfer

from shoehorn.profiler.pool import Tier, copy
from shoehorn.profiler.pool._bindings.library import native

MIB = 1 << 20
SIZE = 20 * MIB
PER_THREAD = 2

device, pinned = Tier.device(), Tier.pinned()
driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
driver.cuDevicePrimaryCtxRetain(byref(context), 0)
driver.cuCtxPushCurrent_v2(context)


def new_stream(*, lasts=False):
    stream = c_void_p()
    assert not driver.cuStreamCreate(byref(stream), 1)
    assert not native.shoehorn_set_stream_lasts(c_void_p(device._arena.handle), stream, lasts)
    return stream.value


def stall(stream):
    assert not driver.cuLaunchHostFunc(
        c_void_p(stream), ctypes.CDLL(None).usleep, c_void_p(100_000)
    )


def fill(block, value, stream):
    arguments = c_size_t(block.address), value, c_size_t(block.size), c_void_p(stream)
    assert not driver.cuMemsetD8Async(*arguments)


def finish(*streams):
    for stream in streams:
        assert not driver.cuStreamSynchronize(c_void_p(stream))


def values_in(block):
    seen = np.empty(block.size, np.uint8)
    copy(seen, block)
    return {seen.min(), seen.max()}


def freed_while_it_is_written(writer, owner=...):
    with device.allocate(SIZE, writer if owner is ... else owner) as block:
        block.use_on(writer)
        stall(writer)
        fill(block, 1, writer)
        return block.address


def assert_reused_safely(address, writer, stream):
    with device.allocate(SIZE, stream) as block:
        assert block.address == address
        fill(block, 2, stream)
        finish(stream, writer)
        assert values_in(block) == {2}


def case_another_stream_waits_for_the_work_on_a_freed_block():
    for writer in (new_stream(), new_stream(lasts=True), 0, PER_THREAD):
        for stream in (new_stream(), new_stream(lasts=True), 0):
            assert_reused_safely(freed_while_it_is_written(writer), writer, stream)


def case_it_waits_for_each_stream_that_used_the_block():
    owner, guest = new_stream(), new_stream()
    assert_reused_safely(freed_while_it_is_written(guest, owner), guest, owner)


def case_the_wait_is_handed_on_with_the_bytes():
    writer, idle = new_stream(lasts=True), new_stream()
    address = freed_while_it_is_written(writer)
    parts = [device.allocate(SIZE // 4, idle) for _ in range(3)]
    del parts
    assert_reused_safely(address, writer, new_stream())


def case_a_stream_may_be_destroyed_once_its_blocks_are_freed():
    for lasts in (False, True):
        writer = new_stream(lasts=lasts)
        address = freed_while_it_is_written(writer)
        native.shoehorn_set_stream_lasts(c_void_p(device._arena.handle), c_void_p(writer), 0)
        assert not driver.cuStreamDestroy_v2(c_void_p(writer))
        assert_reused_safely(address, 0, new_stream())


def case_pages_are_unmapped_only_after_the_work_on_them():
    writer = new_stream(lasts=True)
    freed_while_it_is_written(writer)
    device.trim()
    finish(writer)
    assert device.stats().reserved_bytes == 0


def case_the_host_waits_for_a_copy_from_a_freed_pinned_block():
    stream = new_stream()
    target = device.allocate(SIZE, stream)
    with pinned.allocate(SIZE) as source:
        np.asarray(source)[:], address = 1, source.address
        stall(stream)
        copy(target, source, stream=stream)
    with pinned.allocate(SIZE) as successor:
        np.asarray(successor)[:] = 2
        assert successor.address == address
    assert values_in(target) == {1}


def case_a_copy_comes_after_the_work_on_its_blocks():
    writer, copier = new_stream(), new_stream()
    source, target = device.allocate(SIZE, writer), pinned.allocate(SIZE)
    for value, stream in enumerate((copier, None), 1):
        stall(writer)
        fill(source, value, writer)
        copy(target, source, stream=stream)
        assert values_in(target) == {value}


def case_bytes_survive_a_copy_between_any_two_tiers():
    tiers, rng = (device, pinned, Tier.host(), Tier.file()), np.random.default_rng(0)
    for first in tiers:
        for second in tiers:
            sent, received = np.frombuffer(rng.bytes(SIZE + 3), np.uint8), np.empty(SIZE, np.uint8)
            with first.allocate(SIZE + 3) as one, second.allocate(SIZE + 5) as other:
                copy(one, sent)
                copy(other, one, source_offset=3, destination_offset=5)
                copy(received, other, source_offset=5)
            assert np.array_equal(received, sent[3:])
    with pytest.raises(ValueError, match="without a stream"):
        copy(device.allocate(8), bytes(8), stream=0)


def case_holes_do_not_cost_a_large_block_its_room():
    device.set_limit("64MiB")
    blocks = [device.allocate("4MiB") for _ in range(16)]
    for value, block in enumerate(blocks):
        fill(block, value, 0)
    del blocks[::2], block
    large = device.allocate("32MiB")
    fill(large, 99, 0)
    assert [values_in(block) for block in blocks] == [{value} for value in range(1, 16, 2)]
    with pytest.raises(MemoryError, match=r"GPU 0\. Of the limit of 64\.0 MiB, 64\.0 MiB is live"):
        device.allocate(1)


def case_a_forked_child_leaves_the_gpu_alone():
    block = device.allocate(SIZE)
    fill(block, 7, 0)
    if not (child := os.fork()):
        refused = 0
        for attempt in (Tier.device, lambda: device.allocate(1), lambda: values_in(block)):
            try:
                attempt()
            except RuntimeError as error:
                refused += "fork" in str(error)
        block.free()
        device.trim()
        os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert values_in(block) == {7}


def case_a_loop_offloads_one_buffer_and_gets_its_values_back_in_reverse():
    compute, buffer = new_stream(), device.allocate(SIZE)
    stall(compute)
    for value in (1, 2, 3):
        fill(buffer, value, compute)
        assert not transfer(OFFLOAD, buffer, compute)
        assert not transfer(RELEASE, buffer, compute)
    seen = [device.allocate(SIZE) for _ in range(3)]
    for block in seen:
        fill(buffer, 9, compute)
        assert not transfer(PREFETCH, buffer, compute)
        assert not transfer(AWAIT, buffer, compute, frees=True)
        copy(block, buffer, stream=compute)
    finish(compute)
    assert list(map(values_in, seen)) == [{3}, {2}, {1}]
    assert pinned.stats().live_bytes == 0
    assert "never offloaded" in transfer(PREFETCH, buffer, compute)


def case_a_failed_run_gives_its_host_blocks_back():
    compute, buffer, other = new_stream(), device.allocate(SIZE), device.allocate(SIZE)
    for run, block in ((1, other), (2, buffer)):
        assert not transfer(OFFLOAD, block, compute, run=run)
        assert not transfer(RELEASE, block, compute, run=run)
        assert pinned.stats().live_bytes == SIZE
    assert not transfer(PREFETCH, buffer, compute, run=2)
    assert "moved a buffer" in transfer(AWAIT, other, compute, run=2)
    assert pinned.stats().live_bytes == 0
    pinned.set_limit(SIZE // 2)
    assert "limit" in transfer(OFFLOAD, buffer, compute, run=3)
