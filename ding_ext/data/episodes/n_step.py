"""Undoes DI-engine's n-step rows, which have n rewards, and the `next_obs` and `done` of the last of those steps.

Its collectors make them from runs of steps. The last n rows of a run all lead to its last observation, and have zeros
for the rewards past it.
"""

import numpy as np

from ding_ext.errors import DataError
from ding_ext.tree import Tree, leaves, map_tree


def is_n_step(arrays: dict[str, Tree]) -> bool:
    reward = arrays.get("reward")
    return "next_obs" in arrays and reward is not None and reward.ndim == 2 and reward.shape[1] > 1


def one_step_rows(arrays: dict[str, Tree]) -> tuple[dict[str, Tree], np.ndarray]:
    """Return the steps, and flags for those whose next observation the file lacks."""
    rewards, (count, n) = arrays["reward"], arrays["reward"].shape
    obs, next_obs = arrays["obs"], arrays["next_obs"]

    def leads_to(tree: Tree, shift: int) -> np.ndarray:
        pairs = zip(leaves(next_obs).values(), leaves(tree).values(), strict=True)
        same = [(own == np.roll(other, -shift, 0)).reshape(count, -1).all(1) for own, other in pairs]
        return np.logical_and.reduce(same) & (np.arange(count) < count - shift)

    in_tail, shifted = leads_to(next_obs, 1), (rewards[:, 1:] == np.roll(rewards, -1, 0)[:, :-1]).all(1)
    # In the last rows of a file that was cut short, the observation that they lead to is missing.
    inner = shifted & (leads_to(obs, n) | in_tail | (np.arange(count) >= count - n)) & (np.arange(count) < count - 1)
    done = arrays.get("terminated", np.zeros(count)).reshape(-1) != 0
    inner &= ~done | (in_tail & np.roll(done, -1))
    unknown = ~inner & rewards[:, 1:].any(1)
    if 2 * unknown.sum() > count or (not inner.any() and count > n):
        raise DataError(
            f"Column reward has shape {rewards.shape}, but needs one value a row. Rows with several are read as "
            "DI-engine's n-step ones, which must be in the order in which they were collected; these are not."
        )
    unknown[-1] |= not (done[-1] or in_tail[-2:].any())
    following = map_tree(lambda now, then: np.where(inner, np.roll(now, -1, 0).T, then.T).T, obs, next_obs)
    ends = {name: arrays[name].reshape(-1) * ~inner for name in ("truncated",) if name in arrays}
    rows = {**arrays, **ends, "reward": rewards[:, 0], "next_obs": following, "terminated": done & ~inner & ~unknown}
    return rows, unknown
