"""A policy's action for a batch, and a trace of that for one row, where Python would take most of the time."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ding_ext.acting.actor import Actor
from ding_ext.acting.examples import example_observation
from ding_ext.algorithms.acting import acts_plainly
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.spec.inputs import Observation, rows_in
from ding_ext.training.traversal import find
from ding_ext.tree import leaves, map_named, slice_rows

_TRIALS = 30
#: A network is fastest while its layers' outputs fit the cache.
_ROWS_AT_ONCE = 4096


def stored_actions(actor: Actor, observation: Observation) -> Tensor:
    """As a log stores them. A flow starts from zero noise, so it is not random. A chunk gives its first step."""
    rows, size = rows_in(observation.obs), adapter_of(actor.algorithm).noise_size
    if rows > _ROWS_AT_ONCE:
        slices = (
            slice_rows(_inputs(observation), np.s_[at : at + _ROWS_AT_ONCE]) for at in range(0, rows, _ROWS_AT_ONCE)
        )
        return torch.cat([stored_actions(actor, replace(observation, **each)) for each in slices])
    noise = torch.zeros(rows, size) if size else None
    actions = actor.choose(actor.observe(observation, None), noise).action
    assert actions is not None
    return actions[:, 0] if actor.chunk_steps else actions


def traced(actor: Actor) -> Callable[[Observation], Tensor] | None:
    """`stored_actions` for one row. None where the policy's code is not ours, or the trace acts otherwise."""
    if not acts_plainly(actor.algorithm) or list(actor.processor.obs_shapes) != ["obs"]:
        return None
    examples = _examples(actor)
    types = [(each.dtype, each.shape) for each in _tensors(examples[0])]

    def act(observation: Observation) -> Tensor:
        tensors = _tensors(observation)
        if [(each.dtype, each.shape) for each in tensors] != types:
            return stored_actions(actor, observation)
        with torch.inference_mode():
            return forward(*tensors)

    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            module = torch.jit.trace(_Acting(actor, examples[0]).eval(), _tensors(examples[0]), check_trace=False)
            forward = torch.jit.freeze(module).forward
        agrees = all(torch.allclose(act(each), stored_actions(actor, each)) for each in examples)
    except Exception:  # it is only a way to go faster
        return None
    return act if agrees else None


class _Acting(nn.Module):
    def __init__(self, actor: Actor, example: Observation) -> None:
        super().__init__()
        self._actor, self._example = actor, example
        self.networks = nn.ModuleList(find(actor.algorithm.policy, nn.Module).values())

    def forward(self, *tensors: Tensor) -> Tensor:
        given = dict(zip(leaves(_inputs(self._example)), tensors, strict=True))
        inputs = map_named(lambda name, _: given[name], _inputs(self._example))
        return stored_actions(self._actor, replace(self._example, **inputs))


def _inputs(observation: Observation) -> dict[str, Tensor]:
    return {name: value for name in ("obs", "mask", "history") if (value := getattr(observation, name)) is not None}


def _tensors(observation: Observation) -> tuple[Tensor, ...]:
    history = () if observation.history is None else observation.history.values()
    return (observation.obs, *(() if observation.mask is None else (observation.mask,)), *history)


def _examples(actor: Actor) -> list[Observation]:
    """The steps of one episode, which gives histories of each length."""
    examples, state, random = [], None, np.random.default_rng(0)
    for _ in range(_TRIALS):
        observation = example_observation(actor, 1, random)
        state = actor.decide(actor.observe(observation, state)) if actor.processor.history else None
        examples.append(replace(observation, history=state and state.history))
    return examples
