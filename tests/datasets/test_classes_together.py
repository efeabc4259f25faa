"""`weighted(together=K)` draws K rows of a class side by side."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import global_batches, spec_of, states_after_each_step

from loaderspec import DataError, Loader
from loaderspec.datasets import mixture, weighted


def drawn(classes, together, **options):
    return weighted.spec(spec_of(list(range(len(classes)))), balance_by=classes, together=together, **options)


@settings(max_examples=40)
@given(sizes=st.lists(st.integers(1, 9), min_size=2, max_size=6), together=st.integers(2, 4), world=st.integers(1, 3))
def test_classes_take_turns_with_different_rows_on_any_ranks(sizes, together, world):
    classes = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    spec = drawn(classes, together, num_samples=6 * together * len(sizes))
    batches = global_batches(spec, 2 * together)
    assert global_batches(spec, 2 * together, world) == batches
    groups = np.reshape(batches, (-1, together))
    assert (classes[groups] == classes[groups[:, :1]]).all()
    assert all(len(set(group)) == min(together, sizes[classes[group[0]]]) for group in groups)
    assert set(Counter(classes[groups[:, 0]]).values()) == {6}
    assert set(groups.ravel()) == set(range(len(classes)))


def test_a_resume_goes_on_with_the_same_rows():
    spec = drawn(np.arange(48) % 5, 2)
    state = states_after_each_step(spec, 8, 2)[7]
    assert global_batches(spec, 8, 3, epochs=2, state=state) == global_batches(spec, 8, epochs=2)[7:]


def test_what_would_part_the_rows_is_refused():
    spec = drawn(np.arange(24) % 3, 4)
    with pytest.raises(DataError, match="batch size, 6, .* multiple of 4"):
        next(iter(Loader(spec, 6)))
    with pytest.raises(DataError, match="would part the rows"):
        next(iter(Loader(mixture.spec([spec, spec], weights=[1, 1]), 8)))
