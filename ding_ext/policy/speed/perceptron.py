"""Linear layers with ReLU between them, differentiated by hand so that values stay in the processor's cache.

At the usual sizes autograd spends as long writing to fresh, cold memory as it does multiplying. Here the rows go
through all layers a tile at a time, and whatever need not be kept is written over the same two buffers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ding_ext.policy.speed.products import Product

_TILE_ROWS = 256


class Scratch:
    """Two buffers for each shape, handed out in turn. All of a policy's networks share them."""

    def __init__(self) -> None:
        self._pairs: dict[tuple[int, int], list[Tensor]] = {}

    def next(self, rows: int, width: int) -> Tensor:
        pair = self._pairs.get((rows, width))
        if pair is None:
            pair = self._pairs[rows, width] = [torch.empty(rows, width), torch.empty(rows, width)]
        pair.reverse()
        return pair[0]


class Perceptron:
    """For float32 on the CPU. It can be differentiated once."""

    def __init__(self, layers: Sequence[nn.Linear], product: Product, scratch: Scratch) -> None:
        self.weights = [layer.weight for layer in layers]
        self.biases = [layer.bias for layer in layers]
        self._product, self._scratch = product, scratch

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 2:
            return self(inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)
        if torch.is_grad_enabled() and any(each.requires_grad for each in (inputs, *self.weights, *self.biases)):
            return _Differentiated.apply(self, inputs, *self.weights, *self.biases)
        return self.forward(inputs, None)

    def forward(self, inputs: Tensor, kept: list[list[Tensor]] | None) -> Tensor:
        outputs = []
        hidden = [(weight.t(), bias) for weight, bias in zip(self.weights[:-1], self.biases, strict=False)]
        for values in _tiles(inputs):
            seen = [values]
            for weight, bias in hidden:
                out = self._scratch.next(values.shape[0], bias.shape[0]) if kept is None else None
                values = self._product(values, weight, out)
                seen.append(values.add_(bias).relu_())
            outputs.append(nn.functional.linear(values, self.weights[-1], self.biases[-1]))
            if kept is not None:
                kept.append(seen)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def backward(self, kept: list[list[Tensor]], grads: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of the inputs, the weights and the biases, where `needed` asks for them."""
        count, product = len(self.weights), self._product
        found: list[Any] = [None] * len(needed)
        for_inputs = []
        for seen, grad in zip(kept, _tiles(grads), strict=True):
            for layer in reversed(range(count)):
                of_weight, of_bias, below = 1 + layer, 1 + count + layer, seen[layer]
                if needed[of_weight]:
                    total = found[of_weight]
                    found[of_weight] = (
                        product(grad.t(), below) if total is None else product.add_to(total, grad.t(), below)
                    )
                if needed[of_bias]:
                    found[of_bias] = grad.sum(0) if found[of_bias] is None else found[of_bias].add_(grad.sum(0))
                if layer:
                    out, weight = self._scratch.next(*below.shape), self.weights[layer]
                    grad = torch.mul(grad, weight, out=out) if grad.shape[1] == 1 else product(grad, weight, out)
                    _through_relu(grad, below, 0, grad_input=grad)
                elif needed[0]:
                    for_inputs.append(grad.mm(self.weights[0]))
        found[0] = torch.cat(for_inputs) if for_inputs else None
        return found


_through_relu = torch.ops.aten.threshold_backward.grad_input


def _tiles(values: Tensor) -> Sequence[Tensor]:
    return (values,) if values.shape[0] <= _TILE_ROWS else values.split(_TILE_ROWS)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: Perceptron, inputs: Tensor, *_: Tensor) -> Tensor:
        ctx.network, ctx.kept = network, []
        return network.forward(inputs.detach(), ctx.kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.network.backward(ctx.kept, grad, ctx.needs_input_grad[1:])
