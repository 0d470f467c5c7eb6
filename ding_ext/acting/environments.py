"""Environments from their names, functions or managers, and DI-engine's in Gymnasium's form."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium import spaces

from ding_ext.acting.action_spaces import EnvActions, is_nested
from ding_ext.errors import DataError, SettingError, describe
from ding_ext.settings import Settings
from ding_ext.spec.actions import Actions, ContinuousActions
from ding_ext.spec.inputs import require_shapes
from ding_ext.spec.labels import are_texts, listed
from ding_ext.spec.processor import Processor
from ding_ext.tree import stack_rows

#: For an environment with no time limit of its own, so that a good policy does not play for ever.
_MOST_STEPS = 10_000
_ROUNDING = 1e-3


class EnvManager(Protocol):
    """DI-engine's `BaseEnvManager`, or a subclass."""

    @property
    def env_num(self) -> int: ...


#: A Gymnasium id, `module:function`, a function that makes an environment, or an env manager.
EnvSource = str | Callable[[], Any] | EnvManager


def maker_of(source: Any, episode: int = 0) -> Any:
    """An env manager's functions take turns by episode, and the manager itself is not used. Anything else is kept."""
    is_manager = isinstance(source, getattr(sys.modules.get("ding.envs"), "BaseEnvManager", ()))
    return source._env_fn[episode % source.env_num] if is_manager else source


def require_source(source: Any) -> None:
    maker = maker_of(source)
    is_instance = hasattr(maker, "step") and not isinstance(maker, type)
    if is_instance or not (isinstance(maker, str) or callable(maker)):
        raise SettingError(
            "Evaluation makes its own environments. So env must be a Gymnasium id, 'module:function', a function "
            f"such as `lambda: gymnasium.make(...)`, or DI-engine's env manager, not {source!r:.40}."
        )


def name_of(source: Any) -> str:
    return source if isinstance(source, str) else "env"


def make_env(source: EnvSource, rescaled: bool = False, episode: int = 0) -> gymnasium.Env:
    """With `rescaled` it takes actions in [-1, 1], and maps them to its own box."""
    name = name_of(source)
    try:
        maker = _factory(source) if isinstance(source, str) else maker_of(source, episode)
        env = as_gymnasium(gymnasium.make(name) if maker is None else maker(), name)
    except (gymnasium.error.Error, ImportError) as error:
        raise SettingError(f"Gymnasium cannot make {name!r}. {describe(error)}") from None
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gymnasium.wrappers.TimeLimit(env, _MOST_STEPS)
    return rescale_actions(env, name) if rescaled else env


def require_distinct(envs: Sequence[gymnasium.Env]) -> None:
    """Episodes that were played side by side in one environment would give wrong returns."""
    if len({id(_innermost(env)) for env in envs}) < len(envs):
        raise SettingError("env gives the same environment at each call. It must make a new one each time.")


def _innermost(env: Any) -> Any:
    """Gymnasium's wrappers know it as `unwrapped`. DI-engine's, and ours around them, hold the next as `_env`."""
    env = getattr(env, "unwrapped", env)
    inner = vars(env).get("_env")
    return _innermost(inner) if hasattr(inner, "step") and hasattr(inner, "__dict__") else env


def rescale_actions(env: gymnasium.Env, name: str) -> gymnasium.Env:
    space = env.action_space
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        raise SettingError(f"offline.env_actions=rescaled needs a bounded box, and {name} takes actions from {space}.")
    return gymnasium.wrappers.RescaleAction(env, np.full_like(space.low, -1), np.full_like(space.high, 1))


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


def check_env(source: EnvSource, processor: Processor, settings: Settings) -> None:
    """Refuse an environment that is not the log's, before any training is spent."""
    with make_env(source, settings.env_actions == "rescaled") as env:
        check_spaces(env, name_of(source), processor, settings)


def check_spaces(env: gymnasium.Env, name: str, processor: Processor, settings: Settings) -> None:
    """A table's columns by name are checked only as they come."""
    if not (processor.spec.table and isinstance(env.observation_space, spaces.Dict)):
        try:
            require_shapes(stack_rows([env.observation_space.sample()], np.stack), processor.frame_shapes)
        except DataError as error:
            raise SettingError(f"{name} does not match the data. {error}") from None
    space, actions = env.action_space, processor.actions
    if is_nested(space) or actions.space.is_mixed:
        try:
            _check_parts(space, actions)
        except DataError as error:
            raise SettingError(f"{name} takes actions from {space}, which do not match the data's. {error}") from None
        return
    logged = list(np.shape(actions.space.choices[0])) if actions.space.choices else actions.shape
    continuous = isinstance(space, spaces.Box)
    if logged is not None and (continuous == actions.discrete or np.prod(space.shape or ()) != np.prod(logged)):
        kind = "discrete" if actions.discrete else "continuous"
        raise SettingError(f"{name} takes actions from {space}, but the data's are {kind}, of shape {logged}.")
    if isinstance(space, spaces.Box) and isinstance(actions, ContinuousActions) and settings.env_actions is None:
        _refuse_other_unit(space, name, actions)


def _check_parts(space: spaces.Space[Any], actions: Actions) -> None:
    own = actions.space
    size = np.size(own.choices[0]) if own.choices else int(np.prod(actions.shape or ()))
    if isinstance(space, spaces.Dict) and not own.parts:
        raise DataError("The data does not name its action's parts.")
    found = EnvActions(space, own.parts)
    if len(found.columns) != size:
        raise DataError(f"It takes {len(found.columns)} values, and the data has {size}.")
    for part, place in zip(found.columns, found.order, strict=True):
        labels, called = own.labels[place] if own.labels else (), own.parts[place] if own.parts else place
        if not (isinstance(part, spaces.Box) or labels or actions.discrete):
            raise DataError(f"The data's part {called} is an amount. Name it: --column category={called}.")
        if isinstance(part, spaces.Discrete) and not are_texts(labels) and not all(map(part.contains, labels)):
            raise DataError(f"The data's part {called} takes {listed(labels)}.")


def _refuse_other_unit(space: spaces.Box, name: str, actions: ContinuousActions) -> None:
    """Many libraries log actions in [-1, 1], and rescale them inside the environment. Others log them as they are."""
    if actions.bounds is None or not space.is_bounded():
        return
    low, high = (bound.numpy().ravel() for bound in actions.bounds)
    looks_normalised = max(-low.min(), high.max()) <= 1 + _ROUNDING
    other_box = (np.abs(space.low.ravel() + 1) > _ROUNDING) | (np.abs(space.high.ravel() - 1) > _ROUNDING)
    if looks_normalised and (other_box & (high - low > 1 + _ROUNDING)).any():
        raise SettingError(
            f"The log's actions lie from {low.min():.3g} to {high.max():.3g}, and {name} takes them from "
            f"{space.low.min():.3g} to {space.high.max():.3g}. If the log's -1 and 1 stand for the ends of that range, "
            "set offline.env_actions=rescaled. If they mean what they say, set offline.env_actions=as_logged."
        )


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
