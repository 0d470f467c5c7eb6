"""New rewards and weights for a dataset's transitions."""

import numpy as np
import pytest
import samples
import torch

from ding_ext import OfflineDataset, OfflineError


def logs():
    whole = samples.dataset()
    without_next = OfflineDataset.from_arrays(
        **{**samples.steps(), "next_obs": None}
    )  # a truncated episode loses a row
    return {"whole": whole, "split": without_next.split(0.25)[0], "joined": OfflineDataset.join(whole.split(0.5)[::-1])}


@pytest.mark.parametrize("kind", ["whole", "split", "joined"])
def test_each_transition_gets_its_value_and_the_rest_is_shared(kind):
    data = logs()[kind]
    before, values = data[:], np.arange(len(data), dtype=np.float32)
    changed = data.with_rewards(torch.tensor(values)).with_weights(2 * values[:, None])
    expected = {**before, "reward": torch.tensor(values), "weight": torch.tensor(2 * values)}
    sums = [part.sum() for part in np.split(values, data.episode_lengths.cumsum()[:-1])]
    values[:] = -1
    torch.testing.assert_close(changed[:], expected, rtol=0, atol=0)
    torch.testing.assert_close(data[:], before, rtol=0, atol=0)
    assert changed.episode_returns.tolist() == sums
    assert all(changed.log.columns[name] is data.log.columns[name] for name in ("obs", "action", "next_obs"))
    assert changed.checksum() != data.checksum()


def test_views_are_worked_out_from_the_new_rewards():
    data = samples.dataset(lengths=(3, 2))
    assert data.n_step(2, 0.5).with_rewards([2, 4, 8, 16, 32])[:]["reward"].tolist() == [4, 8, 8, 32, 32]
    assert data.windows(2).with_rewards([2, 4, 8, 16, 32])[:]["return_to_go"][:, 0].tolist() == [14, 12, 8, 48, 32]


def test_a_log_with_no_rewards_can_be_given_some():
    data = OfflineDataset.from_arrays(**{**samples.steps(lengths=(2, 2)), "reward": None})
    assert data.with_rewards([0, 0, 1, 0]).best_episodes(0.5)[:]["row"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("method", "values", "message"),
    [
        ("with_rewards", [1, 2], r"Give 3 rewards.*\[2\]"),
        ("with_rewards", np.ones((3, 2)), "Give 3 rewards"),
        ("with_rewards", 1.0, "single value"),
        ("with_rewards", [1, np.nan, 1], "nan at row 1"),
        ("with_rewards", ["a", "b", "c"], "not numbers"),
        ("with_weights", [1, np.inf, 1], "inf at row 1"),
        ("with_weights", [1, 1, -2], "row 2 is -2"),
        ("with_weights", [0, 0, 0], "All weights are 0"),
    ],
)
def test_wrong_values_are_refused(method, values, message):
    with pytest.raises(OfflineError, match=message):
        getattr(samples.dataset(lengths=(3,)), method)(values)
