"""An engine that can record an update, steps included, into a program. It needs torch alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from ding_ext.algorithms.engine import Engine, clip, parameters_of
from ding_ext.training.speed.graphs import Kernel, Place
from ding_ext.training.speed.optimizers import FusedStep, place_of
from ding_ext.training.speed.recording import OWN_STEP, Recording, WatchForReads


class Average(Protocol):
    def __call__(self, optimizer: Optimizer, as_before: bool = False) -> None:
        """Replace the gradients by their means over learners. `as_before` promises that the same ones are None."""


class Recorder(Engine):
    """`fused` has the steps that are in place of the optimisers' own."""

    def __init__(self, fused: Mapping[Optimizer, FusedStep], average: Average | None = None) -> None:
        super().__init__(average)
        self.fused, self.average = fused, average
        self.recording: Recording | None = None
        self._applying = False

    def record(self, recording: Recording, update: Callable[[], Any]) -> Any:
        self.recording = recording
        try:
            with WatchForReads(recording), recording:
                return update()
        finally:
            self.recording = None

    def apply(self, optimizer: Optimizer, max_norm: float | Tensor | None) -> None:
        if self.recording is None:
            return self.apply_unrecorded(optimizer, max_norm)
        step = _Step(self, optimizer)
        with self.recording.as_one_call(step, max_norm, *(parameter.grad for parameter in parameters_of(optimizer))):
            self.apply_unrecorded(optimizer, max_norm)
        step.means = [parameter.grad for parameter in parameters_of(optimizer)]

    def before_step(self, optimizer: Optimizer) -> None:
        """Hear of every step, also of one that the update makes by itself."""
        if not self._applying:
            if self.average is not None:
                self.average(optimizer)
            if self.recording is not None:
                self.recording.refuse(OWN_STEP)

    def apply_unrecorded(self, optimizer: Optimizer, max_norm: float | Tensor | None) -> None:
        self._applying = True
        try:
            super().apply(optimizer, max_norm)
        finally:
            self._applying = False


@dataclass(eq=False)
class _Step:
    """A recorded step. Given the largest norm and the program's buffers for the gradients, it returns its kernels."""

    engine: Recorder
    optimizer: Optimizer
    #: The gradients as the optimiser got them. With several learners they lie in the buffer of the exchange.
    means: list[Tensor | None] | None = None

    def __call__(self, max_norm: float | Tensor | None, *grads: Tensor | None) -> list[Kernel]:
        engine, optimizer = self.engine, self.optimizer
        hand_over = partial(_hand_over, parameters_of(optimizer), grads)
        stepped = grads if engine.average is None else self.means or []
        fused = engine.fused[optimizer].kernels(stepped) if optimizer in engine.fused else None
        if fused is None:
            return [Kernel(hand_over), Kernel(partial(engine.apply_unrecorded, optimizer, max_norm))]
        kernels = [Kernel(hand_over, Place.AHEAD)]
        if engine.average is not None:
            kernels.append(Kernel(partial(engine.average, optimizer, as_before=True)))
        if max_norm is not None and (present := [grad for grad in stepped if grad is not None]):
            kernels.append(Kernel(partial(clip, present, max_norm), place_of(present)))
        return kernels + fused


def _hand_over(parameters: list[Tensor], grads: tuple[Tensor | None, ...]) -> None:
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
