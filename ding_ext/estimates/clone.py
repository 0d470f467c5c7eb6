"""A model of the policy that wrote a log: a softmax over discrete actions, or a mixture of Gaussians."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ding_ext.estimates.networks import Ensemble, bounded_log_std, fit

_COMPONENTS = 4


class Clone:
    def __init__(self, inputs: int, actions: int, logged: Tensor, width: int, device: torch.device) -> None:
        """`actions` is the number of discrete ones, or 0. It draws from torch's global generator."""
        self._discrete = bool(actions)
        outputs = actions or _COMPONENTS * (1 + 2 * logged.shape[1])
        self._network = Ensemble(1, [inputs, width, width, outputs], device)

    def tensors(self) -> list[Tensor]:
        return [*self._network.weights, *self._network.biases]

    def fit(
        self,
        examples: Callable[[Tensor], tuple[Tensor, Tensor]],
        drawn: Callable[[], Tensor],
        held: Tensor,
        updates: int,
        advance: Callable[[], None],
    ) -> None:
        """`examples` gives the inputs and the logged actions of some rows."""
        fit(
            self.tensors(),
            lambda: self._loss(*examples(drawn())),
            lambda: self._loss(*examples(held)),
            updates,
            advance,
        )

    def draw(self, inputs: Tensor, mask: Tensor | None, noise: torch.Generator) -> Tensor:
        outputs = self._network(inputs)[0].cpu()
        if self._discrete:
            logits = outputs if mask is None else outputs.masked_fill(~mask, -1e9)
            return torch.multinomial(logits.softmax(1), 1, generator=noise)[:, 0]
        logits, mean, log_std = _mixture(outputs)
        chosen = torch.arange(len(mean)), torch.multinomial(logits.softmax(1), 1, generator=noise)[:, 0]
        return (mean[chosen] + log_std[chosen].exp() * torch.randn(mean[chosen].shape, generator=noise)).clamp(-1, 1)

    def _loss(self, inputs: Tensor, action: Tensor) -> Tensor:
        outputs = self._network(inputs)[0]
        if self._discrete:
            return functional.cross_entropy(outputs, action)
        logits, mean, log_std = _mixture(outputs)
        densities = -(((action[:, None] - mean) / log_std.exp()).square() / 2 + log_std).sum(2)
        return -(logits.log_softmax(1) + densities).logsumexp(1).mean()


def _mixture(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    parts = outputs.reshape(len(outputs), _COMPONENTS, -1)
    mean, log_std = parts[..., 1:].chunk(2, 2)
    offsets = torch.linspace(-0.5, 0.5, _COMPONENTS, device=outputs.device)[:, None]  # so that they start apart
    return parts[..., 0], mean + offsets, bounded_log_std(log_std).clamp(min=-4)
