"""Plays episodes in a Gymnasium environment."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np

from ding_ext.data.dataset.scaling import Scaler
from ding_ext.data.schema import MASK
from ding_ext.data.tree import slice_rows, stack_rows
from ding_ext.errors import DataError, SettingError, describe

#: For an environment with no time limit of its own, so that a good policy does not play for ever.
_MOST_STEPS = 10_000
#: From raw observations and the last rewards, which are None at the start, to actions and their log probabilities.
Act = Callable[[Any, Any], tuple[np.ndarray, np.ndarray | None]]


def make_env(env_id: str, frames: int = 1) -> gymnasium.Env:
    """`env_id` is a Gymnasium id, or `module:function` for a function that makes one."""
    try:
        factory = _factory(env_id)
        env = gymnasium.make(env_id) if factory is None else factory()
    except (gymnasium.error.Error, ImportError) as error:
        raise SettingError(f"Gymnasium cannot make {env_id!r}. {describe(error)}") from None
    if not isinstance(env, gymnasium.Env):
        raise SettingError(f"{env_id} gave a {type(env).__name__}, and not a Gymnasium environment.")
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gymnasium.wrappers.TimeLimit(env, _MOST_STEPS)
    return gymnasium.wrappers.FrameStackObservation(env, frames) if frames > 1 else env


def _factory(env_id: str) -> Callable[[], Any] | None:
    """Gymnasium has `module:id` too, for a module that registers the id. A module may lie in the working folder."""
    module, colon, name = env_id.partition(":")
    if not colon or not module or not name.isidentifier():
        return None
    sys.path.append(folder := os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name, None)
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
    if found is None and name not in gymnasium.registry:
        raise SettingError(f"The module {module} has no function {name}.")
    return found


def check_env(env_id: str, scaler: Scaler) -> None:
    """Refuse an environment that is not the log's, before any training is spent."""
    with make_env(env_id, scaler.frames) as env:
        try:
            scaler.raw_observations(stack_rows([env.observation_space.sample()], np.stack))
        except DataError as error:
            raise SettingError(f"{env_id} does not match the data. {error}") from None
        space, choices = env.action_space, scaler.meaning.choices
        logged = list(np.shape(choices[0])) if choices else scaler.action_shape
        continuous = isinstance(space, gymnasium.spaces.Box)
        if logged is not None and (continuous == scaler.discrete or np.prod(space.shape or ()) != np.prod(logged)):
            kind = "discrete" if scaler.discrete else "continuous"
            raise SettingError(f"{env_id} takes actions from {space}, but the data's are {kind}, of shape {logged}.")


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
