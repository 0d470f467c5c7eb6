"""Against the real Minari, in both directions."""

from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
import samples
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from ding_ext import OfflineError, load_dataset
from ding_ext.data.formats.convert import convert
from ding_ext.tree import leaves, map_tree, stack_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SPACES = {
    "box": spaces.Box(-np.inf, np.inf, (2, 3)),
    "nested": spaces.Dict(arm=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(4)]), goal=spaces.Box(0, 1, (1,))),
    "frames": spaces.Dict(
        camera=spaces.Box(0, 255, (32, 40, 3), np.uint8), depth=spaces.Box(0, 255, (32, 32), np.uint8)
    ),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "cache"))


def record(space, data_format, actions=None):
    actions = actions or spaces.Discrete(3)
    space.seed(0), actions.seed(0)
    episodes = []
    for index in range(12):  # enough for 10 to sort before 2
        steps = index % 3 + 1
        last = np.arange(steps) == steps - 1
        episodes.append(
            EpisodeBuffer(
                observations=stack_rows([space.sample() for _ in range(steps + 1)], np.stack),
                actions=np.stack([actions.sample() for _ in range(steps)]),
                rewards=np.arange(steps) + index / 4,
                terminations=last & (index % 2 == 0),
                truncations=last & (index % 2 == 1),
            )
        )
    options = dict(observation_space=space, action_space=actions, data_format=data_format)
    return minari.create_dataset_from_buffers("mine/log-v0", episodes, **options)


def assert_same(ours, theirs):
    def joined(pick):
        return stack_rows([pick(episode) for episode in theirs.iterate_episodes()], np.concatenate)

    expected = dict(
        obs=joined(lambda episode: map_tree(lambda values: values[:-1], episode.observations)),
        next_obs=joined(lambda episode: map_tree(lambda values: values[1:], episode.observations)),
        action=joined(lambda episode: episode.actions),
        reward=joined(lambda episode: episode.rewards),
        done=joined(lambda episode: episode.terminations),
    )
    batch = ours[:]
    assert type(batch["obs"]) is type(expected["obs"]) or isinstance(expected["obs"], np.ndarray)
    for name, values in leaves(expected).items():
        assert leaves(batch)[name].shape == values.shape
        np.testing.assert_array_equal(leaves(batch)[name], values, err_msg=name)
    assert ours.episode_lengths.tolist() == [len(episode) for episode in theirs.iterate_episodes()]


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("space", SPACES)
def test_we_read_what_minari_writes(space, data_format):
    theirs = record(SPACES[space], data_format, spaces.Box(-2, 2, (2,)) if space == "box" else None)
    assert_same(load_dataset("mine/log-v0"), theirs)


@pytest.mark.parametrize("space", SPACES)
def test_minari_opens_what_we_write(space):
    original = record(SPACES[space], "hdf5")
    convert("mine/log-v0", Path("cache/mine/copy-v0"), to_minari=True)
    assert_same(load_dataset("mine/copy-v0"), minari.load_dataset("mine/copy-v0"))
    if space != "frames":  # JPEG changes them
        assert_same(load_dataset("mine/copy-v0"), original)


def test_log_probabilities_and_continuous_actions_survive_minari():
    columns = samples.steps()
    np.savez("log.npz", **columns, action_logp=-columns["row"] / 8)
    convert("log.npz", Path("copy"), to_minari=True)
    assert minari.MinariDataset("copy/data").total_steps == 240
    samples.assert_holds(load_dataset("copy"), columns)
    assert load_dataset("copy/data/main_data.hdf5")[:]["action_logp"].tolist() == (-columns["row"] / 8).tolist()


def test_an_episode_that_lacks_its_last_observation_is_named():
    record(SPACES["box"], "hdf5")
    with h5py.File("cache/mine/log-v0/data/main_data.hdf5", "a") as file:
        file["episode_10/observations"].resize(2, axis=0)
    with pytest.raises(OfflineError, match="episode_10 has 2 observations for 2 actions"):
        load_dataset("mine/log-v0")
