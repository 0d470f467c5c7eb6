"""Plays episodes in a Gymnasium environment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import gymnasium
import numpy as np

from ding_ext.data.scaling import Scaler
from ding_ext.data.tree import stack_rows
from ding_ext.errors import DataError, SettingError, describe
from ding_ext.evaluation.agent import Agent

#: For an environment with no time limit of its own, so that a good policy does not play for ever.
_MOST_STEPS = 10_000


def make_env(env_id: str, frames: int = 1) -> gymnasium.Env:
    try:
        env = gymnasium.make(env_id)
    except (gymnasium.error.Error, ImportError) as error:
        raise SettingError(f"Gymnasium cannot make {env_id!r}. {describe(error)}") from None
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gymnasium.wrappers.TimeLimit(env, _MOST_STEPS)
    return gymnasium.wrappers.FrameStackObservation(env, frames) if frames > 1 else env


def check_env(env_id: str, scaler: Scaler) -> None:
    """Refuse an environment that is not the log's, before any training is spent."""
    with make_env(env_id, scaler.frames) as env:
        try:
            scaler.raw_observations(stack_rows([env.observation_space.sample()], np.stack))
        except DataError as error:
            raise SettingError(f"{env_id} does not match the data. {error}") from None
        space, logged = env.action_space, scaler.action_shape
        continuous = isinstance(space, gymnasium.spaces.Box)
        if logged is not None and (continuous == scaler.discrete or np.prod(space.shape or ()) != np.prod(logged)):
            kind = "discrete" if scaler.discrete else "continuous"
            raise SettingError(f"{env_id} takes actions from {space}, but the data's are {kind}, of shape {logged}.")


def play(agent: Agent, env_id: str, seeds: Sequence[int], frames: int, advance: Callable[[], None]) -> list[float]:
    """The return of one episode for each seed. They run side by side, so that the policy acts on batches."""
    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(env_id, frames)) for _ in seeds]
        obs = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
        space, running = envs[0].action_space, set(range(len(envs)))
        returns, rewards = np.zeros(len(envs)), None
        while running:
            actions = agent.predict(stack_rows(obs, np.stack), reward=rewards).reshape(len(envs), *space.shape or ())
            if isinstance(space, gymnasium.spaces.Box):
                actions = actions.clip(space.low, space.high)
            rewards = np.zeros(len(envs))
            for index in sorted(running):
                obs[index], rewards[index], terminated, truncated, _ = envs[index].step(actions[index])
                if terminated or truncated:
                    running.remove(index)
            returns += rewards
            advance()
    return returns.tolist()
