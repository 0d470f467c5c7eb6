"""Runs a declared update once while recording it, and from then on replays the recording, to the same bits.

Our own algorithms are replayed. A user's code is replayed only if it asks, and is then checked against autograd.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from ding.model.wrapper.model_wrappers import IModelWrapper
from torch import Tensor
from torch.optim import Optimizer

from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.outputs import Outputs
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import describe, warn
from ding_ext.training.speed.assumptions import Assumptions, Contents
from ding_ext.training.speed.check import Check
from ding_ext.training.speed.graphs import Graphs
from ding_ext.training.speed.optimizers import FusedStep
from ding_ext.training.speed.program import Pool, Program
from ding_ext.training.speed.recorder import Average, Recorder
from ding_ext.training.speed.recording import Recording
from ding_ext.training.traversal import find, modules_of
from ding_ext.tree import leaves, map_tree

#: Batches of further shapes run unrecorded.
_MOST_PROGRAMS = 8
#: A policy that is changed this often in a row, with no replay between, is recorded no more.
_MOST_UNUSED_RECORDINGS = 8
#: A program's first uses are all checked. Then the gap between checks is this share of its uses, up to the most.
_CHECK_SHARE, _MOST_UNCHECKED = 1 / 4, 1000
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
        #: The numbers of updates that it has asked `after` about.
        self._phases: set[int] = set()
        self._assumptions: Assumptions | None = None
        self._step_assumptions: list[Any] = []
        self._unused_recordings = 0
        self._uses: Counter[Program] = Counter()
        self._next_check: Counter[Program] = Counter()
        self._check: Check | None = None
        self._last_checked = 0
        self._users_classes = _users_classes(algorithm)
        self._wanted = _all_ask(self._users_classes)
        self._replays = self._wanted

    def learn(self, batch: Batch) -> Outputs:
        """`batch` is as `Adapter.inputs` gives it."""
        outputs = self._adapter.learn(batch, self._update)
        if self._assumptions is not None:
            with self._scheduled_tensors():
                self._assumptions.renew()  # counters have moved on, which no update may read
        return outputs

    def read_count(self, period: int | None) -> None:
        if self.recording is not None and period is None:
            self.recording.refuse("it reads self.updates; use self.every, self.after or a Schedule")
        elif self.recording is not None and period is not None and period not in self._periods:
            self._periods.append(period)

    def read_phase(self, updates: int) -> None:
        self._phases.add(updates)

    def apply(self, optimizer: Optimizer, max_norm: float | Tensor | None) -> None:
        if self._check is None:
            super().apply(optimizer, max_norm)
        else:
            self._check.note_step(optimizer, max_norm, partial(super().apply, optimizer, max_norm))

    def _scheduled_tensors(self) -> AbstractContextManager[None]:
        """They stay tensors after a fall back, so that the rounding does not depend on when that came."""
        changes = self._adapter.changes
        return changes.as_tensors() if self._wanted and changes.has_schedules else nullcontext()

    def _update(self, batch: Batch) -> Outputs:
        with self._scheduled_tensors():
            inputs = leaves(batch)
            if not self._replays or _autocast() or not all(map(torch.is_tensor, inputs.values())):
                return self._run(batch)
            assumptions = self._current_assumptions()
            if (program := self._programs.get(self._key(inputs))) is not None:
                self._unused_recordings = 0
                if self._users_classes and self._is_due(program):
                    return self._run_checked(batch, program, assumptions)
                return program(list(inputs.values()))
            if not self._replays or len(self._programs) >= _MOST_PROGRAMS:
                return self._run(batch)
            return self._record(batch, assumptions)

    def _run(self, batch: Batch) -> Outputs:
        return self._algorithm.update(self._adapter.completed(batch))

    def _current_assumptions(self) -> Assumptions:
        """Forget the programs if the policy has changed."""
        old = self._assumptions
        if old is not None and old.hold() and self._step_assumptions == self._assumed_by_steps():
            return old
        self._forget()
        self._assumptions = assumptions = Assumptions(self._algorithm)
        self._unused_recordings += 1
        if old is not None and self._unused_recordings > _MOST_UNUSED_RECORDINGS:
            changed = _listed(old.new_names())
            self._give_up(f"{changed} changes before every update; use a Schedule, or fill a tensor in place")
        return assumptions

    def _assumed_by_steps(self) -> list[Any]:
        return [step.assumptions() for step in self.fused.values()]

    def _key(self, inputs: dict[str, Tensor]) -> Any:
        """Updates with the same key run the same kernels."""
        due = [(self._adapter.update_count + 1) % period == 0 for period in self._periods]
        begun = frozenset(each for each in self._phases if self._adapter.update_count >= each)
        return begun, *due, *((name, each.shape, each.stride(), each.dtype) for name, each in inputs.items())

    def _record(self, batch: Batch, assumptions: Assumptions) -> Outputs:
        own, recording = map_tree(Tensor.clone, batch), Recording()
        inputs = recording.located(list(leaves(own).values()))
        if assumptions.hooked():
            recording.refuse("a layer or a parameter has a hook")
        outputs = self._watched(assumptions, partial(self.record, recording, partial(self._run, own)))
        self._step_assumptions = self._assumed_by_steps()  # an optimiser's first step makes its state
        self._last_checked = self._adapter.update_count + 1
        located = recording.located(outputs)
        if recording.obstacle is not None:
            self._give_up(recording.obstacle)
        try:
            if self._replays:
                self._programs[self._key(leaves(batch))] = Program(recording, inputs, located, self._pool, self._graphs)
        except Exception as error:
            if not self._users_classes:
                raise
            self._give_up(f"preparing a replay fails with {describe(error)}")
        return outputs

    def _watched(self, assumptions: Assumptions, update: Callable[[], Outputs]) -> Outputs:
        """Run an update's Python, and give up if it changes the policy in a way that a replay would not."""
        rates = Contents(assumptions.rates)
        outputs = update()
        if not assumptions.hold() or not rates.hold():
            changed = _listed([*assumptions.new_names(), *rates.new_names()])
            self._give_up(f"it sets {changed}; do that in schedule, or change a tensor in place")
        return outputs

    def _is_due(self, program: Program) -> bool:
        self._uses[program] += 1
        uses = self._uses[program]
        if uses < self._next_check[program]:
            return False
        self._next_check[program] = uses + min(1 + int(uses * _CHECK_SHARE), _MOST_UNCHECKED)
        return True

    def _run_checked(self, batch: Batch, program: Program, assumptions: Assumptions) -> Outputs:
        self._check = Check(program, self._algorithm.policy, assumptions.tensors, self._adapter.device)
        update = partial(self._watched, assumptions, partial(self._run, batch))
        try:
            outputs, difference = self._check.run(list(leaves(batch).values()), update)
        finally:
            self._check = None
        number = self._adapter.update_count + 1
        if difference is not None:
            unchecked = f", and update {self._last_checked} was the last checked" * (number > self._last_checked + 1)
            self._give_up(f"at update {number} {difference}{unchecked}")
        self._last_checked = number
        return outputs

    def _forget(self) -> None:
        self._programs, self._pool, self._periods, self._assumptions = {}, {}, [], None
        self._uses.clear()
        self._next_check.clear()

    def _give_up(self, obstacle: str) -> None:
        if self._replays and self._users_classes:
            name = type(self._algorithm).__name__
            warn(f"The update of {name} cannot be replayed, and goes on with autograd: {obstacle}.")
        self._replays = False
        self._forget()


def _autocast() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names)) or "an attribute"


def _users_classes(algorithm: Algorithm) -> set[type]:
    """Return the classes of the code in an update that is not ours. An algorithm's author answers for its networks."""
    policy, own = algorithm.policy, type(algorithm)
    classes = {own} if type(policy) is algorithm.policy_class else {own, type(policy)}
    if not own.__module__.startswith(_LIBRARIES):
        return {each for each in classes if not each.__module__.startswith(_LIBRARIES)}
    for part in (*modules_of(policy), *find(policy, IModelWrapper).values()):
        classes.add(type(part))
        if type(part).__module__.startswith(_LIBRARIES):  # such as a `forward` that was set on one layer
            classes.update(type(each) for each in vars(part).values() if callable(each))
    users = {each for each in classes if not each.__module__.startswith(_LIBRARIES)}
    is_assembled = type(algorithm.model).__module__.startswith("torch.")  # by the user, from torch's containers
    return users | {type(algorithm.model)} if is_assembled else users


def _all_ask(classes: set[type]) -> bool:
    return all(vars(each).get("replay") is True for each in classes)
