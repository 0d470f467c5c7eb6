"""The algorithms as one writes them in a single file of PyTorch, and their matrix products alone."""

import copy
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from synthetic import ACTIONS, BATCH, OBS
from torch import nn
from torch.nn.functional import mse_loss

Update = Callable[[], None]
WIDTH = 256


def mlp(inputs: int, outputs: int, layer_norm: bool = False) -> nn.Sequential:
    hidden = [[nn.Linear(size, WIDTH), nn.ReLU(), *[nn.LayerNorm(WIDTH)] * layer_norm] for size in (inputs, WIDTH)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(WIDTH, outputs))


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module) -> None:
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, 0.005)


class Loop:
    def __init__(self, columns: dict, stochastic: bool, layer_norm: bool) -> None:
        self.data = [
            torch.from_numpy(columns[name]).float() for name in ("obs", "action", "reward", "next_obs", "terminated")
        ]
        self.actor, self.value = mlp(OBS, ACTIONS * (1 + stochastic)), mlp(OBS, 1)
        self.critics = nn.ModuleList(mlp(OBS + ACTIONS, 1, layer_norm) for _ in range(2))
        self.old_actor, self.old_critics = copy.deepcopy(self.actor), copy.deepcopy(self.critics)
        nets = (self.actor, self.critics, self.value)
        self.for_actor, self.for_critics, self.for_value = (torch.optim.Adam(net.parameters(), 3e-4) for net in nets)
        self.is_actors_turn = True

    def batch(self) -> list[torch.Tensor]:
        rows = torch.randint(len(self.data[0]), (BATCH,))
        return [column[rows] for column in self.data]

    def q(self, critics: nn.ModuleList, obs: torch.Tensor, action: torch.Tensor) -> list[torch.Tensor]:
        return [critic(torch.cat([obs, action], -1)).squeeze(-1) for critic in critics]

    def sample(self, obs: torch.Tensor, *copies: int) -> tuple[torch.Tensor, torch.Tensor]:
        mean, log_std = self.actor(obs).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
        raw = normal.rsample(copies)
        return raw.tanh(), (normal.log_prob(raw) - (1 - raw.tanh() ** 2 + 1e-6).log()).sum(-1)

    def bc(self) -> None:
        obs, action, *_ = self.batch()
        descend(self.for_actor, mse_loss(self.actor(obs).tanh(), action))

    def td3_bc(self, critics_for_actor: int = 1) -> None:
        obs, action, reward, next_obs, done = self.batch()
        with torch.no_grad():
            noisy = (self.old_actor(next_obs).tanh() + (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)).clamp(-1, 1)
            target = reward + 0.99 * (1 - done) * torch.min(*self.q(self.old_critics, next_obs, noisy))
        descend(self.for_critics, sum(mse_loss(q, target) for q in self.q(self.critics, obs, action)))
        self.is_actors_turn = not self.is_actors_turn
        if self.is_actors_turn:
            chosen = self.actor(obs).tanh()
            q = torch.stack(self.q(list(self.critics)[:critics_for_actor], obs, chosen)).amin(0)
            descend(self.for_actor, mse_loss(chosen, action) - 2.5 * q.mean() / q.abs().mean().detach())
            follow(self.old_actor, self.actor)
            follow(self.old_critics, self.critics)

    def rebrac(self) -> None:
        """Its networks and passes, without the penalty in the target."""
        self.td3_bc(critics_for_actor=2)

    def cql(self) -> None:
        obs, action, reward, next_obs, done = self.batch()
        with torch.no_grad():
            target = reward + 0.99 * (1 - done) * torch.min(
                *self.q(self.old_critics, next_obs, self.sample(next_obs)[0])
            )
            uniform = torch.rand(10, BATCH, ACTIONS) * 2 - 1, torch.full((10, BATCH), ACTIONS * math.log(0.5))
            others, log_density = map(
                torch.cat, zip(uniform, self.sample(obs, 10), self.sample(next_obs, 10), strict=True)
            )
        pairs = zip(
            self.q(self.critics, obs, action), self.q(self.critics, obs.expand(30, -1, -1), others), strict=True
        )
        losses = [mse_loss(q, target) + 5 * ((wide - log_density).logsumexp(0) - q).mean() for q, wide in pairs]
        descend(self.for_critics, sum(losses))
        chosen, log_prob = self.sample(obs)
        descend(self.for_actor, (0.2 * log_prob - torch.min(*self.q(self.critics, obs, chosen))).mean())
        follow(self.old_critics, self.critics)

    def iql(self) -> None:
        obs, action, reward, next_obs, done = self.batch()
        with torch.no_grad():
            logged = torch.min(*self.q(self.old_critics, obs, action))
            target = reward + 0.99 * (1 - done) * self.value(next_obs).squeeze(-1)
        advantage = logged - self.value(obs).squeeze(-1)
        descend(self.for_value, ((0.7 - (advantage < 0).float()).abs() * advantage**2).mean())
        descend(self.for_critics, sum(mse_loss(q, target) for q in self.q(self.critics, obs, action)))
        weight = (3 * advantage.detach()).exp().clamp(max=100)
        descend(self.for_actor, (weight * (self.actor(obs).tanh() - action).square().sum(-1)).mean())
        follow(self.old_critics, self.critics)


def plain_update(kind: str, columns: dict, compiled: bool = False) -> Update:
    update = getattr(Loop(columns, stochastic=kind == "cql", layer_norm=kind == "rebrac"), kind)
    if compiled:
        torch.compiler.reset()  # or the functions that the algorithms share would reach the limit on recompiling
        update = torch.compile(update, dynamic=False)
    for _ in range(4):
        update()
    return update


#: The 256 x 256 x 256 products that an update cannot do without: one for a pass forward, and two more back to the
#: weights, or one back to the input alone. TD3+BC's actor counts half; CQL's critics see 31 actions for each state.
PRODUCTS = {
    "bc": 3,
    "td3_bc": 3 + 2 * 3 + (3 + 2) / 2,
    "rebrac": 3 + 2 * 3 + (3 + 2 * 2) / 2,
    "iql": 2 + 1 + 4 * 3,
    "awac": 1 + 2 + 2 + 3 * 3,
    "cql": 2 + 2 + 2 * 31 * 3 + 3 + 2 * 2,
}


def products() -> list[Update]:
    """One dense fp32 product by each backend: torch's default, oneDNN, numpy's OpenBLAS and our C kernel."""
    from ding_ext.training.speed import native

    left, right, out = torch.randn(3, BATCH, WIDTH)
    backends = [
        partial(torch.mm, left, right.t(), out=out),
        partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], ""),
        partial(np.matmul, left.numpy(), right.numpy().T, out=out.numpy()),
    ]
    return backends + ([native.BINDERS[native.matmul](left, right.t(), None, out)] if native.library() else [])
