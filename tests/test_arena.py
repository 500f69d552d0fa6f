"""The native allocator against a plain list of blocks."""

import ctypes
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shoehorn.profiler.pool._arena import Arena, Watch, as_ranges, padded
from shoehorn.profiler.pool._library import native

LIMIT = 1 << 20


@pytest.fixture(params=["host", "file"])
def arena(request):
    with tempfile.TemporaryFile() as file:
        on_host = request.param == "host"
        handle = (
            native.shoehorn_host_arena() if on_host else native.shoehorn_file_arena(file.fileno())
        )
        arena = Arena(handle)
        arena.set_limit(LIMIT)
        arena.is_memory = on_host
        yield arena
        native.shoehorn_close(handle)


def lowest_hole(blocks, base, size):
    for start in sorted(blocks):
        if start - base >= padded(size):
            break
        base = start + padded(blocks[start])
    return base


def held(blocks, page):
    pages = (range(at // page, (at + padded(size) - 1) // page + 1) for at, size in blocks.items())
    return page * len(set().union(*pages))


@pytest.mark.parametrize("seed", range(6))
def test_it_is_first_fit_under_the_limit(arena, seed):
    rng, blocks, peak, page = random.Random(seed), {}, 0, arena.stats().page
    base = arena.allocate(1)
    arena.free(base)
    for _ in range(1500):
        choice = rng.random()
        if choice < 0.56 or not blocks:
            size = int(2 ** rng.uniform(0, 17))
            wanted = lowest_hole(blocks, base, size)
            fits = held(blocks | {wanted: size}, page) <= LIMIT
            assert arena.allocate(size) == (wanted if fits else 0)
            if fits:
                blocks[wanted] = size
                if arena.is_memory:
                    ctypes.memset(wanted, size % 255 + 1, size)
        elif choice < 0.98:
            size = blocks.pop(address := rng.choice(list(blocks)))
            if arena.is_memory:
                assert ctypes.string_at(address, size) == bytes([size % 255 + 1]) * size
            arena.free(address)
        else:
            arena.trim()
            assert arena.stats().reserved == held(blocks, page)
        stats, peak = arena.stats(), max(peak, sum(blocks.values()))
        assert (stats.live, stats.peak) == (sum(blocks.values()), peak)
        assert stats.live <= stats.held == held(blocks, page) <= stats.reserved <= LIMIT
    assert arena.stats().refusals

    for address in blocks:
        arena.free(address)
    assert arena.allocate(LIMIT) == base


def test_a_double_or_foreign_free_is_refused(arena):
    address = arena.allocate(1000)
    with pytest.raises(ValueError, match=hex(address + 256)):
        arena.free(address + 256)
    arena.free(address)
    with pytest.raises(ValueError, match="No block"):
        arena.free(address)


def test_huge_requests_and_too_low_limits_change_nothing(arena):
    arena.allocate(LIMIT // 2)
    assert not any(map(arena.allocate, (LIMIT, 2**63, 2**64 - 1)))
    assert not arena.set_limit(LIMIT // 4)
    assert (arena.stats().live, arena.stats().limit) == (LIMIT // 2, LIMIT)


def test_expected_blocks_go_where_the_plan_says_and_others_keep_out(arena):
    lease = arena.lease(64 << 10, from_top=False)
    arena.expect(as_ranges(np.array([(lease + 8192, 100), (lease, 5000), (lease + 16384, 100)])))
    stranger = arena.allocate(300)
    placed = [arena.allocate(size) for size in (5000, 100, 100)]
    assert not lease <= stranger < lease + (64 << 10)
    assert placed == [lease, lease + 8192, lease + 16384]
    arena.end_leases()
    assert arena.allocate(256) == lease + padded(5000)


def test_a_refusal_does_not_use_up_a_placement(arena):
    ballast = arena.allocate(LIMIT)
    lease = arena.lease(8192, from_top=True)
    arena.expect(as_ranges(np.array([(lease, 8192)])))
    assert not arena.allocate(8192)
    arena.free(ballast)
    assert arena.allocate(8192) == lease


def test_a_watch_keeps_the_peak_in_bounded_space(arena):
    watch = Watch(arena)
    for size in [100] * 5000 + [7777] + [100] * 5000:
        arena.free(arena.allocate(size))
    samples = watch.read(close=True)
    assert max(samples) == 7777
    assert len(samples) <= 2048


def test_threads_never_get_the_same_block(arena):
    with ThreadPoolExecutor(4) as threads:
        addresses = list(threads.map(arena.allocate, [256] * 4000))
        assert len(set(addresses) - {0}) == 4000
        list(threads.map(arena.free, addresses))
    assert arena.stats().live == 0
