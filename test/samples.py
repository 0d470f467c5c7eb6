"""Small logs for the tests. Nothing here imports DI-engine."""

import h5py
import numpy as np

from ding_ext import OfflineDataset


def steps(lengths=(30,) * 8, discrete=False, action_size=2, obs_size=3, seed=0, noise=0.1):
    """Columns of a log whose actions follow from its observations. Odd episodes terminate; `row` numbers the rows."""
    random = np.random.default_rng(seed)
    paths = [random.normal(1, 2, (length + 1, obs_size)).astype(np.float32) for length in lengths]
    obs, next_obs = np.concatenate([path[:-1] for path in paths]), np.concatenate([path[1:] for path in paths])
    episode = np.repeat(np.arange(len(lengths)), lengths)
    last = np.append(np.diff(episode) != 0, True)
    signal = np.tanh(obs[:, :action_size] / 2 + random.normal(0, noise, (len(obs), action_size))).astype(np.float32)
    return dict(
        obs=obs,
        action=(signal[:, 0] > 0.4).astype(np.int64) if discrete else signal,
        reward=random.normal(size=len(obs)).astype(np.float32),
        next_obs=next_obs,
        terminated=last & (episode % 2 == 1),
        truncated=last & (episode % 2 == 0),
        row=np.arange(len(obs)),
    )


def dataset(**options):
    return OfflineDataset.from_arrays(**steps(**options))


def episodes_of(columns):
    """The columns cut into one mapping for each episode."""
    ends = np.flatnonzero(columns["terminated"] | columns["truncated"]) + 1
    return [{name: values[a:b] for name, values in columns.items()} for a, b in zip([0, *ends], ends, strict=False)]


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def write_d4rl(path, columns):
    names = dict(observations="obs", actions="action", rewards="reward", next_observations="next_obs")
    names.update(terminals="terminated", timeouts="truncated")
    return write_hdf5(path, **{theirs: columns[ours] for theirs, ours in names.items() if ours in columns})


def assert_holds(found, columns):
    """The dataset has exactly these transitions and episodes."""
    batch = found[:]
    for name in ("obs", "action", "reward", "next_obs"):
        np.testing.assert_array_equal(batch[name], columns[name], strict=True, err_msg=name)
    np.testing.assert_array_equal(batch["done"], columns["terminated"], strict=True)
    assert found.episode_lengths.tolist() == [len(episode["reward"]) for episode in episodes_of(columns)]


def spots(side=32):
    """The first action is where a bright spot lies from left to right, and the second is the state."""
    columns, random = steps(), np.random.default_rng(0)
    action, pictures = random.uniform(-1, 1, (240, 2)).astype("f4"), np.zeros((240, side, side, 3), np.uint8)
    for picture, left in zip(pictures, ((action[:, 0] + 1) * 3 / 8 * side).astype(int), strict=True):
        picture[side // 4 : side // 2, left : left + side // 4] = 255
    obs = {"camera": pictures, "joints": action[:, 1:].copy()}
    ends = {name: columns[name] for name in ("reward", "terminated", "truncated")}
    return OfflineDataset.from_arrays(obs=obs, action=action, **ends)
