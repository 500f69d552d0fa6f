"""The native allocator against a plain list of blocks."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoehorn.profiler.pool._bindings.arena import Arena, Watch, padded
from shoehorn.profiler.pool._bindings.library import native

MIB = 1 << 20
LIMIT = 16 * MIB


class HostArena(Arena):
    """It is never destroyed, so later recordings would show any block that a test left in it."""

    def __init__(self, page):
        super().__init__(native.shoehorn_new_host(page))
        self.blocks = set()

    def allocate(self, *arguments):
        self.blocks.add(address := super().allocate(*arguments))
        return address

    def free(self, address):
        self.blocks.discard(address)
        super().free(address)

    def close(self):
        for address in self.blocks - {0}:
            self.free(address)


@pytest.fixture(params=["host", "file"])
def arena(request, tmp_path):
    on_host = request.param == "host"
    arena = HostArena(64 << 10) if on_host else Arena.in_file(tmp_path)
    arena.set_limit(LIMIT)
    arena.is_memory = on_host
    yield arena
    if on_host:
        arena.close()


def lowest_hole(blocks, base, size):
    for start in sorted(at for at in blocks if at >= base):
        if start - base >= padded(size):
            break
        base = start + padded(blocks[start])
    return base


def held(blocks, page):
    total = end = 0
    for at, size in sorted(blocks.items()):
        first, end = max(end, at // page), (at + padded(size) - 1) // page + 1
        total += end - first
    return page * total


def gaps(blocks, page, size):
    """Where a block fits in pages that are held anyway."""
    edges = [edge for at, n in blocks.items() for edge in (at - padded(size), at + padded(n))]
    apart = [
        e for e in edges if all(not -padded(size) < e - at < padded(n) for at, n in blocks.items())
    ]
    return {at for at in apart if held(blocks | {at: size}, page) == held(blocks, page)}


@pytest.mark.parametrize("seed", range(6))
def test_it_is_first_fit_under_the_limit(arena, seed):
    rng, blocks, page = random.Random(seed), {}, arena.stats().page
    bases = [arena.allocate(1), arena.allocate(MIB)]
    for address in bases:
        arena.free(address)
    if not arena.is_memory:
        bases[1] = bases[0]
    peak = MIB + 1
    for _ in range(1500):
        choice = rng.random()
        if choice < 0.56 or not blocks:
            size = int(2 ** rng.uniform(0, 22))
            wanted = lowest_hole(blocks, bases[padded(size) >= MIB], size)
            allowed = {wanted}
            if held(blocks | {wanted: size}, page) > LIMIT:
                allowed = (padded(size) < page and gaps(blocks, page, size)) or {0}
            wanted = arena.allocate(size)
            assert wanted in allowed
            if wanted:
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
    assert arena.allocate(LIMIT) == bases[1]


def test_small_blocks_leave_large_holes_whole():
    arena = HostArena(2 * MIB)
    large = [(arena.allocate(8 * MIB), arena.allocate(100))[0] for _ in range(10)]
    reserved = arena.stats().reserved
    for address in large:
        arena.free(address)
    assert arena.allocate(80 * MIB) == large[0]
    assert arena.stats().reserved == reserved == 82 * MIB
    arena.close()


def test_a_small_block_takes_the_rest_of_a_held_page_before_it_is_refused(arena):
    address = arena.allocate(LIMIT - 1024)
    assert arena.allocate(1024) == address + LIMIT - 1024
    assert not arena.allocate(1)


def test_a_trace_has_each_block_twice(arena):
    with arena.trace() as events:
        first, second = arena.allocate(10), arena.allocate(20)
        arena.free(first)
    assert events == [(first, 10), (second, 20), (first, 10)]


def test_a_double_or_foreign_free_is_refused(arena):
    address = arena.allocate(1000)
    with pytest.raises(ValueError, match=hex(address + 256)):
        arena.free(address + 256)
    arena.free(address)
    with pytest.raises(ValueError, match=r"No block .* freed already"):
        arena.free(address)
    for foreign in (0, 1, 2**64 - 1):
        with pytest.raises(ValueError, match="isn't this tier's"):
            arena.free(foreign)


def test_huge_requests_and_too_low_limits_change_nothing(arena):
    arena.allocate(LIMIT // 2)
    assert not any(map(arena.allocate, (LIMIT, 2**63, 2**64 - 1)))
    with pytest.raises(ValueError, match="already hold"):
        arena.set_limit(LIMIT // 4)
    assert (arena.stats().live, arena.stats().limit) == (LIMIT // 2, LIMIT)


def test_a_watch_keeps_the_peak_since_it_was_opened(arena):
    arena.free(arena.allocate(9999))
    watch = Watch(arena)
    for size in [100] * 5000 + [7777] + [100] * 5000:
        arena.free(arena.allocate(size))
    assert watch.read(close=True) == 7777


def test_threads_never_get_the_same_block(arena):
    with ThreadPoolExecutor(4) as threads:
        addresses = list(threads.map(arena.allocate, [256] * 4000))
        assert len(set(addresses) - {0}) == 4000
        list(threads.map(arena.free, addresses))
    assert arena.stats().live == 0
