"""Runs a declared update once while recording it, and from then on replays the recording, to the same bits."""

from __future__ import annotations

import operator
import random
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from ding.model.wrapper.model_wrappers import IModelWrapper
from torch import Tensor
from torch.optim import Optimizer

from ding_ext.algorithms.adapter import Outputs, adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import warn
from ding_ext.torch_internals import has_gradient_hooks, has_hooks, member_tables
from ding_ext.training.speed.graphs import Graphs
from ding_ext.training.speed.optimizers import FusedStep
from ding_ext.training.speed.program import Pool, Program
from ding_ext.training.speed.recorder import Average, Recorder
from ding_ext.training.speed.recording import Recording
from ding_ext.training.state import GENERATORS, generator_state
from ding_ext.training.traversal import containers, find, modules_of, named_buffers, named_parameters, walk
from ding_ext.tree import leaves, map_tree

#: Batches of further shapes run unrecorded.
_MOST_PROGRAMS = 8
#: A policy that is changed this often in a row, with no replay between, is recorded no more.
_MOST_UNUSED_RECORDINGS = 8
_LIBRARIES = ("torch.", "ding.", "ding_ext.")


class ReplayEngine(Recorder):
    def __init__(self, algorithm: Algorithm, fused: Mapping[Optimizer, FusedStep], average: Average | None) -> None:
        super().__init__(fused, average)
        self._algorithm = algorithm
        self._adapter = adapter_of(algorithm)
        self._graphs = Graphs()
        self._programs: dict[Any, Program] = {}
        self._pool: Pool = {}
        #: Those that the update has asked `every` about.
        self._periods: list[int] = []
        self._assumptions: _Assumptions | None = None
        self._step_assumptions: list[Any] = []
        self._unused_recordings = 0
        #: Why updates are not replayed, if they are not.
        self.obstacle = _foreign_code(algorithm)

    def learn(self, batch: Batch) -> Outputs:
        """`batch` is as `Adapter.inputs` gives it."""
        outputs = self._adapter.learn(batch, self._update)
        if self._assumptions is not None:
            self._assumptions.renew()  # counters have moved on, which no update may read
        return outputs

    def read_count(self, period: int | None) -> None:
        if self.recording is not None and period is None:
            self.recording.refuse("it reads self.updates; use self.every, or set a tensor in place in schedule")
        elif self.recording is not None and period is not None and period not in self._periods:
            self._periods.append(period)

    def _update(self, batch: Batch) -> Outputs:
        inputs = leaves(batch)
        if self.obstacle or _autocast() or not all(map(torch.is_tensor, inputs.values())):
            return self._run(batch)
        if (
            self._assumptions is None
            or not self._assumptions.hold()
            or self._step_assumptions != self._assumed_by_steps()
        ):
            self._programs, self._pool, self._assumptions = {}, {}, _Assumptions(self._algorithm)
            self._step_assumptions, self._unused_recordings = self._assumed_by_steps(), self._unused_recordings + 1
        if (program := self._programs.get(self._key(inputs))) is not None:
            self._unused_recordings = 0
            return program(list(inputs.values()))
        if self._unused_recordings > _MOST_UNUSED_RECORDINGS:
            self._give_up("something changes the policy's attributes before every update")
        if self.obstacle or len(self._programs) >= _MOST_PROGRAMS:
            return self._run(batch)
        return self._record(batch, self._assumptions)

    def _run(self, batch: Batch) -> Outputs:
        return self._algorithm.update(self._adapter.completed(batch))

    def _assumed_by_steps(self) -> list[Any]:
        return [step.assumptions() for step in self.fused.values()]

    def _key(self, inputs: dict[str, Tensor]) -> Any:
        """Updates with the same key run the same kernels."""
        due = [(self._adapter.update_count + 1) % period == 0 for period in self._periods]
        return *due, *((name, each.shape, each.stride(), each.dtype) for name, each in inputs.items())

    def _record(self, batch: Batch, assumptions: _Assumptions) -> Outputs:
        own, recording = map_tree(Tensor.clone, batch), Recording()
        inputs, drawn = recording.located(list(leaves(own).values())), self._python_generators()
        if assumptions.hooked():
            recording.refuse("a layer or a parameter has a hook")
        outputs = self.record(recording, partial(self._run, own))
        self._step_assumptions = self._assumed_by_steps()  # an optimiser's first step makes its state
        if not assumptions.hold():
            recording.refuse("it sets an attribute; do that in schedule, or change a tensor in place")
        if drawn != self._python_generators():
            recording.refuse("it draws from a generator that is not torch's")
        located = recording.located(outputs)
        if recording.obstacle is None:
            self._programs[self._key(leaves(batch))] = Program(recording, inputs, located, self._pool, self._graphs)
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


def _autocast() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def _foreign_code(algorithm: Algorithm) -> str | None:
    """A model of the user's own may depend on anything. Only the author of an Algorithm has promised otherwise."""
    if not type(algorithm).__module__.startswith(_LIBRARIES):
        return None
    for part in (*modules_of(algorithm.policy), *find(algorithm.policy, IModelWrapper).values()):
        called = (part, *(each for each in vars(part).values() if callable(each)))
        if not all(type(each).__module__.startswith(_LIBRARIES) for each in called):
            return f"{type(part).__name__} runs code of the user's own"
    return None


class _Contents:
    """The very objects that some dicts and lists hold. They are checked at every update, and most are empty."""

    def __init__(self, holders: list[Any]) -> None:
        self._holders = list({id(holder): holder for holder in holders}.values())
        self.renew()

    def renew(self) -> None:
        self._empty = [holder for holder in self._holders if not holder]
        self._views = [holder.values() if isinstance(holder, dict) else holder for holder in self._holders if holder]
        self._values = list(chain.from_iterable(self._views))

    def hold(self) -> bool:
        if any(self._empty) or sum(map(len, self._views)) != len(self._values):
            return False
        return all(map(operator.is_, chain.from_iterable(self._views), self._values))


class _Assumptions:
    """What a recording takes as fixed: every attribute of the policy and its layers, and where its tensors lie."""

    def __init__(self, algorithm: Algorithm) -> None:
        policy = algorithm.policy
        self._modules, named = modules_of(policy), {**named_parameters(policy), **named_buffers(policy)}
        self._tensors = [*named.values(), *find(policy, Tensor).values()]
        self._arrays = list(find(policy, np.ndarray).values())
        groups = [optimizer.param_groups for optimizer in find(policy, Optimizer).values()]
        layers = [table for layer in self._modules for table in (vars(layer), *member_tables(layer))]
        fixed = [*layers, *containers(algorithm.cfg), *groups, *(group["params"] for each in groups for group in each)]
        known = set(map(id, fixed))
        self._fixed, self._counting = _Contents(fixed), _Contents([c for c in containers(policy) if id(c) not in known])
        self._places = self._tensor_places()

    def renew(self) -> None:
        """Accept what has changed outside the layers and the config."""
        self._counting.renew()

    def hold(self) -> bool:
        return self._fixed.hold() and self._counting.hold() and self._places == self._tensor_places()

    def hooked(self) -> bool:
        return any(map(has_gradient_hooks, self._tensors)) or any(map(has_hooks, self._modules))

    def _tensor_places(self) -> list[Any]:
        places = [(tensor.data_ptr(), tensor.requires_grad, has_gradient_hooks(tensor)) for tensor in self._tensors]
        return [*places, *(array.tobytes() for array in self._arrays)]
