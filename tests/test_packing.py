"""Blocks with known lifetimes get addresses that are apart, and few."""

import random
from itertools import combinations, permutations

from hypothesis import given
from hypothesis import strategies as st

from shoehorn.profiler.plan._packing import Block, first_fit, pack, stack


def assert_apart(blocks, offsets):
    for (a, at), (b, bt) in combinations(zip(blocks, offsets, strict=True), 2):
        assert a.last < b.first or b.last < a.first or at + a.size <= bt or bt + b.size <= at


def reach(blocks, offsets):
    return max(at + block.size for block, at in zip(blocks, offsets, strict=True))


@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8), st.integers(1, 50)), max_size=25),
    st.integers(0, 100),
)
def test_first_fit_takes_the_lowest_offset_apart_from_others_and_the_border(spans, border):
    blocks = [Block(first, first + length, size) for first, length, size in spans]
    offsets = first_fit(blocks, border)
    assert_apart(blocks, offsets)
    assert not any(at < border < at + b.size for b, at in zip(blocks, offsets, strict=True))

    for index, block in enumerate(blocks):
        taken = [(border, border)] + [
            (at, at + other.size)
            for other, at in zip(blocks[:index], offsets[:index], strict=True)
            if other.first <= block.last and block.first <= other.last
        ]
        for lower in range(offsets[index]):
            assert any(start < lower + block.size and lower < end for start, end in taken)


@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.integers(0, 4), st.integers(1, 9)), min_size=1, max_size=6
    ),
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), max_size=2),
)
def test_the_search_finds_the_best_of_all_orders(spans, births):
    blocks = [Block(first, first + length, size) for first, length, size in spans]
    results = [Block(first, 10, size) for first, size in sorted(births)]
    border = sum(result.size for result in results)
    least = min(
        reach(order, first_fit([*results, *order], border)[len(results) :])
        for order in permutations(blocks)
    )
    offsets = stack(blocks, results, least)
    assert_apart(results + blocks, first_fit(results) + offsets)
    assert reach(blocks, offsets) == least
    assert not any(at < border < at + b.size for b, at in zip(blocks, offsets, strict=True))
    assert stack(blocks, results, least - 1) is None


def test_the_search_depends_on_the_order_of_times_and_not_on_their_size():
    rng = random.Random(0)
    starts = [rng.randrange(60) for _ in range(80)]
    blocks = [Block(first, first + rng.randrange(20), rng.randrange(1, 99)) for first in starts]
    stretched = [Block(first << 40, last << 40, size) for first, last, size in blocks]
    top = max(sum(b.size for b in blocks if b.first <= at <= b.last) for at in starts)
    assert_apart(blocks, offsets := stack(blocks, [], top))
    assert stack(stretched, [], top) == offsets


def test_a_rectangle_that_was_cut_up_is_put_together_without_holes():
    for seed in range(20):
        rng, blocks = random.Random(seed), [Block(0, 63, 1000)]
        while len(blocks) < 60:
            first, last, size = block = rng.choice(blocks)
            if rng.random() < 0.5 and first < last:
                cut = rng.randrange(first, last)
                blocks += [Block(first, cut, size), Block(cut + 1, last, size)]
                blocks.remove(block)
            elif size > 1:
                cut = rng.randrange(1, size)
                blocks += [Block(first, last, cut), Block(first, last, size - cut)]
                blocks.remove(block)
        end, offsets = pack({}, dict(enumerate(blocks)), 1000)
        assert_apart([blocks[key] for key in offsets], offsets.values())
        assert end == 1000
