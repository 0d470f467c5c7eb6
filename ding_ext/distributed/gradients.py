"""Averages gradients over the learners, in buckets."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from ding_ext.distributed.learners import Learners
from ding_ext.upload import send

_BUCKET_BYTES = 25 << 20
_MOST_PATTERNS = 16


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
        self._buckets = [[_Bucket(each) for each in buckets(group)] for group in groups]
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

    def before_step(self, group: int, as_before: bool = False) -> None:
        """`as_before` promises that each learner reaches the parameters that it did when this one last had these."""
        if group not in self._averaged:
            self._average(group, as_before)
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

    def _average(self, group: int, as_before: bool = False) -> None:
        for bucket in self._buckets[group]:
            bucket.average(self._learners, as_before)


class _Bucket:
    """Gradients travel in one flat buffer, and the optimiser then reads their means from it.

    A parameter that this learner's batch did not reach sends zeros. Flags at the end say who reached what, so that
    one which nobody reached keeps None and its optimiser leaves it alone.
    """

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        #: For each pattern of this learner's gradients: its flags, and what any learner reached when it was last seen.
        self._patterns: dict[tuple[bool, ...], tuple[torch.Tensor, list[bool]]] = {}

    @cached_property
    def _buffer(self) -> tuple[torch.Tensor, list[torch.Tensor], torch.Tensor]:
        """The whole, each parameter's part, and the flags. Frozen networks are never averaged, and so get none."""
        sizes = [parameter.numel() for parameter in self._parameters]
        flat = self._parameters[0].new_zeros(sum(sizes) + len(sizes))
        *parts, flags = flat.split([*sizes, len(sizes)])
        return flat, [part.view_as(each) for part, each in zip(parts, self._parameters, strict=True)], flags

    @torch.no_grad()
    def average(self, learners: Learners, as_before: bool) -> None:
        flat, means, flags = self._buffer
        grads = [parameter.grad for parameter in self._parameters]
        own = tuple(grad is not None for grad in grads)
        dense = [flat.new_zeros(()) if grad is None else grad.to_dense() if grad.is_sparse else grad for grad in grads]
        known = self._patterns.get(own) if as_before or all(own) else None
        own_flags = send(torch.tensor(own, dtype=flat.dtype), flat.device) if known is None else known[0]
        torch._foreach_copy_([*means, flags], [*dense, own_flags])
        learners.all_reduce(flat)
        flat.div_(learners.count)
        if known is None:  # reading the flags waits for a GPU
            known = own_flags, list(own) if all(own) else [flag > 0 for flag in flags.tolist()]
            self._patterns = {**dict(list(self._patterns.items())[-_MOST_PATTERNS:]), own: known}
        for parameter, grad, mean, reached in zip(self._parameters, grads, means, known[1], strict=True):
            if reached:
                parameter.grad = mean.to_sparse(grad.sparse_dim()) if grad is not None and grad.is_sparse else mean
