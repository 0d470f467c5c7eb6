"""Runs a declared update once while recording it, and from then on replays the recording, to the same bits."""

from __future__ import annotations

import operator
import random
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from ding.model.wrapper.model_wrappers import IModelWrapper
from torch import Tensor
from torch.optim import Optimizer

from ding_ext.algorithms.base import Algorithm, Outputs
from ding_ext.algorithms.engine import Engine, parameters_of
from ding_ext.data.dataset.views import Batch
from ding_ext.data.tree import leaves, map_tree
from ding_ext.errors import warn
from ding_ext.training.parts import containers, find, modules_of, named_buffers, named_parameters, walk
from ding_ext.training.speed.layers import has_hooks
from ding_ext.training.speed.program import Pool, Program
from ding_ext.training.speed.recording import OWN_STEP, Recording
from ding_ext.training.state import GENERATORS, generator_state

#: Batches of further shapes run unrecorded.
_MOST_PROGRAMS = 8
#: A policy that is changed this often in a row, with no replay between, is recorded no more.
_MOST_WASTED = 8
_LIBRARIES = ("torch.", "ding.", "ding_ext.")


class ReplayEngine(Engine):
    def __init__(self, algorithm: Algorithm, average: Callable[[Optimizer], None]) -> None:
        super().__init__(average)
        self._algorithm = algorithm
        self._programs: dict[Any, Program] = {}
        self._pool: Pool = {}
        #: Those that the update has asked `every` about.
        self._periods: list[int] = []
        self._recording: Recording | None = None
        self._assumptions: _Assumptions | None = None
        self._wasted, self._applying = 0, False
        #: Why updates are not replayed, if they are not.
        self.obstacle = "it is not on the CPU" if algorithm.device.type != "cpu" else _foreign_code(algorithm)

    def learn(self, batch: Batch) -> Outputs:
        outputs = self._algorithm._learn(batch, self._update)
        if self._assumptions is not None:
            self._assumptions.renew()  # counters have moved on, which no update may read
        return outputs

    def apply(self, optimizer: Optimizer, max_norm: float | None) -> None:
        if self._recording is None:
            return self._apply(optimizer, max_norm)
        parameters = parameters_of(optimizer)
        again = partial(self._apply_given, optimizer, max_norm, parameters)
        with self._recording.as_one_call(again, *(parameter.grad for parameter in parameters)):
            self._apply(optimizer, max_norm)

    def _apply_given(
        self, optimizer: Optimizer, max_norm: float | None, parameters: list[Tensor], *grads: Tensor
    ) -> None:
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        self._apply(optimizer, max_norm)

    def _apply(self, optimizer: Optimizer, max_norm: float | None) -> None:
        self._applying = True
        try:
            super().apply(optimizer, max_norm)
        finally:
            self._applying = False

    def before_step(self, optimizer: Optimizer) -> None:
        """Hear of every step, also of one that the update makes by itself."""
        if not self._applying and self._average is not None:
            self._average(optimizer)
            if self._recording is not None:
                self._recording.refuse(OWN_STEP)

    def read_count(self, period: int | None) -> None:
        if self._recording is not None and period is None:
            self._recording.refuse("it reads self.updates; use self.every, or set a tensor in place in schedule")
        elif self._recording is not None and period is not None and period not in self._periods:
            self._periods.append(period)

    def _update(self, batch: Batch) -> Outputs:
        inputs = leaves(batch)
        if self.obstacle or torch.is_autocast_enabled("cpu") or not all(map(torch.is_tensor, inputs.values())):
            return self._algorithm.update(batch)
        if self._assumptions is None or not self._assumptions.hold():
            self._programs, self._pool, self._assumptions = {}, {}, _Assumptions(self._algorithm.policy)
            self._wasted += 1
        if (program := self._programs.get(self._key(inputs))) is not None:
            self._wasted = 0
            return program(list(inputs.values()))
        if self._wasted > _MOST_WASTED:
            self._give_up("something changes the policy's attributes before every update")
        if self.obstacle or len(self._programs) >= _MOST_PROGRAMS:
            return self._algorithm.update(batch)
        return self._record(batch, self._assumptions)

    def _key(self, inputs: dict[str, Tensor]) -> Any:
        """Updates with the same key run the same kernels."""
        due = [(self._algorithm._count + 1) % period == 0 for period in self._periods]
        return *due, *((name, each.shape, each.stride(), each.dtype) for name, each in inputs.items())

    def _record(self, batch: Batch, assumptions: _Assumptions) -> Outputs:
        own, recording = map_tree(Tensor.clone, batch), Recording()
        inputs, drawn = recording.located(list(leaves(own).values())), self._python_generators()
        if assumptions.hooked():
            recording.refuse("a layer or a parameter has a hook")
        self._recording = recording
        try:
            with recording.running():
                outputs = self._algorithm.update(own)
        finally:
            self._recording = None
        if not assumptions.hold():
            recording.refuse("it sets an attribute; do that in schedule, or change a tensor in place")
        if drawn != self._python_generators():
            recording.refuse("it draws from a generator that is not torch's")
        located = recording.located(outputs)
        if recording.obstacle is None:
            self._programs[self._key(leaves(batch))] = Program(recording, inputs, located, self._pool)
        else:
            self._give_up(recording.obstacle)
        return outputs

    def _python_generators(self) -> list[Any]:
        held = (value for _, value in walk(self._algorithm.policy) if isinstance(value, GENERATORS))
        own = (generator for generator in held if not isinstance(generator, torch.Generator))
        return [generator_state(generator) for generator in (random, np.random, *own)]

    def _give_up(self, obstacle: str) -> None:
        self.obstacle, self._programs, self._pool, self._assumptions = obstacle, {}, {}, None
        if not type(self._algorithm).__module__.startswith(_LIBRARIES):
            warn(f"The update of {type(self._algorithm).__name__} cannot be replayed, and so is slower: {obstacle}.")


def _foreign_code(algorithm: Algorithm) -> str | None:
    """A model of the user's own may depend on anything. Only the author of an Algorithm has promised otherwise."""
    if not type(algorithm).__module__.startswith(_LIBRARIES):
        return None
    for part in (*modules_of(algorithm.policy), *find(algorithm.policy, IModelWrapper).values()):
        called = (part, *(each for each in vars(part).values() if callable(each)))
        if not all(type(each).__module__.startswith(_LIBRARIES) for each in called):
            return f"{type(part).__name__} runs code of the user's own"
    return None


class _Assumptions:
    """What a recording takes as fixed: every attribute of the policy and its layers, and where its tensors lie."""

    def __init__(self, policy: Any) -> None:
        self._modules, named = modules_of(policy), {**named_parameters(policy), **named_buffers(policy)}
        self._tensors = [*named.values(), *find(policy, Tensor).values()]
        self._arrays = list(find(policy, np.ndarray).values())
        groups = [optimizer.param_groups for optimizer in find(policy, Optimizer).values()]
        holders = [*containers(policy), *containers(policy._cfg), *groups]
        holders += [group["params"] for each in groups for group in each]
        for part in self._modules:
            holders += [part._parameters, part._modules, part._forward_hooks, part._forward_pre_hooks]
            holders += [part._backward_hooks, part._backward_pre_hooks]
        distinct = {id(holder): holder for holder in holders}.values()
        self._views = [holder.values() if isinstance(holder, dict) else holder for holder in distinct]
        self._places = self._tensor_places()
        self.renew()

    def renew(self) -> None:
        self._values = list(chain.from_iterable(self._views))

    def hold(self) -> bool:
        values = list(chain.from_iterable(self._views))
        same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return same and self._places == self._tensor_places()

    def hooked(self) -> bool:
        return any(map(_is_hooked, self._tensors)) or any(map(has_hooks, self._modules))

    def _tensor_places(self) -> list[Any]:
        places = [(tensor.data_ptr(), tensor.requires_grad, _is_hooked(tensor)) for tensor in self._tensors]
        return [*places, *(array.tobytes() for array in self._arrays)]


def _is_hooked(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
