"""Several small networks side by side, and how they are fitted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

_RATE, _DECAY, _WARM_UP, _CHECKS = 2.5e-2, 0.01, 0.02, 10
#: As shares of the steps: how far back the average reaches, and how long a fit goes on with no better held-out loss.
_AVERAGED, _PATIENCE = 0.05, 0.4
#: The fit with the least held-out loss understates what actions do. So a later one may be this much worse.
_NEARLY = 0.05


class Ensemble:
    """It draws from torch's global generator on the CPU, and so starts the same on any device."""

    def __init__(self, members: int, sizes: Sequence[int], device: torch.device) -> None:
        weights = [torch.randn(members, *pair) / math.sqrt(pair[0]) for pair in pairwise(sizes)]
        weights[-1] /= 10
        self.weights = [each.to(device) for each in weights]
        self.biases = [torch.zeros(members, 1, size, device=device) for size in sizes[1:]]

    def __call__(self, inputs: Tensor) -> Tensor:
        """(members, B, outputs), from (B, inputs) or from each member's own."""
        values = inputs.expand(len(self.weights[0]), -1, -1)
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            values = functional.silu(torch.baddbmm(bias, values, weight))
        return torch.baddbmm(self.biases[-1], values, self.weights[-1])


def bounded_log_std(outputs: Tensor) -> Tensor:
    return 7 * (outputs + 1).sigmoid() - 6


class _Soap:
    """Adam in the eigenbasis of the gradients' two covariances (Vyas and others, 2024), for (members, in, out)."""

    _BETA, _BETA_2, _REFRESH = 0.9, 0.99, 40

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._steps = weight, 0
        self._mean, self._square = torch.zeros_like(weight), torch.zeros_like(weight)
        self._bases = [torch.eye(size, device=weight.device).repeat(len(weight), 1, 1) for size in weight.shape[1:]]
        self._covariances = [torch.zeros_like(basis) for basis in self._bases]

    def step(self, gradient: Tensor, rate: float) -> None:
        self._steps += 1
        left, right = self._bases
        turned = left.mT @ gradient @ right
        self._mean.lerp_(turned, 1 - self._BETA)
        self._square.lerp_(turned.square_(), 1 - self._BETA_2)
        size = rate * math.sqrt(1 - self._BETA_2**self._steps) / (1 - self._BETA**self._steps)
        self._weight.baddbmm_(
            left, (self._mean / self._square.sqrt().add_(1e-12)) @ right.mT, beta=1 - rate * _DECAY, alpha=-size
        )
        if self._steps % 4 == 0:
            self._covariances[0].baddbmm_(gradient, gradient.mT, beta=0.95)
            self._covariances[1].baddbmm_(gradient.mT, gradient, beta=0.95)
        if self._steps % self._REFRESH == 0:
            self._turn()

    def _turn(self) -> None:
        """One step of the power method. The moments go over into the new basis."""
        new = []
        for covariance, basis in zip(self._covariances, self._bases, strict=True):
            scale = covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-30
            product = covariance / scale @ basis + 1e-4 * basis
            order = (basis * product).sum(1).argsort(1, descending=True)
            new.append(torch.linalg.qr(product.gather(2, order[:, None].expand_as(product)))[0])
        left, right = new[0].mT @ self._bases[0], self._bases[1].mT @ new[1]
        self._mean, self._square = left @ self._mean @ right, left.square() @ self._square @ right.square()
        self._bases = new


def fit(
    parameters: Sequence[Tensor],
    loss: Callable[[], Tensor],
    held_out_loss: Callable[[], Tensor],
    steps: int,
    advance: Callable[[], None],
) -> None:
    """Leave the parameters at their running average, from the last check at which its held-out loss was near its least.

    The noise in the weights of one step would be a steady drift in a rollout.
    """
    averages, best_step = [each.clone() for each in parameters], steps
    optimizers, best, kept = [_Soap(each) for each in parameters], math.inf, parameters
    for step in range(1, steps + 1):
        advance()
        if step > best_step + _PATIENCE * steps + 1:
            continue
        with torch.enable_grad():
            for each in parameters:
                each.requires_grad_()
            gradients = torch.autograd.grad(loss(), parameters)
        rate = _RATE * min(step / (_WARM_UP * steps), 1 - (step - 1) / steps)
        for each, optimizer, gradient in zip(parameters, optimizers, gradients, strict=True):
            each.requires_grad_(False)
            optimizer.step(gradient, rate)
        torch._foreach_lerp_(averages, list(parameters), max(1 / (_AVERAGED * steps + 1), 4 / (step + 3)))
        if step * _CHECKS // steps > (step - 1) * _CHECKS // steps:
            latest = [each.clone() for each in parameters]
            torch._foreach_copy_(list(parameters), averages)
            if (found := float(held_out_loss())) < best + _NEARLY * abs(best):
                best, kept, best_step = min(found, best), [each.clone() for each in parameters], step
            torch._foreach_copy_(list(parameters), latest)
    for each, values in zip(parameters, kept, strict=True):
        each.copy_(values)
