"""Environments by their names, and DI-engine's in Gymnasium's form."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ding_ext.spec.processor import Processor
from ding_ext.errors import DataError, SettingError, describe
from ding_ext.tree import stack_rows

#: For an environment with no time limit of its own, so that a good policy does not play for ever.
_MOST_STEPS = 10_000


def make_env(env_id: str, frames: int = 1) -> gymnasium.Env:
    """`env_id` is a Gymnasium id, or `module:function` for a function that makes an environment."""
    try:
        factory = _factory(env_id)
        env = as_gymnasium(gymnasium.make(env_id) if factory is None else factory(), env_id)
    except (gymnasium.error.Error, ImportError) as error:
        raise SettingError(f"Gymnasium cannot make {env_id!r}. {describe(error)}") from None
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gymnasium.wrappers.TimeLimit(env, _MOST_STEPS)
    return gymnasium.wrappers.FrameStackObservation(env, frames) if frames > 1 else env


def as_gymnasium(env: Any, name: str) -> gymnasium.Env:
    if isinstance(env, getattr(sys.modules.get("ding.envs"), "BaseEnv", ())):
        return _FromDIEngine(env)
    if not isinstance(env, gymnasium.Env):
        raise SettingError(f"{name} gave a {type(env).__name__}, and not a Gymnasium environment or DI-engine's.")
    return env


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


def check_env(env_id: str, processor: Processor) -> None:
    """Refuse an environment that is not the log's, before any training is spent."""
    with make_env(env_id) as env:
        check_spaces(env, env_id, processor)


def check_spaces(env: gymnasium.Env, name: str, processor: Processor) -> None:
    """A table's columns by name are checked only as they come."""
    if not (processor.spec.table and isinstance(env.observation_space, spaces.Dict)):
        obs = env.observation_space.sample()
        obs = stack_rows([obs] * processor.frames, np.stack) if processor.frames > 1 else obs
        try:
            processor.raw_observations(stack_rows([obs], np.stack))
        except DataError as error:
            raise SettingError(f"{name} does not match the data. {error}") from None
    space, choices = env.action_space, processor.spec.action.choices
    logged = list(np.shape(choices[0])) if choices else processor.actions.shape
    continuous = isinstance(space, spaces.Box)
    if logged is not None and (continuous == processor.actions.discrete or np.prod(space.shape or ()) != np.prod(logged)):
        kind = "discrete" if processor.actions.discrete else "continuous"
        raise SettingError(f"{name} takes actions from {space}, but the data's are {kind}, of shape {logged}.")


class _FromDIEngine(gymnasium.Env):
    """Its `done` is a terminal state, unless its info has Gym's mark of a time limit.

    DingEnvWrapper drops that mark, so the limit of the environment inside it counts too.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._steps = env, 0
        self.observation_space = _space_of(self.reset(seed=0)[0])  # many know their spaces only after a reset
        self._limit = getattr(getattr(getattr(env, "_env", None), "spec", None), "max_episode_steps", None)
        space = env.action_space
        if hasattr(space, "low"):  # it may take actions in [-1, 1], and scale them to its space itself
            self.action_space = spaces.Box(-np.inf, np.inf, space.shape)
        elif hasattr(space, "nvec"):
            self.action_space = spaces.MultiDiscrete(space.nvec)
        else:
            self.action_space = spaces.MultiBinary(space.n) if space.shape else spaces.Discrete(space.n)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._env.seed(seed, dynamic_seed=False)
        self._steps = 0
        return self._env.reset(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, done, info = self._env.step(np.atleast_1d(action))
        self._steps += 1
        truncated = bool(done) and bool(info.get("TimeLimit.truncated", self._steps == self._limit))
        return obs, np.asarray(reward).item(), bool(done) and not truncated, truncated, info

    def close(self) -> None:
        self._env.close()


def _space_of(obs: Any) -> spaces.Space[Any]:
    if isinstance(obs, Mapping):
        return spaces.Dict({name: _space_of(part) for name, part in obs.items()})
    return spaces.Box(0, 1, np.shape(obs), np.asarray(obs).dtype.type)
