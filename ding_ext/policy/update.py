"""One update of a policy: on the right batch, in step with the other learners, and as fast as it can go."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from ding_ext.distributed.gradients import GradientAverager, buckets
from ding_ext.distributed.learners import Learners
from ding_ext.policy.access import device_of, find, learn_function, named_buffers, named_parameters, parameters_of
from ding_ext.policy.batches import for_policy
from ding_ext.policy.shadows import Shadows, do_nothing, in_place_of_step
from ding_ext.policy.speed import Acceleration, steps_straight_after_backward
from ding_ext.settings import Settings


class Update:
    def __init__(self, policy: Any, settings: Settings, learners: Learners) -> None:
        self._policy, self._learners = policy, learners
        self._forward, self._device = learn_function(policy), device_of(policy)
        self._shadows = Shadows()
        optimizers = list(find(policy, Optimizer).values())
        self._acceleration = Acceleration(policy, settings.precision, self._shadows) if settings.accelerate else None
        steps = [self._acceleration.step_of(each) if self._acceleration else each.step for each in optimizers]
        self._averager: GradientAverager | None = None
        self._buffers: list[list[torch.Tensor]] = []
        if learners.count > 1:
            after_backward = not steps_straight_after_backward(policy)
            self._averager = GradientAverager(_groups(policy, optimizers), learners, after_backward)
            steps = [_averaged(step, self._averager, group) for group, step in enumerate(steps)]
            self._buffers = buckets(named_buffers(policy).values())
        for optimizer, step in zip(optimizers, steps, strict=True):
            self._shadows.add(optimizer, "step", in_place_of_step(step))
        if hasattr(policy, "sync_gradients"):
            self._shadows.add(policy, "sync_gradients", do_nothing)

    def __call__(self, data: Any) -> Any:
        batch = for_policy(self._policy, data)
        on_device = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with on_device, self._shadows, self._acceleration or nullcontext(), self._averager or nullcontext():
            output = self._forward(batch)
            self._share_buffers()
        return detached(output)

    def close(self) -> None:
        if self._averager is not None:
            self._averager.close()

    def _share_buffers(self) -> None:
        """Running statistics follow each learner's own batch. All take the first's, as under torch's DDP."""
        for bucket in self._buffers:
            flat = torch.cat([buffer.reshape(-1) for buffer in bucket])
            self._learners.copy_first(flat)
            for buffer, values in zip(bucket, flat.split([buffer.numel() for buffer in bucket]), strict=True):
                buffer.copy_(values.view_as(buffer))


def _groups(policy: Any, optimizers: list[Optimizer]) -> list[list[torch.Tensor]]:
    """Each optimiser's parameters in the order of their names, then those that no optimiser owns."""
    ordered = list(named_parameters(policy).values())
    owned = [set(parameters_of(optimizer)) for optimizer in optimizers]
    unowned = [parameter for parameter in ordered if not any(parameter in each for each in owned)]
    return [*([parameter for parameter in ordered if parameter in each] for each in owned), unowned]


def _averaged(step: Callable[..., Any], averager: GradientAverager, group: int) -> Callable[..., Any]:
    def averaged_step(*args: Any, **kwargs: Any) -> Any:
        averager.before_step(group)
        return step(*args, **kwargs)

    return averaged_step


def detached(output: Any) -> Any:
    """Single numbers as floats, and no tensor that holds on to its graph."""
    if isinstance(output, Mapping):
        return {key: detached(value) for key, value in output.items()}
    if isinstance(output, list) and output and not isinstance(output[0], float):
        return [detached(value) for value in output]
    if isinstance(output, torch.Tensor):
        return output.item() if output.numel() == 1 else output.detach()
    return output


def scalars(output: Any) -> dict[str, float]:
    """The numbers in a policy's output. A policy that updates several times a call gives a list, which is averaged."""
    if isinstance(output, list):
        rows = [scalars(each) for each in output]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}
    if not isinstance(output, Mapping):
        return {}
    return {
        str(name): float(value.item() if isinstance(value, torch.Tensor) else value)
        for name, value in output.items()
        if isinstance(value, int | float | np.number) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }


def first_non_finite_loss(output: Any) -> tuple[str, float] | None:
    losses = ((name, value) for name, value in scalars(output).items() if "loss" in name)
    return next(((name, value) for name, value in losses if not math.isfinite(value)), None)
