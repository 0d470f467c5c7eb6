"""Writes a dataset in Minari's format, through Minari itself."""

import errno
import importlib.util
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import action_range
from ding_ext.data.episodes.columns import Column
from ding_ext.data.formats.folder import follows_on
from ding_ext.errors import DataError, SettingError, warn
from ding_ext.tree import Tree, leaves, map_tree

#: What Minari's layout takes for each episode, beside its values.
_BYTES_AN_EPISODE = 32 << 10
_SHORTEST_JPEG_SIDE = 32


def require_minari() -> None:
    if importlib.util.find_spec("minari") is None:
        raise SettingError("Writing Minari's format needs Minari. In ding_ext's folder, run: pip install '.[minari]'")


def write(dataset: OfflineDataset, target: Path, dataset_id: str) -> None:
    import minari
    from minari.dataset.minari_storage import MinariStorage

    log = dataset.log
    if not log.spec.is_plain:
        raise DataError("Minari has no place for this table's labels, gaps or costs. Convert it to our own format.")
    if not log.spec.objective.rewarded:
        warn("Minari needs rewards, and this log has none. They are written as 0.")
    if not follows_on(log):
        raise DataError("Minari stores each observation once, but here next_obs is not always the following row's obs.")
    if dropped := int((log.sizes < np.diff(log.starts)).sum()):
        warn(f"{dropped} last rows have no next observation. Minari keeps their observations, but not their rewards.")
    bytes_leaves = [leaf for leaf in leaves(log.columns["obs"]).values() if leaf.dtype == np.uint8]
    widened = sum(leaf.nbytes for leaf in bytes_leaves if _stored_type(leaf) != leaf.dtype)
    # HDF5 does not survive a write that fails, and Minari opens the file itself.
    if shutil.disk_usage(target.parent).free < log.nbytes + widened + _BYTES_AN_EPISODE * len(log.sizes):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    target.mkdir()
    storage = MinariStorage.new(
        target / "data",
        observation_space=_space(log.columns["obs"]),
        action_space=_action_space(dataset),
        # Its HDF5 storage takes every array of bytes for an image, and then cannot read those that are not.
        data_format="arrow" if bytes_leaves else "hdf5",
    )
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
    ends = dataset.episode_lengths.cumsum()
    spans = zip(ends - dataset.episode_lengths, ends, strict=True)
    storage.update_episodes(_episode(dataset[start:end]) for start, end in spans if end > start)


def _episode(batch: Tree) -> Any:
    from minari.data_collector import EpisodeBuffer

    rows = map_tree(lambda values: values.numpy(), batch)
    obs = map_tree(lambda now, then: np.concatenate([now, then[-1:]]), rows.pop("obs"), rows.pop("next_obs"))
    obs = map_tree(lambda values: values.astype(_stored_type(values), copy=False), obs)
    done = rows.pop("done")
    truncated = (np.arange(len(done)) == len(done) - 1) & ~done
    usual = dict(actions=rows.pop("action"), rewards=rows.pop("reward"), terminations=done, truncations=truncated)
    # Minari's infos have a row for the reset, then one for each step.
    infos = map_tree(lambda values: np.concatenate([np.zeros_like(values[:1]), values]), rows)
    return EpisodeBuffer(observations=obs, infos=infos, **usual)


def _stored_type(values: Column | np.ndarray) -> np.dtype:
    """Minari would store such bytes as JPEG, which changes pixels and refuses most numbers of channels."""
    is_image = (
        values.dtype == np.uint8 and len(values.shape) in (3, 4) and min(values.shape[1:3]) >= _SHORTEST_JPEG_SIDE
    )
    return np.dtype(np.int16) if is_image else values.dtype


def _space(tree: Tree) -> Any:
    from gymnasium import spaces

    if isinstance(tree, dict):
        return spaces.Dict({key: _space(child) for key, child in tree.items()})
    if isinstance(tree, tuple):
        return spaces.Tuple([_space(child) for child in tree])
    column: Column = tree
    if column.dtype.kind in "iu":
        limits = np.iinfo(column.dtype)
        return spaces.Box(limits.min, limits.max, column.shape[1:], _stored_type(column).type)
    low, high = (0, 1) if column.dtype == bool else (-np.inf, np.inf)
    return spaces.Box(low, high, column.shape[1:], column.dtype.type)


def _action_space(dataset: OfflineDataset) -> Any:
    from gymnasium import spaces

    low, high = map(np.asarray, action_range(dataset))
    if high.dtype.kind == "f":
        return spaces.Box(low, high, high.shape)
    return spaces.MultiDiscrete(high + 1) if high.ndim else spaces.Discrete(int(high) + 1)
