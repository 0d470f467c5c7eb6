"""Records a log from a Gymnasium environment."""

import copy
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np

from ding_ext.acting.action_spaces import tree_of
from ding_ext.acting.environments import make_env
from ding_ext.acting.play import Step
from ding_ext.acting.rollout import State
from ding_ext.atomic import atomically, require_new
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.formats import folder
from ding_ext.errors import SettingError
from ding_ext.spec.inputs import rows_in
from ding_ext.tree import leaves, stack_rows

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


class Uniform:
    """An actor that draws every action of an environment with the same probability."""

    def __init__(self, env_id: str, seed: int) -> None:
        with make_env(env_id) as env:
            self._space = env.action_space
        self._log_prob = -sum(_log_size(part, env_id) for part in leaves(tree_of(self._space)).values())
        self._space.seed(seed)

    def act(self, obs: Any, state: State | None, reward: Any = None) -> tuple[Any, State]:
        actions = stack_rows([self._space.sample() for _ in range(rows_in(obs))], np.stack)
        return actions, State(log_prob=np.full(rows_in(obs), self._log_prob))


def _log_size(space: gymnasium.Space[Any], env_id: str) -> float:
    if isinstance(space, gymnasium.spaces.Box) and space.is_bounded() and space.dtype.kind == "f":
        sizes = (space.high - space.low)[space.high > space.low]
    elif isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec
    elif isinstance(space, gymnasium.spaces.MultiBinary):
        sizes = np.full(space.shape, 2)
    else:
        raise SettingError(f"{env_id} takes actions from {space}. Only bounded boxes and discrete ones are recorded.")
    return np.log(np.asarray(sizes, np.float64)).sum()


def record(
    play: Callable[[list[int]], Iterator[tuple[int, Step]]], episodes: int | None, steps: int | None, seed: int
) -> dict[str, Any]:
    """The columns of `episodes` whole episodes, or of exactly `steps` steps. `play` gives the steps for some seeds."""
    seeds, count = np.random.default_rng(seed), 0
    finished: list[dict[str, Any]] = []
    while len(finished) < episodes if episodes else count < (steps or 0):
        size = min(_SIDE_BY_SIDE, episodes - len(finished)) if episodes else _SIDE_BY_SIDE
        running: list[list[Step]] = [[] for _ in range(size)]
        for index, step in play(seeds.integers(2**20, 2**31, size).tolist()):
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
            for name, called in (("obs", "observations"), ("action", "actions")):
                if isinstance(columns[name], dict | tuple):
                    raise SettingError(f"Nested {called} do not fit in .npz. Name a .hdf5 file or a folder.")
            np.savez(draft, **columns)
        else:
            folder.write(dataset, draft, [])
    return dataset


def _indexed(tree: Any) -> Any:
    """Tuples as Minari names their parts, which our HDF5 readers turn into tuples again."""
    if isinstance(tree, tuple):
        return {f"_index_{index}": _indexed(child) for index, child in enumerate(tree)}
    return {key: _indexed(child) for key, child in tree.items()} if isinstance(tree, dict) else tree
