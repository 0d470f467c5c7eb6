"""One policy's side of a decision: it reads the rows, acts or falls back, and says how it explores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ding_ext.acting.actor import Actor
from ding_ext.acting.deciding.exploring import Draws, Explorer
from ding_ext.acting.deciding.histories import Histories
from ding_ext.acting.deciding.tracing import stored_actions, traced
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.errors import DataError, SettingError, warn
from ding_ext.models.usage import BINS
from ding_ext.spec.action_form import ActionForm
from ding_ext.spec.actions import ContinuousActions
from ding_ext.spec.columns import Errors
from ding_ext.spec.inputs import Observation, rows_in
from ding_ext.spec.labels import folded, listed, places_in
from ding_ext.spec.records import RowReader

FALLBACKS = ("clone", "policy", "error")
#: At a bound a dither goes one way only, and so may use more. With limits it is this much narrower.
_DITHER_WITH_LIMITS = 0.1


@dataclass
class Proposal:
    observation: Observation
    errors: Errors
    familiar: np.ndarray
    #: What it does when it does not explore.
    actions: np.ndarray
    #: None with no exploration.
    draws: Draws | None = None

    def sample(self, random: np.random.Generator) -> np.ndarray:
        return self.actions if self.draws is None else self.draws.sample(random)

    def propensity(self, actions: np.ndarray) -> np.ndarray:
        return (actions == self.actions).all(1) * 1.0 if self.draws is None else self.draws.propensity(actions)


def form_of(actor: Actor) -> ActionForm:
    actions, name = actor.processor.actions, adapter_of(actor.algorithm).name
    if actor.greedy.window or actor.greedy.memory is not None:
        raise SettingError(
            f"{name} keeps a state from step to step, which a row does not give. Act with predict or an export, "
            "or train another policy with --history N."
        )
    if (actions.shape is None or not actor.processor.obs_shapes) or (actor.greedy.discrete and not actor.labels):
        raise SettingError("The run does not know its rows' shapes or its number of actions. Act with predict.")
    return ActionForm.of(actions.space, actions.shape, actor.labels if actor.greedy.discrete else ())


class Arm:
    def __init__(self, actor: Actor, common: ActionForm, explore: float, fallback: Any) -> None:
        """Its actions are given in the `common` form, which may have further labels, and its parts in another order."""
        self.actor, self.reader = actor, RowReader(actor.processor, actor.labels)
        own = form_of(actor)
        self._own, self._common, self._explore = common if own == common else own, common, explore
        self._order = common.order_in(self._own)
        #: For each labelled part of the common form, the places of this policy's labels there.
        self._codes = {
            part: places_in(common.labels[part], self._own.labels[self._order[part]]) for part in common.labelled
        }
        self._one_row: Callable[[Observation], torch.Tensor] | None = None
        self._range = self._bounds()
        self.low, self.high = (bound[self._order] for bound in self._range)
        varied = np.array([part for part in common.numbers if self.high[part] > self.low[part]], np.int64)
        low, high = self.low[varied], self.high[varied]
        self._usage = actor.reference.usage if explore else None
        dither = explore * (high - low) / 2 * (_DITHER_WITH_LIMITS if self._usage else 1)
        self._explorer = Explorer(common, varied, low, high, dither)
        counts = [len(each) or (BINS if self._usage else 1) for each in own.labels]
        self._even = [np.full((1, count), 1 / count) for count in counts]
        self._within_limits = lru_cache(1024)(self._plan)
        if explore and actor.processor.spec.objective.limits:
            if self._usage is None:
                raise SettingError(
                    "The run's rows were not seen, as a stream's, so it cannot explore within its limits."
                )
            if self._plan(b"") is None:
                warn("No random choice of actions keeps the limits on average, so none is taken.")
        self._fallback, self._fixed = self._read_fallback(fallback)
        self._histories = Histories(actor, own) if actor.processor.history else None
        self._has_warned = False

    def warm_up(self) -> None:
        self._one_row = traced(self.actor)

    def propose(self, rows: Any, history: Any) -> Proposal:
        observation, errors = self.reader(rows)
        count, ranges = rows_in(observation.obs), self.actor.reference.ranges
        if len(errors) == count:
            return Proposal(observation, errors, np.zeros(count, bool), np.zeros((count, len(self._order))))
        if self.actor.processor.frames > 1 and not observation.axes:
            raise DataError(f"The policy takes {self.actor.processor.frames} frames a row. Pass them stacked.")
        if history is not None and self._histories is not None:
            observation = replace(observation, history=self._histories(rows, observation.obs, history, errors))
        stored = self._one_row(observation) if count == 1 and self._one_row else stored_actions(self.actor, observation)
        actions, mask = (
            self._own.form_of(stored.numpy()),
            None if observation.mask is None else observation.mask.numpy(),
        )
        values = ranges.values(observation.obs)
        outside = ranges.outside(values)
        familiar, chance = ~outside.any(1), np.full(count, self._explore)
        if len(strange := (~familiar).nonzero()[0]):
            if self._fallback == "error":
                names = np.array(ranges.names)
                reasons = {row: f"The log has seen nothing like its {listed(names[outside[row]])}." for row in strange}
                errors = {**{int(row): reason for row, reason in reasons.items()}, **errors}
            elif self._fallback != "policy":
                self._fall_back(actions, chance, strange, values, mask)
        if self._own.numbers and not np.isfinite(actions).all():
            for row in np.flatnonzero(~np.isfinite(actions).all(1)).tolist():
                errors.setdefault(row, "The row's values are too large for the policy, which gives no number.")
        proposal = Proposal(observation, errors, familiar, self._in_common(actions))
        if self._explore:
            proposal.draws = self._explorer.around(proposal.actions, chance, self._levels(mask, chance))
        return proposal

    def _fall_back(
        self, actions: np.ndarray, chance: np.ndarray, rows: np.ndarray, values: np.ndarray, mask: np.ndarray | None
    ) -> None:
        """A fixed action is never swapped for a random one. Where the mask forbids it, the clone acts."""
        if self._fixed is not None:
            allowed = np.ones(len(rows), bool) if mask is None else mask[rows, int(self._fixed[self._own.masked])]
            actions[rows[allowed]], chance[rows[allowed]] = self._fixed, 0
            rows = rows[~allowed]
        reference = self.actor.reference
        if len(rows) and reference.clone:
            actions[rows] = reference.cloned(values[rows], None if mask is None else mask[rows], self._own)
            for part in self._own.numbers:
                actions[rows, part] = actions[rows, part].clip(self._range[0][part], self._range[1][part]).astype("f4")
        elif len(rows) and not self._has_warned and not adapter_of(self.actor.algorithm).only_clones:
            self._has_warned = True
            warn("The run holds no clone of its log, so unfamiliar rows get the policy's own action. Name a fallback.")

    def _plan(self, mask: bytes) -> list[np.ndarray] | None:
        assert self._usage is not None
        even = [each[0] for each in self._even]
        if mask:
            even[self._own.masked] = np.frombuffer(mask, bool) / mask.count(1)
        return self._usage.chances(even)

    def _levels(self, mask: np.ndarray | None, chance: np.ndarray) -> list[np.ndarray]:
        """A random action's chances by part, in the common form. Where none keeps the limits, it zeroes `chance`."""
        own = list(self._even)
        if self._usage is not None:
            keys = np.zeros(1, "V0") if mask is None else np.ascontiguousarray(mask).view(f"V{mask.shape[1]}")[:, 0]
            masks, inverse = np.unique(keys, return_inverse=True) if len(keys) > 1 else (keys, np.zeros(1, int))
            plans = [self._within_limits(each.tobytes()) for each in masks]
            chance *= np.array([plan is not None for plan in plans])[inverse]
            own = [
                np.array([plan[part] if plan else even[0] for plan in plans])[inverse] for part, even in enumerate(own)
            ]
        elif mask is not None:
            own[self._own.masked] = mask / mask.sum(1, keepdims=True)
        if self._common is self._own:
            return own
        levels = [own[place] for place in self._order]
        for part, codes in self._codes.items():
            levels[part] = np.zeros((len(levels[part]), len(self._common.labels[part])))
            levels[part][:, codes] = own[self._order[part]]
        return levels

    def _in_common(self, actions: np.ndarray) -> np.ndarray:
        if self._common is self._own:
            return actions
        actions = actions[:, self._order]
        for part, codes in self._codes.items():
            actions[:, part] = codes[actions[:, part].astype(np.int64)]
        return actions

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The logged range of each part. A run that has not kept it has that of its scaling."""
        actions, count = self.actor.processor.actions, len(self._own.labels)
        bounds = getattr(actions, "bounds", None)
        if bounds is None and isinstance(actions, ContinuousActions) and actions.scale is not None:
            bounds = actions.scale[0] - actions.scale[1], actions.scale[0] + actions.scale[1]
        low, high = (-torch.ones(count), torch.ones(count)) if bounds is None else bounds
        return low.double().reshape(-1).numpy(), high.double().reshape(-1).numpy()

    def _read_fallback(self, fallback: Any) -> tuple[str, np.ndarray | None]:
        if isinstance(fallback, str) and fallback in FALLBACKS:
            if fallback != "clone" and fallback in map(folded, self.actor.labels):
                column = self._own.columns[0]
                warn(f"The fallback {fallback} is taken as a rule. For that action, say {column}={fallback}.")
            return fallback, None
        fixed, (low, high), numbers = self._own.read(fallback), self._range, self._own.numbers
        fixed[numbers] = fixed[numbers].astype(np.float32)
        if not np.isfinite(fixed).all() or (self._explore and ((fixed < low) | (fixed > high))[numbers].any()):
            ranges = ", ".join(f"{low[part]:g} to {high[part]:g}" for part in numbers)
            raise SettingError(
                f"The fallback {fallback!r} is not in the logged range, which exploring keeps to: {ranges}."
            )
        return "fixed", fixed
