"""Plays any function from a batch of observations to actions, such as a peer's policy."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ding_ext.acting import play
from ding_ext.acting.rollout import State


class _Stateless:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def act(self, obs: Any, state: State | None, reward: Any = None) -> tuple[np.ndarray, State]:
        return np.asarray(self._function(obs)), State()


def scripted(path: Path) -> Callable[[Any], np.ndarray]:
    """A policy that d3rlpy saved as TorchScript."""
    module = torch.jit.load(path)
    return lambda obs: module(torch.tensor(obs).float()).detach().numpy()


def steps_of(function: Callable[[Any], Any], env_id: str, seeds: Sequence[int]) -> Iterator[tuple[int, play.Step]]:
    return play.steps_of(_Stateless(function), env_id, seeds)


def returns_of(function: Callable[[Any], Any], env_id: str, episodes: int) -> np.ndarray:
    returns = np.zeros(episodes)
    for index, step in steps_of(function, env_id, range(episodes)):
        returns[index] += step["reward"]
    return returns
