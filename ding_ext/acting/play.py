"""Plays episodes in a Gymnasium environment."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np

from ding_ext.acting.environments import make_env
from ding_ext.spec.spec import MASK
from ding_ext.tree import slice_rows, stack_rows

#: From raw observations and the last rewards, which are None at the start, to actions and their log probabilities.
Act = Callable[[Any, Any], tuple[np.ndarray, np.ndarray | None]]


def steps_of(
    act: Act, env_id: str, seeds: Sequence[int], frames: int, masked: bool = False
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The steps of one episode for each seed, with its index. They run side by side, so that `act` gets batches.

    With `masked`, it gets the `action_mask` of the environment's infos beside the observations.
    """
    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(env_id, frames)) for _ in seeds]
        obs, infos = map(list, zip(*(env.reset(seed=seed) for env, seed in zip(envs, seeds, strict=True)), strict=True))
        space, running, rewards = envs[0].action_space, set(range(len(envs))), None
        while running:
            seen = stack_rows(obs, np.stack)
            masks = [info.get(MASK) for info in infos] if masked and MASK in infos[0] else None
            actions, log_probs = act(seen if masks is None else {"obs": seen, MASK: np.stack(masks) != 0}, rewards)
            actions = taken = actions.reshape(len(envs), *space.shape or ())
            if isinstance(space, gymnasium.spaces.Box):
                taken = actions.clip(space.low, space.high)
            rewards = np.zeros(len(envs))
            for index in sorted(running):
                action = taken[index] if space.shape else taken[index].item()
                obs[index], rewards[index], terminated, truncated, info = envs[index].step(action)
                infos[index] = {**infos[index], **info}
                step = {"obs": slice_rows(seen, index), "action": actions[index], "reward": rewards[index]}
                step.update(next_obs=obs[index], terminated=terminated, truncated=truncated)
                yield index, step if log_probs is None else {**step, "action_logp": log_probs[index]}
                if terminated or truncated:
                    running.remove(index)


def play(
    act: Act, env_id: str, seeds: Sequence[int], frames: int, advance: Callable[[], None], masked: bool = False
) -> np.ndarray:
    """The return of one episode for each seed."""
    returns = np.zeros(len(seeds))
    for index, step in steps_of(act, env_id, seeds, frames, masked):
        returns[index] += step["reward"]
        advance()
    return returns
