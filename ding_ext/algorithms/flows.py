"""Flow matching (Lipman and others, 2023): a network that carries Gaussian noise to actions along straight lines."""

import math

import torch
from torch import Tensor, nn

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.settings import Setting
from ding_ext.tree import Tree, leaves

FLOW_STEPS = Setting(10, "Euler steps from the noise to an action", at_least=1)
_FREQUENCIES = 4
#: The velocity divides by the time that is left, but by no less than this.
_LEAST_LEFT = 0.1


class Flow(nn.Module):
    """It predicts where the line ends, and the velocity follows from that.

    A velocity would have to pass the noise on exactly, which takes up a small network (Li and He, 2025).
    """

    def __init__(self, obs_size: int, action_size: int, width: int, blocks: int) -> None:
        super().__init__()
        self.first = nn.Linear(obs_size + action_size + 2 * _FREQUENCIES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(blocks)
        )
        self.last = nn.Linear(width, action_size)
        self.frequencies = nn.Buffer(math.pi / 2 * 2.0 ** torch.arange(_FREQUENCIES))

    def forward(self, obs: Tensor, point: Tensor, time: Tensor) -> Tensor:
        angles = time * self.frequencies
        hidden = self.first(torch.cat([obs, point, angles.sin(), angles.cos()], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)

    def errors(self, obs: Tensor, action: Tensor) -> Tensor:
        """(B, size) squared errors of the velocity, at a random time on the line from new noise."""
        time = torch.rand_like(action[:, :1])
        end = self(obs, torch.lerp(torch.randn_like(action), action, time), time)
        return ((end - action) / (1 - time).clamp(min=_LEAST_LEFT)).square()

    def sample(self, obs: Tensor, noise: Tensor, steps: int) -> Tensor:
        point = noise
        for step in range(steps):
            end = self(obs, point, torch.full_like(point[:, :1], step / steps))
            point = point + (end - point) / (steps - step)
        return point.clamp(-1, 1)


class FromNoise(Algorithm):
    """Its action is a function of the observation and of standard normal noise of the action's size."""

    def act(self, obs: Tree) -> Tensor:
        first = next(iter(leaves(obs).values()))
        return self.act_with_noise(obs, torch.randn(first.shape[0], self.cfg.model.action_shape, device=first.device))

    def act_with_noise(self, obs: Tree, noise: Tensor) -> Tensor:
        raise NotImplementedError


class FromNoiseAdapter(Adapter, of=FromNoise):
    algorithm: FromNoise

    def set_up(self) -> None:
        self.noise_size = self.cfg.model.action_shape

    def act_with_noise(self, obs: Tree, noise: Tensor) -> Tensor:
        return self.algorithm.act_with_noise(obs, noise)
