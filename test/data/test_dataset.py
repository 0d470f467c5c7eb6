import numpy as np
import pytest
import samples
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_ext import OfflineDataset, OfflineError

pytestmark = pytest.mark.filterwarnings("error::ding_ext.errors.OfflineWarning")


def small(obs, terminated=None, truncated=None, **more):
    zeros = np.zeros(len(obs))
    columns = dict(obs=np.array(obs, float), action=zeros, reward=zeros + 1, terminated=terminated or zeros)
    return OfflineDataset.from_arrays(**{**columns, "truncated": truncated, **more})


def transitions(dataset):
    batch = dataset[:]
    return list(zip(batch["obs"].tolist(), batch["next_obs"].tolist(), batch["done"].tolist(), strict=True))


def test_a_time_limit_is_not_done_and_nothing_leads_across_it():
    assert transitions(small([0, 1, 10, 11], truncated=[0, 1, 0, 1])) == [(0, 1, False), (10, 11, False)]


def test_stored_next_observations_keep_the_last_rows():
    dataset = small([0, 1, 10, 11], truncated=[0, 1, 0, 1], next_obs=[1.0, 2, 11, 12])
    assert transitions(dataset) == [(0, 1, False), (1, 2, False), (10, 11, False), (11, 12, False)]


def test_one_step_episodes_that_terminate():
    dataset = small([3, 7], terminated=[1, 1])
    assert transitions(dataset) == [(3, 3, True), (7, 7, True)]
    assert dataset.episode_lengths.tolist() == [1, 1]


def test_one_step_with_its_next_observation():
    assert transitions(small([3], truncated=[1], next_obs=[4.0])) == [(3, 4, False)]


def test_a_last_episode_with_no_flag_is_kept_as_truncated_with_a_warning():
    with pytest.warns(UserWarning, match="last episode has no end flag"):
        dataset = small([0, 1, 10, 11], terminated=[0, 1, 0, 0])
    assert dataset.episode_terminated.tolist() == [True, False]
    assert transitions(dataset)[-1] == (10, 11, False)


def test_both_flags_on_a_row_mean_terminal():
    assert small([0, 1], terminated=[0, 1], truncated=[0, 1])[:]["done"].tolist() == [False, True]


def test_a_reset_that_no_flag_marks_ends_the_episode():
    with pytest.warns(UserWarning, match="first at row 1"):
        dataset = small([0, 1, 10, 11], terminated=[0, 0, 0, 1], next_obs=[1.0, 2, 11, 12])
    assert dataset.episode_lengths.tolist() == [2, 2]
    assert dataset.episode_terminated.tolist() == [False, True]


def test_shuffled_transitions_are_kept_as_stored_with_a_warning():
    order = np.random.default_rng(0).permutation(240)
    columns = {name: values[order] for name, values in samples.steps().items()}
    with pytest.warns(UserWarning, match="shuffled|no end flag") as caught:
        dataset = OfflineDataset.from_arrays(**columns)
    assert any("shuffled" in str(each.message) for each in caught)
    np.testing.assert_array_equal(dataset[:]["next_obs"], columns["next_obs"])


def test_untidy_types_and_shapes_give_the_same_batches():
    clean = samples.steps(discrete=True)
    untidy = dict(
        clean,
        obs=clean["obs"].astype(">f8"),
        next_obs=torch.tensor(clean["next_obs"], dtype=torch.float64),
        action=clean["action"].astype(np.int32)[:, None],
        reward=clean["reward"][:, None].tolist(),
        terminated=clean["terminated"].astype(float)[:, None],
    )
    samples.assert_holds(OfflineDataset.from_arrays(**untidy), clean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(obs=[0, np.nan, np.nan]), "obs has nan at row 1"),
        (dict(reward=[0, 0, -np.inf]), "reward has -inf at row 2"),
        (dict(reward=[0, 1e39, 0]), "reward has 1e.39 at row 1, which is not a finite float32"),
        (dict(obs={"arm": ([0, 0, 0], [0, np.inf, 0])}), "obs/arm/1 has inf at row 1"),
        (dict(reward=[0, 0]), "reward has 2 rows and action has 3: row 2 is the first"),
        (dict(obs=[[0, 1], [0, 1], [0]]), "obs has rows of different shapes, first at row 2"),
        (dict(obs=[], action=[], reward=[], terminated=[]), "obs has no rows"),
        (dict(terminated=[0, 0.5, 1]), "terminated has 0.5 at row 1"),
        (dict(reward=np.zeros((3, 2))), "needs one value a row"),
        (dict(obs=["a", "b", "c"]), "not numbers"),
        (dict(next_obs=np.zeros((3, 2))), "its match in next_obs"),
        (dict(done=[0, 0, 1]), "cannot be named done"),
    ],
)
def test_bad_columns_are_refused_by_name(change, message):
    with pytest.raises(OfflineError, match=message):
        OfflineDataset.from_arrays(
            **{**dict(obs=[0.0, 1, 2], action=[0, 0, 0], reward=[0, 0, 0], terminated=[0, 0, 1]), **change}
        )


def test_rows_are_copies_in_the_order_asked_for():
    columns = samples.steps()
    dataset = OfflineDataset.from_arrays(**columns)
    dataset[[5]]["obs"].zero_()
    assert dataset[[5, -1, 5]]["obs"].tolist() == samples.steps()["obs"][[5, -1, 5]].tolist()
    assert dataset[7]["row"].shape == () and dataset[[]]["obs"].shape == (0, 3)
    with pytest.raises(IndexError, match="Row 240 is out of range"):
        dataset[[0, 240]]
    with pytest.raises(TypeError):
        dataset[[True, False]]


@given(st.lists(st.integers(1, 5), min_size=2, max_size=12), st.floats(0.01, 0.99), st.integers(0, 5))
def test_a_split_shares_out_whole_episodes(lengths, fraction, seed):
    dataset = samples.dataset(lengths=lengths)
    episode = np.repeat(np.arange(len(lengths)), lengths)
    training, held_out = (part[:]["row"].numpy() for part in dataset.split(fraction, seed=seed))
    assert sorted([*training, *held_out]) == list(range(sum(lengths)))
    assert len(training) and len(held_out) and not set(episode[training]) & set(episode[held_out])
    assert abs(len(set(episode[held_out])) - fraction * len(lengths)) < 1
    assert dataset.split(fraction, seed=seed)[1][:]["row"].tolist() == held_out.tolist()


def test_one_episode_cannot_be_split():
    with pytest.raises(OfflineError, match="one episode"):
        samples.dataset(lengths=[5]).split(0.5)
