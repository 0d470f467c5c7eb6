"""A model of the logging policy, and the kinds of action that models read and predict.

A kind of action has `encode`, which gives `inputs` numbers for a network to read; and `log_prob`, `mean` and `sample`,
which take a distribution's parameters from `outputs` numbers that a network gives. Actions are in the log's units.
"""

import math
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from ding_ext.models.fitting import Advance, fit_rows
from ding_ext.models.networks import LinearPart, bounded_log_std, ensemble
from ding_ext.upload import send

_COMPONENTS, _LINEAR_SAMPLE = 4, 20_000


class Labels(nn.Module):
    """(B,) indices, with a softmax."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.inputs = self.outputs = count
        self.log_scale = 0.0

    def encode(self, action: Tensor) -> Tensor:
        return action.new_zeros(*action.shape, self.inputs, dtype=torch.float32).scatter_(-1, action[..., None], 1)

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        return -functional.cross_entropy(outputs, action, reduction="none")

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: torch.Generator) -> Tensor:
        logits = outputs.cpu() if mask is None else outputs.cpu().masked_fill(~mask, -1e9)
        return torch.multinomial(logits.softmax(1), 1, generator=noise)[:, 0]


class Numbers(nn.Module):
    """(B, size) numbers, with a mixture of Gaussians. Networks see the logged range as [-1, 1]."""

    def __init__(self, logged: Tensor) -> None:
        super().__init__()
        low, high = logged.aminmax(dim=0)
        self.centre = nn.Buffer((high + low) / 2)
        self.half_range = nn.Buffer((high - low) / 2)
        self.divisor = nn.Buffer(self.half_range.where(high > low, 1))
        self.log_scale = float(self.divisor.log().sum())
        self.inputs = logged.shape[1]
        self.outputs = _COMPONENTS * (1 + 2 * self.inputs)

    def encode(self, action: Tensor) -> Tensor:
        return (action - self.centre) / self.divisor

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        """Of the encoded action, so that a loss does not depend on units. The logged one's is `log_scale` less."""
        logits, mean, log_std = self._mixture(outputs)
        errors = (self.encode(action)[:, None] - mean) / log_std.exp()
        log_densities = -(errors.square() / 2 + log_std + math.log(2 * math.pi) / 2).sum(2)
        return (logits.log_softmax(1) + log_densities).logsumexp(1)

    def mean(self, outputs: Tensor) -> Tensor:
        logits, mean, _ = self._mixture(outputs)
        return (logits.softmax(1)[..., None] * mean.clamp(-1, 1)).sum(1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: torch.Generator) -> Tensor:
        logits, mean, log_std = self._mixture(outputs.cpu())
        chosen = torch.arange(len(mean)), torch.multinomial(logits.softmax(1), 1, generator=noise)[:, 0]
        drawn = torch.normal(mean[chosen], log_std[chosen].exp(), generator=noise).clamp(-1, 1)
        return drawn * self.half_range.cpu() + self.centre.cpu()

    def _mixture(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """After a network's outputs come a centre and a unit for each number."""
        parts, centre, unit = outputs[:, None].split([self.outputs, self.inputs, self.inputs], 2)
        parts = parts.reshape(len(outputs), _COMPONENTS, -1)
        mean, log_std = parts[..., 1:].chunk(2, 2)
        offsets = torch.linspace(-1, 1, _COMPONENTS, device=outputs.device)[:, None]  # so that they start apart
        return parts[..., 0], centre + unit * (mean + offsets), bounded_log_std(log_std).clamp(min=-4) + unit.log()


ActionKind: TypeAlias = Labels | Numbers


class BehaviourPolicy(nn.Module):
    def __init__(self, inputs: int, actions: ActionKind, width: int, encoder: nn.Module | None = None) -> None:
        """`encoder` turns a state into that many inputs. With none, the state is the inputs."""
        super().__init__()
        self.actions = actions
        self.encoder = encoder or nn.Identity()
        self.network = ensemble(1, [inputs, width, width, actions.outputs])
        self.linear = LinearPart(1, inputs, actions.inputs) if isinstance(actions, Numbers) else None

    def fit(self, state: Tensor, action: Tensor, weights: Tensor | None, updates: int, advance: Advance) -> None:
        if self.linear is not None and len(state) > 2:
            rows, device = torch.randperm(len(state))[:_LINEAR_SAMPLE], self.linear.bias.device
            inputs, targets = self.encoder(send(state[rows], device)), self.actions.encode(send(action[rows], device))
            self.linear.fit(
                inputs.cpu(), targets.cpu(), (torch.ones(len(state)) if weights is None else weights)[None, rows]
            )
        fit_rows(self, [state, action], updates, advance, weights)

    def forward(self, state: Tensor) -> Tensor:
        inputs = self.encoder(state)
        outputs = self.network(inputs)[0]
        if self.linear is None:
            return outputs
        return torch.cat([outputs, self.linear(inputs)[0], self.linear.left.expand(len(inputs), -1)], 1)

    def loss(self, state: Tensor, action: Tensor) -> Tensor:
        return -self.actions.log_prob(self(state), action)

    @torch.no_grad()
    def log_prob(self, state: Tensor, action: Tensor) -> Tensor:
        """(B,) in the units of the actions that it was fitted to."""
        return -self.loss(state, action) - self.actions.log_scale

    @torch.no_grad()
    def mean(self, state: Tensor) -> Tensor:
        """Of the encoded action."""
        return self.actions.mean(self(state))

    @torch.no_grad()
    def sample(self, state: Tensor, mask: Tensor | None, noise: torch.Generator) -> Tensor:
        return self.actions.sample(self(state), mask, noise)
