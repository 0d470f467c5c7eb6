"""Runs nested Sequentials as one flat chain, with ReLU in place and no call through nn.Module between layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from ding.model.common.head import EnsembleHead, RegressionHead
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as torch_module

from ding_ext.policy.shadows import Shadows
from ding_ext.policy.speed.perceptron import Perceptron, Scratch
from ding_ext.policy.speed.products import WIDE, best_product

Layer = Callable[[Any], Any]


class Chains:
    """`by_hand` allows Perceptrons, for updates that are known to differentiate their linear layers only once."""

    def __init__(self, bf16: bool, by_hand: bool) -> None:
        self._bf16, self._by_hand = bf16, by_hand and not bf16
        self._product, self._scratch = best_product(), Scratch()

    def shadow(self, module: nn.Module, shadows: Shadows) -> None:
        inner: list[Any] = list(module.children())
        if _is(module, nn.Sequential, RegressionHead) or (self._bf16 and _is(module, nn.Linear)):
            layers = list(_flatten(module))
            shadows.add(module, "forward", _in_turn(self._calls(layers)))
            inner = [layer for layer in layers if isinstance(layer, nn.Module) and not _is(layer, nn.Linear)]
        elif _is(module, EnsembleHead) and (forward := _ensemble(module)) is not None:
            shadows.add(module, "forward", forward)
            inner = []
        for child in inner:
            self.shadow(child, shadows)

    def _calls(self, layers: list[Any]) -> list[Layer]:
        calls: list[Layer] = []
        start = _perceptron_length(layers) if self._by_hand else 0
        if start:
            calls.append(Perceptron(layers[:start:2], self._product, self._scratch))
        reduced = False  # whether the values are in bf16
        for index in range(start, len(layers)):
            layer = layers[index]
            if index and _is(layer, nn.ReLU) and _is(layers[index - 1], nn.Linear):
                calls.append(torch.relu_)
                continue
            reduces = self._bf16 and _is_fp32_linear(layer) and min(layer.weight.shape) >= WIDE
            calls += [torch.Tensor.float] * (reduced and not reduces)
            calls.append(_linear(layer, reduces) if _is(layer, nn.Linear) else layer)
            reduced = reduces
        return calls + [torch.Tensor.float] * reduced


def _is(module: Any, *kinds: type) -> bool:
    """Exactly one of these classes, and nobody is listening to its calls."""
    return (
        type(module) in kinds
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        and not (module._backward_pre_hooks or torch_module._global_forward_hooks)
    )


def _flatten(module: Any) -> Iterator[Layer]:
    if _is(module, nn.Sequential):
        for child in module:
            yield from _flatten(child)
    elif _is(module, RegressionHead):
        yield from _flatten(module.main)
        yield module.last
        yield from [torch.tanh] * bool(module.final_tanh)
        yield _prediction
    else:
        yield module


def _prediction(values: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"pred": values.squeeze(-1) if values.ndim > 1 else values}


def _is_fp32_linear(layer: Any) -> bool:
    return _is(layer, nn.Linear) and layer.weight.dtype == torch.float32


def _perceptron_length(layers: list[Any]) -> int:
    """How many layers at the start go Linear, ReLU, ..., Linear; none unless there are two Linears."""
    end = 0
    for index, layer in enumerate(layers):
        if not (_is(layer, nn.ReLU) if index % 2 else _is_fp32_linear(layer) and layer.bias is not None):
            break
        end = end if index % 2 else index + 1
    return end if end > 1 else 0


def _in_turn(calls: list[Layer]) -> Layer:
    def forward(input: Any) -> Any:
        for call in calls:
            input = call(input)
        return input

    return forward


def _linear(layer: Any, bf16: bool) -> Layer:
    weight, bias = layer.weight, layer.bias
    if not bf16:
        return lambda inputs: functional.linear(inputs, weight, bias)
    return lambda inputs: functional.linear(
        inputs.bfloat16(), weight.bfloat16(), bias if bias is None else bias.bfloat16()
    )


def _ensemble(head: Any) -> Layer | None:
    """EDAC's critics are grouped convolutions of length one, which is a slow way to write batched products."""
    layers: list[Any] = list(_flatten(head.pred))
    if not all(_is(layer, nn.Conv1d, nn.ReLU) for layer in layers):
        return None
    count = layers[0].groups

    def forward(inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        values = inputs.reshape(len(inputs), count, -1).permute(1, 2, 0)  # (critics, features, B)
        for layer in layers:
            if isinstance(layer, nn.ReLU):
                values = values.relu_()
            else:
                weight = layer.weight.view(count, -1, values.shape[1])
                values = torch.baddbmm(layer.bias.view(count, -1, 1), weight, values)
        return {"pred": values.permute(2, 0, 1).flatten(1)}

    return forward
