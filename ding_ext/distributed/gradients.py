"""Averages gradients over the learners, in buckets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from ding_ext.distributed.learners import Learners

_BUCKET_BYTES = 25 << 20


def buckets(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Runs of tensors that can travel as one: the same device and type, and not too many bytes."""
    full: list[list[torch.Tensor]] = []
    filling: dict[Any, tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        kind = (tensor.device.type, tensor.dtype)
        bucket, size = filling.get(kind, ([], _BUCKET_BYTES))
        if size + tensor.nbytes > _BUCKET_BYTES:
            bucket, size = [], 0
            full.append(bucket)
        bucket.append(tensor)
        filling[kind] = (bucket, size + tensor.nbytes)
    return full


class GradientAverager:
    """`groups` are sets of parameters that step together, in an order that all learners share.

    With `after_backward`, a group is averaged at the end of each backward pass that reaches it, and so before
    any clipping. Without it, and for gradients that no backward pass wrote, it is averaged by `before_step`.
    """

    def __init__(self, groups: Sequence[Sequence[torch.Tensor]], learners: Learners, after_backward: bool) -> None:
        self._active = False
        self._learners = learners
        self._buckets = [buckets(group) for group in groups]
        self._reached: set[int] = set()
        self._averaged: set[int] = set()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._note, index))
            for index, group in enumerate(groups)
            for parameter in group
            if after_backward and parameter.requires_grad
        ]

    def __enter__(self) -> None:
        """Backward passes outside the block, such as a user's own, are left alone."""
        self._active = True
        self._averaged.clear()

    def __exit__(self, *_: object) -> None:
        self._active = False

    def before_step(self, group: int) -> None:
        if group not in self._averaged:
            self._average(group)
        self._averaged.discard(group)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, group: int, _: torch.Tensor) -> None:
        if self._active:
            if not self._reached:
                torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)
            self._reached.add(group)

    def _after_backward(self) -> None:
        reached, self._reached = self._reached, set()
        for group in sorted(reached):
            self._average(group)
        self._averaged |= reached

    @torch.no_grad()
    def _average(self, group: int) -> None:
        for bucket in self._buckets[group]:
            # A parameter that this learner's batch did not reach sends zeros. Flags at the end say who reached
            # what, so that one which nobody reached keeps None and its optimiser leaves it alone.
            grads = [parameter.grad for parameter in bucket]
            parts = [
                (torch.zeros_like(parameter) if grad is None else grad.to_dense()).reshape(-1)
                for parameter, grad in zip(bucket, grads, strict=True)
            ]
            flat = torch.cat([*parts, bucket[0].new_tensor([grad is not None for grad in grads])])
            self._learners.all_reduce(flat)
            *means, flags = flat.div_(self._learners.count).split([*map(len, parts), len(bucket)])
            for parameter, grad, mean, reached in zip(bucket, grads, means, flags.tolist(), strict=True):
                if reached:
                    mean = mean.view_as(parameter)
                    parameter.grad = mean.to_sparse(grad.sparse_dim()) if grad is not None and grad.is_sparse else mean
