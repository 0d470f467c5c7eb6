"""What the logging policy did: how likely its actions were, and where it has no actions like the policy's."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ding_ext.estimates.transitions import Transitions
from ding_ext.upload import send

_STEPS, _BATCH, _RATE, _WIDTH = 1500, 256, 3e-3, 64
_PROBES, _POOL, _NEIGHBOURS, _BLOCK = 500, 20_000, 30, 4096
#: In the policy's units, where actions span 2: a difference this small is never held against it.
_NEAR = 0.1


def fitted_log_prob(fit_on: Transitions, data: Transitions) -> Tensor:
    """(N,) for the actions of `data`, from a softmax or Gaussian model. It draws from torch's global generator."""
    discrete = not data.action.is_floating_point()
    outputs = max(data.actions, fit_on.actions) if discrete else 2 * data.action.shape[1]
    hidden = nn.Linear(data.obs.shape[1], _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()
    network = nn.Sequential(*hidden, nn.Linear(_WIDTH, outputs)).to(data.obs.device)

    def log_prob(obs: Tensor, action: Tensor) -> Tensor:
        if discrete:
            return -nn.functional.cross_entropy(network(obs), action, reduction="none")
        mean, log_std = network(obs).chunk(2, 1)
        return torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), False).log_prob(action).sum(1)

    # A small log gets fewer steps, or the model would learn its actions by heart.
    steps = min(_STEPS, 100 + 20 * len(fit_on.obs) // _BATCH)
    optimizer = torch.optim.Adam(network.parameters(), _RATE, fused=True)
    with torch.enable_grad():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _RATE * (1 - step / steps)
            rows = send(torch.randint(len(fit_on.obs), (_BATCH,)), data.obs.device)
            optimizer.zero_grad()
            (-log_prob(fit_on.obs[rows], fit_on.action[rows]).mean()).backward()
            optimizer.step()
    with torch.no_grad():
        return torch.cat(list(map(log_prob, data.obs.split(_BLOCK), data.action.split(_BLOCK))))


def share_outside(data: Transitions) -> float:
    """The share of states in which the policy does what the log never does in the most similar states.

    Logged actions are put to the same test, and what they fail is taken off: a sparse log is not the policy's fault.
    """
    pool = torch.randperm(len(data.obs))[:_POOL]
    probes = pool[:_PROBES]
    if len(pool) < 2:
        return 0.0
    distances = torch.cdist(data.obs[probes], data.obs[pool]).fill_diagonal_(torch.inf)
    nearby = data.action[pool[distances.topk(min(_NEIGHBOURS, len(pool) - 1), largest=False).indices]]
    if not data.action.is_floating_point():
        unseen = torch.ones_like(chances := data.chances(probes)).scatter_(1, nearby, 0)
        own, logged = (unseen * chances).sum(1), unseen.gather(1, data.action[probes, None])
        return max(float(own.mean() - logged.mean()), 0)
    own, logged = (
        (actions[:, None] - nearby).square().mean(2).sqrt().amin(1)
        for actions in (data.choice[probes, 0], data.action[probes])
    )
    far = max(float(logged.quantile(0.95)), _NEAR)
    return max(float((own > far).float().mean() - (logged > far).float().mean()), 0)
