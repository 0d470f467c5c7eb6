"""Runs a policy for its losses or its actions, and leaves no trace of it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.optim import Optimizer

from ding_ext.patches import Patches, do_nothing
from ding_ext.training.speed.optimizers import in_place_of_step
from ding_ext.training.state import GENERATORS, generator_state, set_generator_state
from ding_ext.training.traversal import (
    containers,
    fields,
    find,
    modules_of,
    named_buffers,
    named_parameters,
    slots_of,
    walk,
)


@contextmanager
def dry_run(policy: object, training: bool = False) -> Iterator[Callable[[], None]]:
    """Inside, optimisers do not step, and dropout is off unless `training`. What else changes is restored on leaving.

    It gives the function that restores, for use between batches.
    """
    patches = Patches()
    for optimizer in find(policy, Optimizer).values():
        patches.add(optimizer, "step", in_place_of_step(do_nothing))
        patches.add(optimizer, "zero_grad", do_nothing)
        patches.add(optimizer, "_opt_called", True)  # or a scheduler warns that it steps first
    for module in modules_of(policy):
        patches.add(module, "training", training)
        patches.add(module, "train", lambda mode=True, module=module: module)
    patches.add(policy, "sync_gradients", do_nothing)
    with patches:
        restore = _remember(policy)
        try:
            yield restore
        finally:
            restore()


def _remember(policy: object) -> Callable[[], None]:
    """Unlike a checkpoint, this keeps the very objects: what was rebound is bound again, what was changed refilled."""
    parameters = list(named_parameters(policy).values())
    gradients = [parameter.grad for parameter in parameters]
    tensors = {*parameters, *named_buffers(policy).values(), *(grad for grad in gradients if grad is not None)}
    holders = containers(policy)
    arrays, generators, slots = [], [], []
    for _, value in walk(policy):
        if isinstance(value, torch.Tensor) and value.is_leaf and value.is_contiguous():
            tensors.add(value)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            arrays.append((value, value.copy()))
        elif isinstance(value, GENERATORS):
            generators.append((value, generator_state(value)))
        elif isinstance(value, Optimizer):
            holders += value.param_groups  # a scheduler writes the learning rate there
        elif fields(value) is not None:
            slots += [(value, name, held) for name, held in slots_of(value).items()]
    contents = [dict(each) if isinstance(each, dict) else list(each) for each in holders]
    values = [(tensor, tensor.data, tensor.detach().clone()) for tensor in tensors]

    def restore() -> None:
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            holder.extend(content) if isinstance(holder, list | deque) else holder.update(content)
        for owner, name, held in slots:
            object.__setattr__(owner, name, held)
        for tensor, storage, copy in values:
            tensor.data = storage.copy_(copy)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        for array, elements in arrays:
            array[...] = elements
        for generator, state in generators:
            set_generator_state(generator, state)

    return restore
