"""Ensembles of small networks, evaluated side by side."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class EnsembleLinear(nn.Module):
    def __init__(self, members: int, inputs: int, outputs: int, gain: float = 1.0, bias_std: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) * gain / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.randn(members, 1, outputs) * bias_std)

    def forward(self, inputs: Tensor) -> Tensor:
        """(members, B, outputs), from (B, inputs) or from (members, B, inputs)."""
        return torch.baddbmm(self.bias, inputs.expand(len(self.bias), -1, -1), self.weight)


def ensemble(members: int, sizes: Sequence[int]) -> nn.Sequential:
    hidden = [layer for pair in pairwise(sizes[:-1]) for layer in (EnsembleLinear(members, *pair), nn.SiLU())]
    return nn.Sequential(*hidden, EnsembleLinear(members, sizes[-2], sizes[-1], gain=0.1))


def bounded_log_std(outputs: Tensor) -> Tensor:
    return 7 * (outputs + 1).sigmoid() - 6
