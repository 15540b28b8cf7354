import random
from itertools import pairwise

import pytest

from trainfit import explain
from trainfit.errors import TrainfitError
from trainfit.memory.allocator import Allocator, OutOfMemory, State
from trainfit.units import MiB


def layout(model):
    """Each segment's blocks in MiB, free ones negative."""
    sign = {State.LIVE: 1, State.FREE: -1}
    return [
        [sign[b.state] * b.size / MiB for b in segment.blocks if b.state in sign]
        for segment in model.segments
    ]


def after(*steps, **settings):
    """A model after steps such as ("a", 4) and ("a", -4), in MiB."""
    return Allocator(**settings).replay((name, int(size * MiB)) for name, size in steps)


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MiB),
        (513, 1024, 2 * MiB),
        (MiB, MiB, 2 * MiB),
        (MiB + 1, MiB + 512, 20 * MiB),
        (10 * MiB - 512, 10 * MiB - 512, 20 * MiB),
        (10 * MiB - 511, 10 * MiB, 10 * MiB),
        (10 * MiB + 1, 10 * MiB + 512, 12 * MiB),
        (11 * MiB, 12 * MiB, 12 * MiB),  # a rest of 1 MiB is not worth a block
    ],
)
def test_rounding(size, allocated, reserved):
    model = Allocator().replay([("a", size)])
    assert (model.allocated, model.reserved) == (allocated, reserved)


def test_the_smallest_block_that_fits_wins_and_then_the_lowest():
    steps = zip("abcdef", [6, 2, 3, 2, 3, 4], strict=True)
    model = after(*steps, ("a", -6), ("c", -3), ("e", -3), ("g", 3))
    assert layout(model) == [[-6, 2, 3, 2, -3, 4]]


def test_neighbours_merge_but_segments_do_not():
    model = after(("a", 4), ("b", 4), ("c", 12), ("d", 12), *((name, -1) for name in "acbd"))
    assert layout(model) == [[-20], [-12]]
    model.malloc("e", "30MiB")
    assert model.reserved == 62 * MiB


def test_pools_and_streams_share_nothing():
    model = after(("a", 4), ("tiny", 0.5))
    model.malloc("b", "4MiB", stream=1)
    assert layout(model) == [[4, -16], [0.5, -1.5], [4, -16]]


def test_empty_cache_keeps_a_segment_that_one_tensor_pins():
    model = after(("a", 30), ("b", 40), ("a", -30), ("b", -40), ("pin", 2))
    model.empty_cache()
    assert layout(model) == [[2, -28]]


def test_the_cache_is_emptied_before_a_request_is_refused():
    model = after(("a", 30), ("a", -30), ("b", 40), capacity="64MiB")
    assert (layout(model), model.retries) == ([[40]], 1)


PINNED = [("a", 40), ("a", -40), ("pin", 2), ("b", 50)]


def test_a_refusal_reads_as_pytorchs_own_and_leaves_the_model_usable():
    model = after(*PINNED[:-1], capacity="80MiB")
    with pytest.raises(OutOfMemory) as caught:
        model.malloc("b", "50MiB")
    found = explain(caught.value)
    assert (found.cause, found.reserved_bytes) == ("fragmentation", 40 * MiB)
    assert model.malloc("b", "38MiB").segment is model.live["pin"].segment


def test_max_split_size_keeps_large_blocks_whole():
    assert layout(after(*PINNED, capacity="80MiB", max_split_size_mb=32)) == [[2, -18], [50]]
    model = after(("a", 60), ("a", -60), ("b", 42), ("b", -42), ("c", 40), max_split_size_mb=32)
    assert layout(model) == [[-60], [40]]


def test_an_expandable_segment_grows_in_pages():
    model = after(*PINNED, capacity="80MiB", expandable_segments=True)
    assert layout(model) == [[2, 50, -8]]


def test_an_expandable_segment_gives_back_pages_from_its_middle():
    steps = [("a", 10), ("b", 60), ("c", 10), ("b", -60), ("d", 80)]
    model = after(*steps, capacity="120MiB", expandable_segments=True)
    assert layout(model) == [[10, -10, -10, 10, 80]]


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_split_size_mb": 24}, {"expandable_segments": True}],
    ids=str,
)
@pytest.mark.parametrize("seed", range(4))
def test_the_books_balance_whatever_happens(settings, seed):
    draw, model, refusals = random.Random(seed), Allocator("200MiB", **settings), 0
    for name in range(400):
        if model.live and draw.random() < 0.42:
            model.free(draw.choice(list(model.live)))
        else:
            size = draw.randint(1, draw.choice([MiB, 10 * MiB, 70 * MiB]))
            try:
                assert model.malloc(name, size).size >= size
            except OutOfMemory:
                refusals += 1
        blocks = [block for segment in model.segments for block in segment.blocks]
        assert {b for b in blocks if b.state is State.LIVE} == set(model.live.values())
        assert model.allocated == sum(block.size for block in model.live.values())
        assert model.reserved == sum(segment.size for segment in model.segments) <= 200 * MiB
        for left, right in (pair for s in model.segments for pair in pairwise(s.blocks)):
            assert left.address + left.size == right.address
            assert left.state is State.LIVE or left.state is not right.state
    for name in list(model.live):
        model.free(name)
    model.empty_cache()
    assert refusals and model.reserved == 0


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: Allocator().free("a"), "not allocated"),
        (lambda: Allocator().malloc("a", 0), "no bytes"),
        (lambda: after(("a", 1), ("a", 1)), "already allocated"),
        (lambda: Allocator(max_split_size_mb=8), "20 or more"),
    ],
)
def test_misuse_is_named(misuse, words):
    with pytest.raises(TrainfitError, match=words):
        misuse()


def test_it_replays_the_meters_trace():
    import torch

    from trainfit import measure

    with measure(device="cpu") as meter:
        first = torch.empty(4 * MiB, dtype=torch.uint8)
        second = first + 1
        del first, second
    model = Allocator().replay(meter.trace())
    assert (model.peak_allocated, model.allocated, model.reserved) == (meter.peak, 0, 20 * MiB)
