"""An actor for actions of labels and numbers, in the policy's units: each part's one-hot, then the numbers.

It chooses the labelled parts in turn, so its size grows with their labels and not with their combinations. Each choice
shifts the last hidden layer, as in NADE (Larochelle and Murray, 2011). Later parts and the numbers thus depend on it.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

_FORBIDDEN = -1e9


class MixedActor(nn.Module):
    def __init__(self, obs_size: int, hidden_sizes: Sequence[int], label_counts: Sequence[int], width: int) -> None:
        """`width` is that of a whole action."""
        super().__init__()
        sizes = [obs_size, *(hidden_sizes or [obs_size])]
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        #: The width of all the one-hots.
        self.labels = sum(label_counts)
        self._spans = [slice(*pair) for pair in pairwise([0, *accumulate(label_counts)])]
        self.trunk = nn.Sequential(*layers[:-1])
        self.logits = nn.ModuleList(nn.Linear(sizes[-1], count) for count in label_counts)
        # The last part needs no shift if no number follows it.
        shifting = label_counts if width > self.labels else label_counts[:-1]
        self.shifts = nn.ModuleList(nn.Linear(count, sizes[-1], bias=False) for count in shifting)
        self.means = nn.Linear(sizes[-1], width - self.labels) if width > self.labels else None
        self.log_std = nn.Parameter(torch.zeros(width - self.labels)) if width > self.labels else None

    def forward(
        self, obs: Tensor, mask: Tensor | None = None, given: Tensor | None = None, draws: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return (..., width) actions with the mean numbers, and the (..., labels) log probability of every label.

        The labels are those of the `given` actions, or else drawn, or else the likeliest. `mask` is for the first part.
        """
        hidden, action, log_probs = self.trunk(obs), [], []
        for place, (head, span) in enumerate(zip(self.logits, self._spans, strict=True)):
            logits = head(hidden.relu())
            if mask is not None and not place:
                logits = logits.masked_fill(mask == 0, _FORBIDDEN)
            log_probs.append(logits.log_softmax(-1))
            action.append(chosen_label(logits.detach(), draws) if given is None else given[..., span])
            if place < len(self.shifts):
                hidden = hidden + self.shifts[place](action[-1])
        if self.means is not None:
            action.append(self.means(hidden.relu()).tanh())
        return torch.cat(action, -1), torch.cat(log_probs, -1)

    def std(self) -> Tensor:
        """(numbers,) the same in all states."""
        return next(self.parameters()).new_zeros(0) if self.log_std is None else self.log_std.clamp(-5, 2).exp()

    def log_likelihood(self, obs: Tensor, action: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B,) of logged actions, which count as allowed whatever the mask says."""
        mean, log_probs = self(obs, None if mask is None else mask + action[:, self._spans[0]], action)
        of_labels = (action[:, : self.labels] * log_probs).sum(1)
        if self.means is None:
            return of_labels
        std = self.std()
        distance = (action - mean)[:, self.labels :] / std
        return of_labels - (distance.square() / 2 + std.log() + math.log(2 * math.pi) / 2).sum(1)


def chosen_label(logits: Tensor, draws: bool = False) -> Tensor:
    """A one-hot. The highest logit under Gumbel noise is a draw."""
    scores = logits - (-torch.rand_like(logits).clamp(min=1e-20).log()).log() if draws else logits
    return torch.zeros_like(logits).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)
