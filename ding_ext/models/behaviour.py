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
from ding_ext.spec.actions import Actions, MixedActions
from ding_ext.upload import send

_COMPONENTS, _LINEAR_SAMPLE = 4, 20_000


class Labels(nn.Module):
    """(B,) indices, with a softmax."""

    label_counts = ()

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

    label_counts = ()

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


class Mixed(nn.Module):
    """(B, parts) actions as a log stores them. Each component of a mixture has a softmax for each part with labels and
    a Gaussian for each number, so that the parts depend on one another through the component.
    """

    def __init__(self, actions: MixedActions) -> None:
        super().__init__()
        self._actions, self._labels = actions, sum(actions.label_counts)
        #: The widths of the one-hots with which an encoded action begins. The other kinds have no such parts.
        self.label_counts = actions.label_counts
        self._components = min(2 + math.prod(actions.label_counts), 2 * _COMPONENTS)
        self.log_scale = actions.log_volume
        self.inputs = actions.width
        self.outputs = self._components * (1 + 2 * self.inputs - self._labels)

    def encode(self, action: Tensor) -> Tensor:
        return self._actions.encode(action)

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        """With the numbers' density as `Numbers` has it."""
        (logits, labels, mean, log_std), encoded = self._mixture(outputs), self.encode(action)[:, None]
        errors = (encoded[..., self._labels :] - mean) / log_std.exp()
        of_numbers = -(errors.square() / 2 + log_std + math.log(2 * math.pi) / 2).sum(2)
        of_labels = (encoded[..., : self._labels] * labels).sum(2)
        return (logits.log_softmax(1) + of_labels + of_numbers).logsumexp(1)

    def mean(self, outputs: Tensor) -> Tensor:
        logits, labels, mean, _ = self._mixture(outputs)
        return (logits.softmax(1)[..., None] * torch.cat([labels.exp(), mean.clamp(-1, 1)], 2)).sum(1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: torch.Generator) -> Tensor:
        logits, labels, mean, log_std = self._mixture(outputs.cpu())
        first, *others = labels.split(self._actions.label_counts, 2)
        first = first if mask is None else first.masked_fill(~mask[:, None], -1e9)
        weights = (logits + first.logsumexp(2)).softmax(1)
        chosen = torch.arange(len(mean)), torch.multinomial(weights, 1, generator=noise)[:, 0]
        one_hots = [
            functional.one_hot(torch.multinomial(part[chosen].softmax(1), 1, generator=noise)[:, 0], part.shape[2])
            for part in (first, *others)
        ]
        numbers = torch.normal(mean[chosen], log_std[chosen].exp(), generator=noise).clamp(-1, 1)
        return self._actions.decode(torch.cat([*one_hots, numbers], 1))

    def _mixture(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The components' logits, their labels' log probabilities, and their numbers' means and log deviations."""
        parts, centre, unit = outputs[:, None].split([self.outputs, self.inputs, self.inputs], 2)
        centre, unit, numbers = centre[..., self._labels :], unit[..., self._labels :], self.inputs - self._labels
        widths = [1, *self._actions.label_counts, numbers, numbers]
        logits, *labels, mean, log_std = parts.reshape(len(outputs), self._components, -1).split(widths, 2)
        # The components start apart: each leans to another label, and to other numbers.
        places = torch.arange(self._components, device=outputs.device)
        leanings = (2 * functional.one_hot(places % each.shape[2], each.shape[2]) for each in labels)
        labels = [(each + leaning).log_softmax(2) for each, leaning in zip(labels, leanings, strict=True)]
        mean = centre + unit * (mean + (2 * places / (self._components - 1) - 1)[:, None])
        return logits[..., 0], torch.cat(labels, 2), mean, bounded_log_std(log_std).clamp(min=-4) + unit.log()


ActionKind: TypeAlias = Labels | Numbers | Mixed


def action_kind(actions: Actions, logged: Tensor, labels: int) -> ActionKind:
    """For `logged` actions as a log stores them, which are of that many discrete ones, or 0."""
    return Mixed(actions) if isinstance(actions, MixedActions) else Labels(labels) if labels else Numbers(logged)


class BehaviourPolicy(nn.Module):
    def __init__(self, inputs: int, actions: ActionKind, width: int, encoder: nn.Module | None = None) -> None:
        """`encoder` turns a state into that many inputs. With none, the state is the inputs."""
        super().__init__()
        self.actions = actions
        self.encoder = encoder or nn.Identity()
        self.network = ensemble(1, [inputs, width, width, actions.outputs])
        self.linear = LinearPart(1, inputs, actions.inputs) if not isinstance(actions, Labels) else None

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
