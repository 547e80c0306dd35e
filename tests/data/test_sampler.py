import math
from itertools import chain

from hypothesis import example, given
from hypothesis import strategies as st

from hf_cflat.data import StepSampler


def list_steps(image_count, step_size, batch_size, world_size, **options):
    """Return the micro-batches of all ranks for each step."""
    samplers = [
        StepSampler(image_count, 0, step_size, batch_size, rank, world_size, **options) for rank in range(world_size)
    ]
    rounds, count = list(zip(*samplers, strict=True)), samplers[0].micro_batch_count
    assert len(rounds) == len(samplers[0]) == count * samplers[0].steps_per_epoch
    # The first rank's BatchNorm statistics are the ones saved, so it must not train on filler.
    assert world_size * samplers[0].batch_size == 1 or all(batches[0] for batches in rounds)
    return [list(chain(*rounds[start : start + count])) for start in range(0, len(rounds), count)]


@given(st.integers(1, 90), st.integers(1, 20), st.integers(1, 9), st.integers(1, 5))
def test_step_has_the_same_images_for_any_batch_size_and_world_size(image_count, step_size, batch_size, world_size):
    steps = list_steps(image_count, step_size, batch_size, world_size)
    expected_steps = list_steps(image_count, step_size, step_size, 1)
    assert [list(chain(*step)) for step in steps] == [batch for (batch,) in expected_steps]
    assert sorted(chain(*chain(*steps))) == list(range(image_count))
    assert max(len(batch) for step in steps for batch in step) <= batch_size


@given(st.integers(1, 200), st.integers(1, 40))
@example(34, 32)
def test_steps_differ_by_one_image_at_most(image_count, step_size):
    sizes = [len(batch) for (batch,) in list_steps(image_count, step_size, step_size, 1)]
    assert max(sizes) - min(sizes) <= 1 and max(sizes) <= step_size
    # A checkpoint's step identifies its epoch, so this count must be the same in every release.
    assert len(sizes) == math.ceil(image_count / step_size)


@given(st.integers(2, 90), st.integers(2, 20), st.integers(2, 9), st.integers(1, 5))
@example(33, 8, 4, 2)
def test_batch_norm_gets_no_batch_of_one_image(image_count, step_size, batch_size, world_size):
    steps = list_steps(image_count, step_size, batch_size, world_size, needs_pairs=True)
    assert all(len(batch) != 1 for step in steps for batch in step)
    assert len(set(chain(*chain(*steps)))) >= image_count - 1
    assert len(steps) == math.ceil((image_count - 1) / step_size)


def test_drop_last_leaves_only_full_steps():
    assert [len(batch) for (batch,) in list_steps(23, 8, 8, 1, drop_last=True)] == [8, 8]
    assert [len(batch) for (batch,) in list_steps(7, 8, 8, 1, drop_last=True)] == [7]


def test_each_epoch_has_a_new_permutation():
    ((first,),), ((later,),) = (list_steps(20, 20, 20, 1, epoch=epoch) for epoch in (0, 3))
    assert sorted(later) == list(range(60, 80))
    assert [index - 60 for index in later] != first
