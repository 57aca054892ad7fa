import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from tensorcheck.core import boxes

AXES = st.lists(st.tuples(st.integers(1, 7), st.integers(1, 4)), min_size=1, max_size=3)


@given(AXES)
def test_a_grid_covers_each_index_once(axes):
    shape, tile = zip(*axes, strict=True)
    seen = np.zeros(shape, int)
    for box in boxes.grid(boxes.whole(shape), tile):
        seen[box] += 1
    assert (seen == 1).all()


@given(AXES, st.randoms())
def test_first_outside(axes, random):
    shape, tile = zip(*axes, strict=True)
    parts = [box for box in boxes.grid(boxes.whole(shape), tile) if random.random() < 0.7]
    outside = np.ones(shape, bool)
    for box in parts:
        outside[box] = False
    assume(outside.any())
    assert boxes.first_outside(parts, shape) == tuple(np.argwhere(outside)[0])
