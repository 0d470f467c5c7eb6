"""Networks that several algorithms share."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(*sizes: int, layer_norm: bool = False) -> nn.Sequential:
    """Linear layers of these sizes. Each but the last is followed by ReLU, and then by layer norm if asked."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        if layer_norm:
            layers.append(nn.LayerNorm(outputs))
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


class TwinCritic(nn.Module):
    def __init__(self, *sizes: int, layer_norm: bool = False) -> None:
        super().__init__()
        self.first, self.second = (mlp(*sizes, 1, layer_norm=layer_norm) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> list[Tensor]:
        """Two of (B,)."""
        inputs = torch.cat([obs, action], dim=1)
        return [self.first(inputs).squeeze(1), self.second(inputs).squeeze(1)]
