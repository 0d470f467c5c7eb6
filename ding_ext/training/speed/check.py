"""Compares a replay with the update that autograd makes from the same state. Autograd's result is always the one kept.

The replay makes no optimiser steps here. At each step its gradients are compared with autograd's, and it is given the
weights that autograd's step gave. So no hook fires twice, and a learner checks by itself, with no further exchange.
"""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ding_ext.algorithms.engine import parameters_of
from ding_ext.algorithms.outputs import Outputs
from ding_ext.errors import describe
from ding_ext.torch_internals import is_dense, storage_id
from ding_ext.training.randomness import torch_generators
from ding_ext.training.speed.program import Program, whole_block
from ding_ext.training.state import GENERATORS, generator_state, set_generator_state
from ding_ext.training.traversal import walk

#: On a GPU some kernels add in no fixed order. On the CPU every bit must agree.
_GPU_TOLERANCE = 1e-4


class _DifferenceError(Exception):
    pass


class _Step:
    """What one of autograd's steps was given, and what it left."""

    def __init__(self, optimizer: Optimizer, max_norm: float | Tensor | None, apply: Callable[[], None]) -> None:
        parameters = parameters_of(optimizer)
        own = [parameter.grad for parameter in parameters]
        self.optimizer = optimizer
        self.max_norm = _copy(max_norm)
        self.gradients = list(map(_copy, own))
        apply()
        self.clipped = list(map(_copy, own))
        states = [each for state in optimizer.state.values() for each in state.values()]
        touched = [*parameters, *(parameter.grad for parameter in parameters), *states]
        self.results = [(each, _copy(each)) for each in touched if isinstance(each, Tensor)]


class Check:
    """One checked update. `tensors` are the policy's, by name."""

    def __init__(self, program: Program, policy: object, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._program = program
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        named = [(name, each) for name, each in tensors.items() if is_dense(each)]
        unnamed = [("a tensor outside the policy", each) for each in program.outside]
        blocks = {storage_id(each.untyped_storage()): (name, whole_block(each)) for name, each in [*unnamed, *named]}
        self._blocks = list(blocks.values())
        self._generators = [
            *{"Python": random, "numpy": np.random, **torch_generators(device)}.items(),
            *((path, value) for path, value in walk(policy) if isinstance(value, GENERATORS)),
            *(("a generator outside the policy", generator) for generator in program.generators),
        ]
        self._steps: list[_Step] = []

    def note_step(self, optimizer: Optimizer, max_norm: float | Tensor | None, apply: Callable[[], None]) -> None:
        self._steps.append(_Step(optimizer, max_norm, apply))

    def run(self, inputs: list[Tensor], update: Callable[[], Outputs]) -> tuple[Outputs, str | None]:
        """Return the outputs of `update`, and the first thing in which the replay differs, if there is one."""
        inputs = [each.clone() for each in inputs]
        before = self._state()
        outputs = {name: _copy(value) for name, value in update().items()}
        after = self._state()
        try:
            self._restore(before)
            self._compare(self._program.rehearse(inputs, self._stand_in), outputs, after)
        except _DifferenceError as difference:
            return outputs, f"a replay differs from autograd in {difference}"
        except Exception as error:
            return outputs, f"a replay fails with {describe(error).splitlines()[0]}"
        finally:
            self._restore(after)
        return outputs, None

    def _stand_in(self, optimizer: Optimizer, max_norm: float | Tensor | None, *gradients: Tensor | None) -> None:
        if not self._steps or self._steps[0].optimizer is not optimizer:
            raise _DifferenceError("which optimisers step")
        step = self._steps.pop(0)
        _require_same(max_norm, step.max_norm, "max_norm")
        for parameter, found, wanted in zip(parameters_of(optimizer), gradients, step.gradients, strict=True):
            _require_same(found, wanted, f"the gradient of {self._names.get(id(parameter), 'a parameter')}")
        for tensor, values in [*zip(gradients, step.clipped, strict=True), *step.results]:
            if tensor is not None:
                tensor.copy_(values)

    def _compare(self, found: Outputs, wanted: Outputs, state: tuple[list[Tensor], list[Any]]) -> None:
        if self._steps:
            raise _DifferenceError("which optimisers step")
        for name in {**found, **wanted}:
            _require_same(found.get(name), wanted.get(name), f"the metric {name}")
        for (name, block), values in zip(self._blocks, state[0], strict=True):
            _require_same(block, values, name)
        for (name, generator), drawn in zip(self._generators, state[1], strict=True):
            _require_same(generator_state(generator), drawn, f"the random numbers that it draws from {name}")

    def _state(self) -> tuple[list[Tensor], list[Any]]:
        return [block.clone() for _, block in self._blocks], [generator_state(each) for _, each in self._generators]

    def _restore(self, state: tuple[list[Tensor], list[Any]]) -> None:
        for (_, block), values in zip(self._blocks, state[0], strict=True):
            block.copy_(values)
        for (_, generator), drawn in zip(self._generators, state[1], strict=True):
            set_generator_state(generator, drawn)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _require_same(found: Any, wanted: Any, what: str) -> None:
    if not isinstance(found, Tensor) or not isinstance(wanted, Tensor):
        same = type(found) is type(wanted) and bool(np.all(found == wanted))
    elif (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        same = False
    elif found.equal(wanted):
        same = True
    else:
        inexact = wanted.is_cuda and wanted.is_floating_point()
        tolerance = _GPU_TOLERANCE * wanted.nan_to_num(0, 0, 0).abs().max().item() if inexact else 0
        same = found.allclose(wanted, rtol=0, atol=tolerance, equal_nan=True)
    if not same:
        raise _DifferenceError(what)
