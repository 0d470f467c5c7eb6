"""Records a log from a Gymnasium environment."""

from __future__ import annotations

import copy
import io
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np

from ding_ext.acting.environments import make_env
from ding_ext.acting.play import Act, steps_of
from ding_ext.atomic import atomically, require_new
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.formats import folder
from ding_ext.errors import SettingError
from ding_ext.tree import leaves, map_tree, stack_rows

_SIDE_BY_SIDE = 20
_D4RL = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
    "action_logp": "infos/action_log_probs",
}


def uniform(env_id: str, seed: int) -> Act:
    with make_env(env_id) as env:
        space = env.action_space
    if isinstance(space, gymnasium.spaces.Box) and space.is_bounded() and space.dtype.kind == "f":
        sizes = (space.high - space.low)[space.high > space.low]
    elif isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec
    elif isinstance(space, gymnasium.spaces.MultiBinary):
        sizes = np.full(space.shape, 2)
    else:
        raise SettingError(f"{env_id} takes actions from {space}. Only bounded boxes and discrete ones are recorded.")
    space.seed(seed)
    log_prob = -np.log(np.asarray(sizes, np.float64)).sum()

    def act(obs: Any, _: Any) -> tuple[np.ndarray, np.ndarray]:
        count = len(next(iter(leaves(obs).values())))
        return np.stack([space.sample() for _ in range(count)]), np.full(count, log_prob)

    return act


def record(
    act: Act, env_id: str, episodes: int | None, steps: int | None, seed: int, frames: int, masked: bool = False
) -> dict[str, Any]:
    """The columns of `episodes` whole episodes, or of exactly `steps` steps."""
    seeds, count = np.random.default_rng(seed), 0
    finished: list[dict[str, Any]] = []
    while len(finished) < episodes if episodes else count < (steps or 0):
        group = seeds.integers(
            2**20, 2**31, min(_SIDE_BY_SIDE, episodes - len(finished) if episodes else _SIDE_BY_SIDE)
        )
        running: list[list[dict[str, Any]]] = [[] for _ in group]
        for index, step in steps_of(act, env_id, group.tolist(), frames, masked):
            for name in ("obs", "next_obs") if frames > 1 else ():
                step[name] = map_tree(lambda stack: stack[-1], step[name])
            running[index].append(copy.deepcopy(step))
        finished += [stack_rows(episode, np.array) for episode in running]
        count += sum(map(len, running))
    columns = stack_rows(finished, lambda parts: np.concatenate(parts)[:steps])
    columns["truncated"][-1] = not columns["terminated"][-1]
    return columns


def refuse_target(target: Path) -> None:
    if target.suffix in (".csv", ".parquet", ".json", ".jsonl", ".pkl", ".gz", ".zip"):
        raise SettingError(f"A log is written as .hdf5, as .npz or as a folder, not as {target.suffix}.")
    require_new(target)


def write(columns: dict[str, Any], target: Path) -> OfflineDataset:
    dataset = OfflineDataset.from_arrays(**columns)
    with atomically(target.absolute()) as draft:
        if target.suffix in (".h5", ".hdf5"):
            content = io.BytesIO()  # HDF5 crashes the process when a write fails
            with h5py.File(content, "w") as file:
                for name, tree in columns.items():
                    for leaf, values in leaves(_indexed(tree), _D4RL[name]).items():
                        file[leaf] = values
            draft.write_bytes(content.getbuffer())
        elif target.suffix == ".npz":
            if isinstance(columns["obs"], dict | tuple):
                raise SettingError("Nested observations do not fit in .npz. Name a .hdf5 file or a folder.")
            np.savez(draft, **columns)
        else:
            folder.write(dataset, draft, [])
    return dataset


def _indexed(tree: Any) -> Any:
    """Tuples as Minari names their parts, which our HDF5 readers turn into tuples again."""
    if isinstance(tree, tuple):
        return {f"_index_{index}": _indexed(child) for index, child in enumerate(tree)}
    return {key: _indexed(child) for key, child in tree.items()} if isinstance(tree, dict) else tree
