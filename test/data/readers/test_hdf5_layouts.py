import h5py
import numpy as np
import pytest
import samples
import writers

from ding_ext import OfflineError, load_dataset
from ding_ext.data.formats.load import load


def test_d4rl_with_column_vectors_metadata_and_log_probabilities():
    samples.write_hdf5(
        "log",
        observations=[[0.0], [1], [10], [11]],
        actions=np.zeros((4, 1)),
        rewards=np.ones((4, 1)),
        terminals=np.zeros((4, 1)),
        timeouts=[[0], [1], [0], [1]],
        **{"infos/action_log_probs": [-1, -2, -3, -4], "infos/qpos": np.zeros((4, 5)), "metadata/algorithm": "SAC"},
    )
    dataset = load_dataset("log")
    expected = dict(obs=[[0], [10]], next_obs=[[1], [11]], action=[[0], [0]], reward=[1, 1], action_logp=[-1, -3])
    assert {name: values.tolist() for name, values in dataset[:].items()} == {**expected, "done": [False, False]}
    assert dataset.episode_returns.tolist() == [2, 2]


def test_d3rlpy_1_ends_only_where_episode_terminals_says():
    flags = dict(terminals=[0, 1, 1, 0, 0], episode_terminals=[0, 0, 1, 0, 1], discrete_action=True)
    samples.write_hdf5("log", observations=np.arange(5.0), actions=np.ones(5), rewards=np.ones(5), **flags)
    with pytest.warns(UserWarning, match="inside an episode"):
        batch = load_dataset("log")[:]
    assert (batch["done"].tolist(), batch["obs"].tolist()) == ([False, False, True, False], [0, 1, 2, 3])
    assert not batch["action"].is_floating_point()


def test_d3rlpy_2_with_tuple_observations():
    arrays = dict(columns=["observations", "actions", "rewards", "terminated"], num_episodes=11, version="2.1")
    for index in range(11):
        arrays |= {f"observations_{index}_{part}": np.full((2, part + 1), index + 0.5) for part in (0, 1)}
        arrays |= {
            f"actions_{index}": [[0], [1]],
            f"rewards_{index}": [[1.0], [index]],
            f"terminated_{index}": index > 0,
        }
    loaded = load(samples.write_hdf5("log", **arrays))
    assert loaded.format == "d3rlpy 2 HDF5"
    assert loaded.dataset.episode_returns.tolist() == list(range(1, 12))
    assert loaded.dataset.episode_lengths.tolist() == [1] + [2] * 10
    assert [part.tolist() for part in loaded.dataset[[-1]]["obs"]] == [[[10.5]], [[10.5, 10.5]]]


def test_robomimic_splits_and_success_in_mid_episode():
    writers.robomimic("log", samples.steps([3, 4, 5]))
    with h5py.File("log", "a") as file:
        file["data/demo_10/dones"][2] = True
        file["mask/valid"] = np.array([b"demo_10", b"demo_5"])
    with pytest.warns(UserWarning, match="success before"):
        dataset = load_dataset("log", subset="valid")
    assert (dataset.episode_lengths.tolist(), dataset.episode_terminated.tolist()) == ([4, 5], [True, False])
    with pytest.raises(OfflineError, match=r"no split 'test'\. It has: valid"):
        load_dataset("log", subset="test")


def test_done_at_a_time_limit_is_no_terminal_state_unless_the_user_says_so():
    columns = samples.steps([25, 25, 7, 25])
    done = columns.pop("terminated") | columns.pop("truncated")
    samples.write_hdf5("log", **columns, done=done)
    with pytest.warns(UserWarning, match="--ends terminated"):
        assert load_dataset("log").episode_terminated.tolist() == [False, False, True, False]
    assert load_dataset("log", ends="terminated").episode_terminated.all()
    with pytest.warns(UserWarning, match="pass time_limit=25"):
        assert load_dataset("log", columns={"terminated": "done"}).episode_terminated.all()
    assert load_dataset("log", time_limit=25).episode_terminated.tolist() == [False, False, True, False]


def test_ogbench_has_no_transition_from_a_last_observation():
    np.savez(
        "log.npz", observations=[0.0, 1, 2, 10, 11], actions=np.zeros(5), terminals=[0, 0, 1, 0, 1], qpos=np.ones(5)
    )
    with pytest.warns(UserWarning, match="no rewards"):
        batch = load_dataset("log.npz")[:]
    assert (batch["obs"].tolist(), batch["next_obs"].tolist()) == ([0, 1, 10], [1, 2, 11])
    assert not batch["done"].any() and not batch["reward"].any()
