"""Networks that several algorithms share."""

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


@torch.no_grad()
def update_average(averaged: nn.Module, model: nn.Module, age: Tensor, least_rate: float) -> None:
    """Update a moving average of the weights, and count that in `age`. Early on it spans the last tenth of the run."""
    rate = (10 / age.add_(1)).clamp(min=least_rate).clamp(max=1)
    for average, weight in zip(averaged.parameters(), model.parameters(), strict=True):
        average.lerp_(weight, rate)
    for layer, source in zip(averaged.modules(), model.modules(), strict=True):
        if getattr(source, "track_running_stats", False):
            torch._foreach_copy_([*layer.buffers()], [*source.buffers()])
