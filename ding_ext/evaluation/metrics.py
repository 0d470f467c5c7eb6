"""Metrics of a batch of held-out rows. A new one is a function and a line in METRICS."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ding_ext.acting.agent import Agent
from ding_ext.algorithms.acting import acts_plainly, exploring, greedy, values_of
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import reward_and_discount
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import DataError, SettingError
from ding_ext.evaluation.held_out import HeldBatch
from ding_ext.protocols import Predictor
from ding_ext.settings import Settings
from ding_ext.spec import parts
from ding_ext.spec.labels import places_in
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK, NEXT_MASK
from ding_ext.tree import Tree


@dataclass(frozen=True)
class Rows:
    """A batch and the policy's passes over it, each made once and only if a metric asks."""

    algorithm: Algorithm
    held: HeldBatch
    #: As the trainer would get it, but a plain dict or list.
    batch: Any
    processor: Processor
    settings: Settings
    gamma: float
    reference: Predictor | Algorithm | None

    def has(self, *columns: str) -> bool:
        return set(columns) <= set(self.steps)

    @cached_property
    def steps(self) -> Batch:
        """Single steps, with observations as `act` takes them. Only a recurrent algorithm's windows give any."""
        adapter = adapter_of(self.algorithm)
        if adapter.memory is not None:
            return adapter.memory.steps_of(adapter.batch(self.batch))
        if not isinstance(self.batch, Mapping) or self.algorithm.batch_spec.window:
            return {}
        seen = {name: adapter.encoded(self.batch[name]) for name in ("obs", "next_obs") if name in self.batch}
        return {**self.batch, **seen}

    @property
    def knows_episodes(self) -> bool:
        """Whether each step is one row of a log. Windows overlap."""
        return self.held.dataset is not None and not self.algorithm.batch_spec.window

    @cached_property
    def actions(self) -> tuple[Tensor, Tensor] | None:
        """The policy's and the logged ones, in one shape."""
        if adapter_of(self.algorithm).window:
            steps = adapter_of(self.algorithm).batch(self.batch)
            if (best := adapter_of(self.algorithm).actions_in(steps)) is None:
                return None
            chosen: Tensor | None = self._explored(None, best[steps["mask"]])
            logged = steps["action"][steps["mask"]]
            logged = logged if logged.is_floating_point() else logged.reshape(-1)
        elif self.has("obs", "action") and adapter_of(self.algorithm).can_act:
            chosen, logged = self.act(self.steps["obs"], self.mask(MASK)), self.steps["action"]
        else:
            return None
        if chosen is not None and chosen.numel() != logged.numel():
            raise DataError(
                f"The policy's actions have shape {list(chosen.shape)}, and the log's {list(logged.shape)}."
            )
        return None if chosen is None else (chosen.to(logged.device).reshape(logged.shape), logged)

    def mask(self, name: str) -> Tensor | None:
        return self.steps.get(name) if self.processor.spec.mask else None

    def act(self, obs: Tree, mask: Tensor | None) -> Tensor | None:
        actions = greedy(self.algorithm, obs, mask)
        return None if actions is None else self._explored(obs, actions, mask)

    def comparable(self, actions: Tensor) -> Tensor:
        """In the log's units. Labels and numbers share none, so mixed actions stay one-hots and numbers in [-1, 1]."""
        return actions if self.processor.actions.label_counts else self.processor.actions.decode(actions)

    def in_logs_unit(self, values: Tensor) -> Tensor:
        return self.processor.spec.objective.logged_value(values, self.gamma)

    def _explored(self, obs: Tree, actions: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.settings.eval_mode != "exploration":
            return actions
        bounded = self.settings.scale_actions is not False
        return exploring(self.algorithm, obs, actions, self.settings.eval_noise, bounded, mask).sample()

    @property
    def is_valued(self) -> bool:
        return self.has("obs", "action") and self.actions is not None and self.logged_value is not None

    @cached_property
    def logged_value(self) -> Any:
        """(B,), or None from a policy with no critic."""
        return values_of(self.algorithm, self.steps["obs"], self.steps["action"])

    @cached_property
    def own_value(self) -> Tensor:
        assert self.actions is not None
        return self._value(self.steps["obs"], self.actions[0])

    @cached_property
    def next_value(self) -> Tensor:
        """Within an episode it is the next row's own value, which saves passes where they would give the same."""
        obs, following = self.steps["obs"], self.steps["next_obs"]
        plain = self.settings.eval_mode == "inference" and acts_plainly(self.algorithm) and self.mask(MASK) is None
        if plain and isinstance(obs, Tensor):
            apart = (following != obs.roll(-1, 0)).reshape(len(obs), -1).any(1)
            apart[-2:] = True  # some models cannot take a single row
            if 2 * len(rows := apart.nonzero()[:, 0]) < len(obs):
                return self.own_value.roll(-1).index_copy_(0, rows, self._value_at(following[rows]))
        return self._value_at(following)

    def _value_at(self, obs: Tree) -> Tensor:
        return self._value(obs, self.act(obs, self.mask(NEXT_MASK)))

    def _value(self, obs: Tree, actions: Tensor | None) -> Tensor:
        values = None if actions is None else values_of(self.algorithm, obs, actions)
        assert values is not None  # is_valued has found both
        return values


#: A value for each row that counts, under one name or several; None where the policy or the data cannot give it.
Metric = Callable[[Rows], Tensor | dict[str, Tensor] | None]
SUCCESSES, ALL_EPISODES = "value in successes", "value in all episodes"


def td_error(rows: Rows) -> Tensor | None:
    if not (rows.is_valued and rows.has("reward", "next_obs", "done")):
        return None
    reward, discount = reward_and_discount(rows.steps, rows.gamma)
    return ((rows.logged_value - reward - discount * rows.next_value) / rows.processor.spec.objective.scale).square()


def mean_value(rows: Rows) -> Tensor | None:
    return rows.in_logs_unit(rows.own_value) if rows.is_valued else None


def initial_value(rows: Rows) -> Tensor | None:
    if not rows.is_valued or not (rows.knows_episodes or rows.algorithm.batch_spec.window):
        return None
    timesteps = rows.held.timesteps() if rows.knows_episodes else rows.steps["timestep"]
    return rows.in_logs_unit(rows.own_value)[timesteps == 0]


def value_gap(rows: Rows) -> Tensor | None:
    return (rows.own_value - rows.logged_value) / rows.processor.spec.objective.scale if rows.is_valued else None


def advantage_sum(rows: Rows) -> Tensor | None:
    """The mean over steps of the discounted sum of the advantages from there on.

    The advantage at step t is in the sums of steps 0 to t, so that a weight for each row gives the same mean.
    """
    if not rows.is_valued or not rows.knows_episodes:
        return None
    sums = rows.held.timesteps().double() + 1
    weight = sums if rows.gamma == 1 else (1 - rows.gamma**sums) / (1 - rows.gamma)
    return (rows.logged_value - rows.own_value).cpu() * weight / rows.processor.spec.objective.scale


def soft_opc(rows: Rows) -> dict[str, Tensor] | None:
    """Irpan et al. (2019). It is the difference of these two means, taken once all rows are in."""
    if not rows.is_valued or not rows.knows_episodes:
        return None
    successes = rows.held.successes(rows.settings.success_return)
    values = rows.in_logs_unit(rows.logged_value)
    return {SUCCESSES: values[successes], ALL_EPISODES: values}


def action_error(rows: Rows) -> Tensor | None:
    if rows.actions is None or not rows.actions[1].is_floating_point():
        return None
    return _distance(*map(rows.comparable, rows.actions))


def energy_score(rows: Rows) -> Tensor | None:
    """For a policy that draws, or a log with no rewards: the distance to the logged action, less half that between two
    draws. It is least for the log's own distribution, where a squared error is least for the mean of its modes.
    """
    draws = adapter_of(rows.algorithm).noise_size
    if (rows.processor.spec.objective.rewarded and not draws) or not rows.has("obs", "action"):
        return None
    if rows.actions is None or not rows.actions[1].is_floating_point():
        return None
    first, logged = map(rows.comparable, rows.actions)
    again = rows.act(rows.steps["obs"], None) if draws else None
    second = first if again is None else rows.comparable(again).reshape(first.shape)
    apart = [_distance(*pair).sqrt() for pair in ((first, logged), (second, logged), (first, second))]
    return (apart[0] + apart[1] - apart[2]) / 2


def action_match(rows: Rows) -> Tensor | None:
    return None if rows.actions is None or rows.actions[1].is_floating_point() else 1 - _distance(*rows.actions)


def policy_distance(rows: Rows) -> Tensor | None:
    if rows.reference is None or rows.actions is None or not rows.has("obs") or rows.algorithm.batch_spec.window:
        return None
    own, kind = rows.comparable(rows.actions[0]).cpu(), rows.processor.actions
    if isinstance(rows.reference, Algorithm):
        if (reference := adapter_of(rows.reference)).memory is not None:
            raise SettingError(f"{reference.name} is recurrent, and cannot be the reference for single steps.")
        obs = reference.encoded(rows.batch["obs"])
        theirs = rows.comparable(greedy(rows.reference, obs, rows.mask(MASK))).cpu()  # type: ignore[arg-type]
    else:
        raw, spec = rows.held.raw(), rows.processor.spec
        obs = {"obs": raw["obs"], MASK: raw[MASK]} if spec.has_mask_column else raw["obs"]
        if isinstance(rows.reference, Agent) and (steps := rows.reference.actor.processor.history):
            obs = replace(rows.reference.actor.read(obs), history=rows.held.history(steps))
        chosen = rows.reference.predict(obs)
        if spec.action.by_name or spec.action.is_mixed:
            theirs = rows.comparable(kind.encode(kind.read(parts.in_order(spec.action, chosen), [])))
        else:
            theirs = torch.as_tensor(places_in(spec.action.choices, chosen) if spec.action.is_text else chosen)
    if theirs.numel() != own.numel():
        raise DataError(f"The reference's actions have shape {list(theirs.shape)}, and the policy's {list(own.shape)}.")
    return _distance(own, theirs.reshape(own.shape))


def _distance(first: Tensor, second: Tensor) -> Tensor:
    """(B,) the mean squared difference, or for discrete actions whether they differ."""
    if first.is_floating_point():
        return (first - second).square().reshape(len(first), -1).mean(1)
    return (first != second).reshape(len(first), -1).any(1).double()


METRICS: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (
        *(td_error, mean_value, initial_value, value_gap, advantage_sum, soft_opc),
        *(action_error, energy_score, action_match, policy_distance),
    )
}
