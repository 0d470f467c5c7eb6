"""A linear layer and layer norm on our C kernels, with their gradients."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ding_ext.training.speed import native

#: With fewer inputs, the weights' gradient is made transposed, so that its rows fill whole vectors.
_NARROW = 64


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    fits = inputs.shape[-1:] == weight.shape[1:] and (bias is None or _is_row(bias, weight.shape[0]))
    if not fits or not native.suits(inputs, weight, bias):
        return functional.linear(inputs, weight, bias)
    if inputs.ndim == 2:
        return _Linear.apply(inputs, weight, bias)
    return _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias).view(*inputs.shape[:-1], -1)


def layer_norm(layer: nn.LayerNorm, input: Tensor) -> Tensor:
    fits = input.ndim and all(
        each is not None and _is_row(each, input.shape[-1]) for each in (layer.weight, layer.bias)
    )
    if not fits or not native.suits(input, layer.weight, layer.bias):
        return nn.LayerNorm.forward(layer, input)
    rows = input.contiguous().view(-1, input.shape[-1])
    return _LayerNorm.apply(rows, layer.weight, layer.bias, float(layer.eps)).view(input.shape)


def _is_row(values: Tensor, size: int) -> bool:
    return values.shape == (size,) and values.is_contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return native.matmul(inputs, weight.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient is the left operand, as its zeros are skipped. The inputs' comes last, next to the ReLU's."""
        (inputs, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        to_bias = None
        if needed[2]:
            plain = native.suits(grad) and grad.is_contiguous() and not torch.is_grad_enabled()
            to_bias = native.column_sums(grad) if plain else grad.sum(0)
        to_weight = None
        if needed[1] and weight.shape[1] < min(weight.shape[0], _NARROW):
            to_weight = linear(inputs.t(), grad.t(), None).t().contiguous()
        elif needed[1]:
            to_weight = linear(grad.t(), inputs.t(), None)
        return linear(grad, weight.t(), None) if needed[0] else None, to_weight, to_bias


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        outputs, moments = native.layer_norm(inputs, weight, bias, epsilon)
        ctx.save_for_backward(inputs, weight, bias, moments)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, moments = ctx.saved_tensors
        if native.suits(grad) and not torch.is_grad_enabled():
            return *native.layer_norm_backward(grad.contiguous(), inputs, weight, moments), None
        mean, scale = (each[:, None].contiguous() for each in moments.unbind(1))  # torch's has a gradient of its own
        backward = torch.ops.aten.native_layer_norm_backward
        return *backward(grad, inputs, weight.shape, mean, scale, weight, bias, [True] * 3), None
