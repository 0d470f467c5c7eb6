"""Runs a policy's own update for its losses, and leaves no trace of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from ding.policy import DDPGPolicy
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from ding_ext.policy.access import fields, find, learn_function, named_buffers, named_parameters, walk
from ding_ext.policy.batches import for_policy
from ding_ext.policy.shadows import Shadows, do_nothing, in_place_of_step
from ding_ext.policy.state import GENERATORS, generator_state, set_generator_state
from ding_ext.policy.update import scalars


class _NoBackward(TorchFunctionMode):
    """`no_grad` would make the policy's call to backward raise, and EDAC's loss needs autograd itself."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.backward or function is torch.autograd.backward:
            return None
        return function(*args, **(kwargs or {}))


@contextmanager
def held_still(policy: Any, training: bool = False) -> Iterator[Callable[[], None]]:
    """Inside, optimisers do not step, and dropout is off unless `training`. What else changes is put back on leaving.

    It gives the function that puts things back, for use between batches.
    """
    shadows = Shadows()
    for optimizer in find(policy, Optimizer).values():
        shadows.add(optimizer, "step", in_place_of_step(do_nothing))
        shadows.add(optimizer, "zero_grad", do_nothing)
        shadows.add(optimizer, "_opt_called", True)  # or a scheduler warns that it steps first
    for module in {part for top in find(policy, nn.Module).values() for part in top.modules()}:
        shadows.add(module, "training", training)
        shadows.add(module, "train", lambda mode=True, module=module: module)
    shadows.add(policy, "sync_gradients", do_nothing)
    with shadows:
        put_back = _remember(policy)
        try:
            yield put_back
        finally:
            put_back()


def losses(policy: Any, data: Any) -> dict[str, float]:
    """The policy's own losses on a batch. Call it inside `held_still`."""
    if isinstance(policy, DDPGPolicy):  # its actor's loss appears only on the steps that update the actor
        policy._forward_learn_cnt = policy._actor_update_freq - 1
    with _NoBackward(), torch.enable_grad():
        output = learn_function(policy)(for_policy(policy, data))
    return {name: value for name, value in scalars(output).items() if "loss" in name}


def _remember(policy: Any) -> Callable[[], None]:
    """Unlike a checkpoint, this keeps the very objects: what was rebound is bound again, what was changed refilled."""
    parameters = list(named_parameters(policy).values())
    gradients = [parameter.grad for parameter in parameters]
    tensors = {*parameters, *named_buffers(policy).values(), *(grad for grad in gradients if grad is not None)}
    containers: list[Any] = []
    arrays, generators = [], []
    for _, value in walk(policy):
        if isinstance(value, torch.Tensor) and value.is_leaf and value.is_contiguous():
            tensors.add(value)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            arrays.append((value, value.copy()))
        elif isinstance(value, GENERATORS):
            generators.append((value, generator_state(value)))
        elif isinstance(value, Optimizer):
            containers += value.param_groups  # a scheduler writes the learning rate there
        elif isinstance(value, nn.Module):
            containers += [held for part in value.modules() for held in (vars(part), part._buffers)]
        elif isinstance(value, dict | list | deque | set):
            containers.append(value)
        elif not isinstance(value, tuple) and fields(value) is not None:
            containers.append(vars(value))
    contents = [dict(each) if isinstance(each, dict) else list(each) for each in containers]
    values = [(tensor, tensor.data, tensor.detach().clone()) for tensor in tensors]

    def put_back() -> None:
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            container.extend(content) if isinstance(container, list | deque) else container.update(content)
        for tensor, storage, copy in values:
            tensor.data = storage.copy_(copy)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        for array, elements in arrays:
            array[...] = elements
        for generator, state in generators:
            set_generator_state(generator, state)

    return put_back
