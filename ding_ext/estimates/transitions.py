"""Episodes as the estimators see them: plain vectors, with what the policy would do at each step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import Processor
from ding_ext.data.episodes.columns import blocks
from ding_ext.data.order import permutation
from ding_ext.spec.spec import MASK, NEXT_MASK
from ding_ext.tree import Tree, leaves

#: Larger logs are sampled by whole episodes, to bound time and memory.
MOST_ROWS, _MOST_PADDED = 200_000, 10_000_000
#: Wider observations are projected down to this many values.
MOST_FEATURES = 512
#: With more discrete actions than this, a policy's choice is kept as draws and not as a probability for each.
MOST_PROBABILITIES = 32
#: From observations as the log has them, masks, and logged actions in the policy's units: a `choice`, and the log
#: probability of those actions.
Target = Callable[[Tree, Tensor | None, Tensor], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Transitions:
    #: (N, features), standardised.
    obs: Tensor
    next_obs: Tensor
    #: (N,) discrete or (N, A) continuous, in the policy's units.
    action: Tensor
    #: (N,) in the log's units.
    reward: Tensor
    done: Tensor
    #: (E,) the rows are in whole episodes of these lengths.
    lengths: Tensor
    #: What the policy does at obs and at next_obs: (N, actions) probabilities, or (N, draws, ...) actions.
    choice: Tensor
    next_choice: Tensor
    #: (N,) of the logged action, in the policy's units: by the policy, and by whoever made the log.
    log_prob: Tensor | None = None
    logged_log_prob: Tensor | None = None

    @property
    def starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    @property
    def timesteps(self) -> Tensor:
        return torch.arange(len(self.obs)) - self.starts.repeat_interleave(self.lengths)

    @property
    def actions(self) -> int:
        """The number of discrete ones, or 0."""
        if self.action.is_floating_point():
            return 0
        if self.choice.is_floating_point():
            return self.choice.shape[1]
        return int(max(each.max() for each in (self.action, self.choice, self.next_choice))) + 1

    def chances(self, rows: Tensor) -> Tensor:
        """(rows, actions) how likely the policy is to take each discrete action."""
        if (choice := self.choice[rows]).is_floating_point():
            return choice
        return torch.zeros(len(choice), self.actions).scatter_add_(
            1, choice, torch.full(choice.shape, 1 / choice.shape[1])
        )

    def counted(self, horizon: int | None) -> Tensor:
        """(N,) whether a row lies within the horizon, with no terminal state before it in its episode."""
        ended = self.done.double().cumsum(0) - self.done
        alive = ended == ended[self.starts].repeat_interleave(self.lengths)
        return alive if horizon is None else alive & (self.timesteps < horizon)

    def to(self, device: torch.device) -> Transitions:
        return Transitions(**{name: each.to(device) for name, each in vars(self).items() if each is not None})

    def padded(self, values: Tensor) -> Tensor:
        """(N,) as (E, T) in float64, with zeros after each episode's end."""
        inside = torch.arange(int(self.lengths.max())) < self.lengths[:, None]
        return torch.zeros(inside.shape, dtype=torch.float64).masked_scatter_(inside, values.double())


class Features:
    """Observations as standardised vectors."""

    def __init__(self, dataset: OfflineDataset, processor: Processor) -> None:
        self._projection: Tensor | None = None
        sample = _flat(processor.batch(dataset[permutation(len(dataset), 0, "features")[:1024]])["obs"])
        self.width = sample.shape[1]
        if self.width > MOST_FEATURES:
            self._projection = torch.randn(self.width, MOST_FEATURES) / math.sqrt(self.width)
            sample = sample @ self._projection
        spread = sample.std(0, correction=0)
        # A rare flag would be blown up by its own small spread.
        self._mean = sample.mean(0)
        self._std = torch.where(spread > 0, torch.maximum(spread, (sample.amax(0) - sample.amin(0)) / 8), 1)

    def __call__(self, obs: Tree) -> Tensor:
        flat = _flat(obs) if self._projection is None else _flat(obs) @ self._projection
        return (flat - self._mean) / self._std


def _flat(obs: Tree) -> Tensor:
    return torch.cat([values.reshape(len(values), -1) for values in leaves(obs).values()], 1)


def greedy_choice(actions: Tensor, logged: Tensor) -> tuple[Tensor, Tensor | None]:
    """What a `Target` gives for a policy that takes these actions for certain."""
    return actions[:, None], None if logged.is_floating_point() else (actions == logged).float().log()


def bounded(dataset: OfflineDataset, seed: int) -> OfflineDataset:
    episodes = dataset.episode_numbers[dataset.original_episodes()]
    episodes = episodes[dataset.log.sizes[episodes] > 0]
    order = permutation(len(episodes), seed, "estimates")
    lengths = dataset.log.sizes[episodes[order]]
    padded = np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)
    count = max(int(((lengths.cumsum() <= MOST_ROWS) & (padded <= _MOST_PADDED)).sum()), 1)
    return replace(dataset, episode_numbers=episodes[np.sort(order[:count])])


def transitions_of(
    dataset: OfflineDataset, processor: Processor, features: Features, target: Target, advance: Callable[[], None]
) -> Transitions:
    parts: dict[str, list[Tensor]] = {}
    for block in blocks(len(dataset), max(4 * features.width, 4096)):
        raw, batch = dataset[block], processor.batch(dataset[block])
        mask, next_mask = (batch.get(name) if processor.spec.mask else None for name in (MASK, NEXT_MASK))
        choice, log_prob = target(raw["obs"], mask, batch["action"])
        found = {name: batch[name] for name in ("action", "reward", "done")}
        found.update({name: features(batch[name]) for name in ("obs", "next_obs")})
        next_choice = target(raw["next_obs"], next_mask, batch["action"])[0]
        found.update(choice=choice, next_choice=next_choice, log_prob=log_prob)
        if "action_logp" in batch:
            found["logged_log_prob"] = batch["action_logp"] + processor.log_volume
        for name, values in found.items():
            if values is not None:
                parts.setdefault(name, []).append(values)
        advance()
    lengths = torch.tensor(dataset.episode_lengths, dtype=torch.int64)
    return Transitions(lengths=lengths, **{name: torch.cat(each) for name, each in parts.items()})
