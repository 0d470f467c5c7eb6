"""The SOAP optimiser (Vyas and others, 2024): Adam in the eigenbasis of the gradients' two covariances."""

import math

import torch
from torch import Tensor

_BETA, _BETA_2, _REFRESH_EVERY = 0.9, 0.99, 40


class Soap:
    """Optimises one parameter of shape (members, inputs, outputs)."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._steps = 0
        self._mean, self._square = torch.zeros_like(weight), torch.zeros_like(weight)
        self._bases = [torch.eye(size, device=weight.device).repeat(len(weight), 1, 1) for size in weight.shape[1:]]
        self._covariances = [torch.zeros_like(basis) for basis in self._bases]

    @torch.no_grad()
    def step(self, gradient: Tensor, rate: float, weight_decay: float) -> None:
        self._steps += 1
        left, right = self._bases
        rotated = left.mT @ gradient @ right
        self._mean.lerp_(rotated, 1 - _BETA)
        self._square.lerp_(rotated.square_(), 1 - _BETA_2)
        size = rate * math.sqrt(1 - _BETA_2**self._steps) / (1 - _BETA**self._steps)
        direction = self._mean / self._square.sqrt().add_(1e-12)
        self._weight.baddbmm_(left, direction @ right.mT, beta=1 - rate * weight_decay, alpha=-size)
        if self._steps % 4 == 0:
            self._covariances[0].baddbmm_(gradient, gradient.mT, beta=0.95)
            self._covariances[1].baddbmm_(gradient.mT, gradient, beta=0.95)
        if self._steps % _REFRESH_EVERY == 0:
            self._refresh_bases()

    def _refresh_bases(self) -> None:
        """One step of the power method. The moments are rotated into the new bases."""
        new = []
        for covariance, basis in zip(self._covariances, self._bases, strict=True):
            scale = covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-30
            product = covariance / scale @ basis + 1e-4 * basis
            order = (basis * product).sum(1).argsort(1, descending=True)
            new.append(torch.linalg.qr(product.gather(2, order[:, None].expand_as(product)))[0])
        left, right = new[0].mT @ self._bases[0], self._bases[1].mT @ new[1]
        self._mean = left @ self._mean @ right
        self._square = left.square() @ self._square @ right.square()
        self._bases = new
