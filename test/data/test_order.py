import numpy as np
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
