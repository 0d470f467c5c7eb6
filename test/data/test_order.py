import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_ext.data.order import RowOrder


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 5), st.integers(1, 4), st.integers(0, 9))
def test_learners_together_draw_each_row_once_an_epoch(size, batch, learners, chunk, seed):
    drawn = []
    while len(drawn) < 3 * size:
        shares = [RowOrder(size, seed).share(len(drawn), chunk, batch, rank, learners) for rank in range(learners)]
        drawn += [row for step in range(chunk) for share in shares for row in share[step * batch :][:batch]]
    for epoch in range(3):
        assert sorted(drawn[epoch * size :][:size]) == list(range(size))
    assert drawn == RowOrder(size, seed).rows(0, len(drawn)).tolist()


def test_no_two_epochs_or_seeds_share_an_order():
    orders = [tuple(epoch) for seed in range(5) for epoch in RowOrder(50, seed).rows(0, 250).reshape(5, 50)]
    assert len(set(orders)) == 25


def test_every_row_is_as_likely_to_come_first():
    firsts = RowOrder(4, 0).rows(0, 4 * 2000)[::4]
    assert np.abs(np.bincount(firsts) - 500).max() < 70  # 3.6 standard deviations


@pytest.mark.parametrize("size", [2**18 + 1, 2**19, 1_000_003])
def test_a_large_epoch_is_a_permutation_that_looks_random(size):
    order = RowOrder(size, 0)
    first, second = order.rows(0, 2 * size).reshape(2, size)
    assert (np.sort(first) == np.arange(size)).all() and (np.sort(second) == np.arange(size)).all()
    assert (order.rows(size - 5, 10) == [*first[-5:], *second[:5]]).all()
    for other in (np.arange(size), np.roll(first, 1), second):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.01
    # As many rows of a batch share an episode of 1,000 as chance would have it.
    episodes = np.sort(first[: 256 * 1000].reshape(1000, 256) // 1000, axis=1)
    chance = np.sort(np.random.default_rng(0).integers(size, size=(1000, 256)) // 1000, axis=1)
    assert (np.diff(episodes) == 0).mean() == pytest.approx((np.diff(chance) == 0).mean(), rel=0.03)


def test_any_place_in_a_huge_epoch_is_at_hand():
    rows = RowOrder(10**11, 0).rows(10**12 - 500, 1000)
    assert len(set(rows)) == 1000 and 0 <= rows.min() < 10**9 and 9 * 10**10 < rows.max() < 10**11
