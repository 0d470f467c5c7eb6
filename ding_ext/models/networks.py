"""Ensembles of small networks, evaluated side by side."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn

_RIDGES = [10.0**power for power in range(-3, 6)]
_LEAST_LEFT = 0.01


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


class LinearPart(nn.Module):
    """A ridge regression that a network builds on, for each member of an ensemble. Until it is fitted it gives 0.

    Most plants and controllers are nearly linear. Least squares finds an effect that shows only in a small dither,
    which gradient steps would take very long to resolve, and it holds beyond the logged range.
    """

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.zeros(members, inputs, outputs))
        self.bias = nn.Buffer(torch.zeros(members, 1, outputs))
        #: The standard deviation of what is left of each output.
        self.left = nn.Buffer(torch.ones(outputs))

    def fit(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> None:
        """`weights` are (members, N), and the `targets` have a spread of about 1."""
        scale = inputs.std(0).clamp(min=0.1).double()
        for member, own in enumerate(weights.double() + 1e-9):
            model = RidgeCV(_RIDGES, alpha_per_target=True).fit(inputs.double() / scale, targets.double(), own.numpy())
            self.weight[member] = torch.tensor(model.coef_).reshape(targets.shape[1], -1).T / scale[:, None]
            self.bias[member] = torch.tensor(model.intercept_)
        errors = self(inputs.to(self.bias.device)).cpu() - targets
        self.left.copy_(errors.square().mean((0, 1)).sqrt().clamp(min=_LEAST_LEFT))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs.expand(len(self.bias), -1, -1), self.weight)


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
