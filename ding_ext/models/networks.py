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


class RandomFeatures:
    """A constant, the inputs, and random Fourier features of them (Rahimi and Recht, 2007), for linear fits.

    The inputs are groups of columns with these sizes, and each group gets a variance of 1 over the `sample`.
    """

    def __init__(self, sample: Tensor, groups: Sequence[int], count: int) -> None:
        self._mean = sample.mean(0)
        variances = sample.var(0, correction=0).split(list(groups))
        self._scale = torch.cat([each.sum().clamp(min=1e-12).rsqrt().expand(len(each)) for each in variances])
        self._scale = self._scale.where(self._scale < 1e6, 1)
        noise = torch.Generator().manual_seed(0)
        self._directions = torch.randn(sample.shape[1], count, generator=noise) * torch.logspace(-1, 1, count, 2)
        self._phases = 2 * math.pi * torch.rand(count, generator=noise)

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = (inputs - self._mean) * self._scale
        waves = torch.addmm(self._phases, inputs, self._directions).cos_().mul_(math.sqrt(2 / len(self._phases)))
        return torch.cat([inputs.new_ones(len(inputs), 1), inputs, waves], 1)
