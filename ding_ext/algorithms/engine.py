"""Carries out an update's optimiser steps. The trainer has an engine that records them, with the same results."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from ding_ext.torch_internals import norms


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clip(gradients: list[Tensor], max_norm: float | Tensor) -> None:
    """As torch's clip_grad_norm_, on the gradients themselves."""
    norm = norms(gradients).norm()
    torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))


class Engine:
    """`average` is given the optimiser between its gradients and their clipping, to exchange them among learners."""

    def __init__(self, average: Callable[[Optimizer], None] | None = None) -> None:
        self._average = average

    def step(self, optimizer: Optimizer, loss: Tensor, max_norm: float | Tensor | None) -> None:
        parameters = parameters_of(optimizer)
        for parameter in parameters:
            parameter.grad = None
        if trained := [parameter for parameter in parameters if parameter.requires_grad]:
            torch.autograd.backward(loss, inputs=trained)
        self.apply(optimizer, max_norm)

    def apply(self, optimizer: Optimizer, max_norm: float | Tensor | None) -> None:
        if self._average is not None:
            self._average(optimizer)
        gradients = [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]
        if max_norm is not None and gradients:
            clip(gradients, max_norm)
        optimizer.step()

    def read_count(self, period: int | None) -> None:
        """Called when an update reads the update count: its remainder by `period`, or with None the count itself."""

    def read_phase(self, updates: int) -> None:
        """Called when an update asks whether that many have been made."""
