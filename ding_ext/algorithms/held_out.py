"""A policy's losses on a held-out batch: those that it declares, or else what its own update gives."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.patches import Patches


def held_out_outputs(algorithm: Algorithm, data: Any) -> Any:
    """Call it inside a dry run, which keeps the optimisers from stepping and restores what an update changes."""
    adapter = adapter_of(algorithm)
    if adapter.declares_update() or algorithm.model_based:  # an evaluator has no ensemble to run an update in
        return algorithm.losses(adapter.batch(data))
    patches = Patches()
    adapter.patch_stock_update(patches)
    adapter.expect_every_loss(patches)
    with patches, _NoBackward(), torch.enable_grad():
        return adapter.stock_update(adapter.stock_batch(data))


class _NoBackward(TorchFunctionMode):
    """`no_grad` would make the policy's call to backward raise, and some losses need autograd themselves."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.backward or function is torch.autograd.backward:
            return None
        return function(*args, **(kwargs or {}))
