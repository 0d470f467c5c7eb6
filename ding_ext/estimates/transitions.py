"""Episodes as the estimators see them: plain vectors, with what the policy would do at each step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.columns import blocks
from ding_ext.data.order import permutation
from ding_ext.models.fitting import Advance
from ding_ext.models.outliers import standardiser
from ding_ext.spec.actions import MixedActions
from ding_ext.spec.history import HISTORY, NEXT_HISTORY
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK, NEXT_MASK
from ding_ext.tree import Tree, leaves, map_tree, stack_rows

#: Larger logs are sampled by whole episodes, to bound time and memory.
MOST_ROWS, _MOST_PADDED = 200_000, 10_000_000
#: Wider observations are projected down to this many values.
MOST_FEATURES = 512
#: With more discrete actions than this, a policy's choice is kept as draws and not as a probability for each.
MOST_PROBABILITIES = 32
#: The policy to evaluate. From raw observations, histories, masks, and logged actions in the policy's units, it gives
#: a `Transitions.choice` and its log probability of those actions.
Target = Callable[[Tree, Tree, Tensor | None, Tensor], tuple[Tensor, Tensor | None]]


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
    #: (episodes,) the lengths of the episodes, whose rows lie one after another.
    lengths: Tensor
    #: What the policy does at obs and at next_obs: (N, actions) probabilities, or (N, draws, ...) actions.
    choice: Tensor
    next_choice: Tensor
    #: (N,) of the logged action, in the policy's units: under the policy, and under the logging policy.
    log_prob: Tensor | None = None
    logged_log_prob: Tensor | None = None
    #: The values in an observation, before any projection.
    width: int = 0
    #: (episodes,) if they have weights.
    weights: Tensor | None = None
    #: The same as starts, which pieces after a missing step are not.
    start_weights: Tensor | None = None
    #: What a mixed action's one-hots and numbers stand for.
    mixed: MixedActions | None = None

    @property
    def starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    @property
    def row_weights(self) -> Tensor | None:
        return None if self.weights is None else self.weights.float().repeat_interleave(self.lengths)

    @property
    def timesteps(self) -> Tensor:
        return torch.arange(len(self.obs)) - self.starts.repeat_interleave(self.lengths)

    @property
    def actions(self) -> int:
        """The number of discrete actions, or 0."""
        if self.action.is_floating_point():
            return 0
        if self.choice.is_floating_point():
            return self.choice.shape[1]
        return int(max(each.max() for each in (self.action, self.choice, self.next_choice))) + 1

    def chances(self, rows: Tensor) -> Tensor:
        """(rows, actions) how likely the policy is to take each discrete action."""
        if (choice := self.choice[rows]).is_floating_point():
            return choice
        draws = torch.full(choice.shape, 1 / choice.shape[1])
        return torch.zeros(len(choice), self.actions).scatter_add_(1, choice, draws)

    def chance_of_logged(self) -> Tensor:
        """(N,) how likely the policy is to take the logged action; 1 for a continuous one."""
        if self.action.is_floating_point():
            return torch.ones(len(self.action))
        if self.choice.is_floating_point():
            return self.choice.gather(1, self.action[:, None])[:, 0]
        return (self.choice == self.action[:, None]).float().mean(1)

    def counted(self, horizon: int | None) -> Tensor:
        """(N,) whether a row lies within the horizon, with no terminal state before it in its episode."""
        ended = self.done.double().cumsum(0) - self.done
        alive = ended == ended[self.starts].repeat_interleave(self.lengths)
        return alive if horizon is None else alive & (self.timesteps < horizon)

    def to(self, device: torch.device) -> Transitions:
        return Transitions(**map_tree(lambda each: each.to(device) if torch.is_tensor(each) else each, vars(self)))

    def padded(self, values: Tensor) -> Tensor:
        """(N,) as (episodes, steps) in float64, with zeros after each episode's end."""
        inside = torch.arange(int(self.lengths.max())) < self.lengths[:, None]
        return torch.zeros(inside.shape, dtype=torch.float64).masked_scatter_(inside, values.double())


def _flat(obs: Tree) -> Tensor:
    return torch.cat([values.reshape(len(values), -1) for values in leaves(obs).values()], 1)


def greedy_choice(actions: Tensor, logged: Tensor) -> tuple[Tensor, Tensor | None]:
    """What a `Target` gives for a policy that takes these actions for certain."""
    return actions[:, None], None if logged.is_floating_point() else (actions == logged).float().log()


def bounded(dataset: OfflineDataset, seed: int) -> OfflineDataset:
    """A random sample of whole episodes within the limits on rows, with no copies among them."""
    episodes = dataset.episode_numbers[dataset.original_episodes()]
    episodes = episodes[dataset.log.sizes[episodes] > 0]
    order = permutation(len(episodes), seed, "estimates")
    lengths = dataset.log.sizes[episodes[order]]
    padded = np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)
    count = max(int(((lengths.cumsum() <= MOST_ROWS) & (padded <= _MOST_PADDED)).sum()), 1)
    return replace(dataset, episode_numbers=episodes[np.sort(order[:count])])


def transitions_of(
    datasets: Sequence[OfflineDataset], processor: Processor, target: Target, advance: Advance
) -> list[Transitions]:
    """All are standardised by a sample of the last. It draws from torch's global generator."""
    last = datasets[-1]
    sample = _flat(processor.batch(last[permutation(len(last), 0, "features")[:1024]])["obs"])
    width = sample.shape[1]
    projection = torch.randn(width, MOST_FEATURES) / math.sqrt(width) if width > MOST_FEATURES else None
    standardised = standardiser(sample if projection is None else sample @ projection)

    def columns(dataset: OfflineDataset, block: slice) -> dict[str, Tensor]:
        raw, batch = dataset[block], processor.batch(dataset[block])
        mask, next_mask = (batch.get(name) if processor.spec.mask else None for name in (MASK, NEXT_MASK))
        found = {name: batch[name] for name in ("action", "reward", "done")}
        for name in ("obs", "next_obs"):
            found[name] = standardised(_flat(batch[name]) if projection is None else _flat(batch[name]) @ projection)
        found["choice"], found["log_prob"] = target(raw["obs"], raw.get(HISTORY), mask, batch["action"])
        found["next_choice"] = target(raw["next_obs"], raw.get(NEXT_HISTORY), next_mask, batch["action"])[0]
        if "action_logp" in batch:
            found["logged_log_prob"] = batch["action_logp"] + processor.actions.log_volume
        advance()
        return {name: values for name, values in found.items() if values is not None}

    mixed = processor.actions if isinstance(processor.actions, MixedActions) else None

    def transitions(dataset: OfflineDataset) -> Transitions:
        parts = [columns(dataset, block) for block in blocks(len(dataset), max(4 * width, 4096))]
        lengths = torch.tensor(dataset.episode_lengths, dtype=torch.int64)
        weights = torch.from_numpy(dataset.episode_weights) if "weight" in dataset.log.columns else None
        starts = weights if dataset.log.offsets is None else torch.from_numpy(dataset.start_weights)
        found = stack_rows(parts, torch.cat)
        return Transitions(lengths=lengths, width=width, weights=weights, start_weights=starts, mixed=mixed, **found)

    return list(map(transitions, datasets))
