"""Compares any number of policies with one log. What depends on the log alone is computed once."""

import contextlib
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ding_ext.acting.actor import Actor
from ding_ext.data.dataset import fitting
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import action_range, fit_processor, require_fit
from ding_ext.data.dataset.trained_rows import TrainedRows
from ding_ext.data.dataset.views import PLAIN
from ding_ext.estimates.bandit import Bandit
from ding_ext.estimates.candidates import Candidate, Constant, Function, Trained
from ding_ext.estimates.divergence import policy_divergence
from ding_ext.estimates.estimators import FEWEST_EPISODES
from ding_ext.estimates.model_based import ModelBased
from ding_ext.estimates.objective import Objective, logged_returns
from ding_ext.estimates.results import Improvement
from ding_ext.estimates.transitions import MOST_FEATURES, bounded
from ding_ext.models.encoded import EncodedLog
from ding_ext.models.fitting import Advance, Stages
from ding_ext.models.learned import LearnedModels, history_for_policy
from ding_ext.settings import Settings
from ding_ext.spec.images import is_grid
from ding_ext.training.dry_run import dry_run
from ding_ext.training.randomness import seeded
from ding_ext.tree import leaves

#: The share of states in which a trusted policy's action may be forbidden.
_MOST_FORBIDDEN = 0.01
#: With a smaller share of episodes whose ends are a guess, the other reading is not tried.
_LEAST_IN_DOUBT = 0.01
_TOO_WIDE = f"Observations of over {MOST_FEATURES} values, such as images, are too wide for the learned models."
_NONE_LEFT = (
    "The policy was trained on every episode of this log, so none is left to judge it. "
    "Train it on a split (dataset.split, or offline.held_out), or judge it on a later log."
)
_FRESH: WeakKeyDictionary[OfflineDataset, dict[object, np.ndarray]] = WeakKeyDictionary()


def quietly(label: str, steps: int) -> Advance:
    return lambda: None


def in_episodes(data: OfflineDataset, horizon: int | None) -> OfflineDataset:
    """A log of a few endless episodes is cut into stretches, so that it has start states all along them."""
    endless = data.may_be_endless or data.has_long_episodes
    return replace(data.in_stretches(horizon or 0) if endless else data, view=PLAIN)


def fresh_in(data: OfflineDataset, trained_on: TrainedRows) -> np.ndarray:
    """`trained_on.fresh(data)`. The checkpoints of a run, and the runs of a sweep, have all learned the same rows."""
    key = trained_on.checksums, *(log.trained.tobytes() for log, _ in trained_on.logs)
    known = _FRESH.setdefault(data, {})
    if key not in known:
        known[key] = trained_on.fresh(data)
    return known[key]


def no_estimate(data: OfflineDataset, objective: Objective, reason: str) -> Improvement:
    returns = logged_returns(data, objective)
    return Improvement.unknown(objective, float(np.average(returns, weights=data.start_weights)), len(returns), reason)


class Comparison:
    def __init__(
        self, data: OfflineDataset, settings: Settings, device: torch.device, stages: Stages, cache: Path | None
    ) -> None:
        """`cache` is a file for the learned models."""
        self._given, self._settings = data, settings
        self._device, self._stages, self._cache = device, stages, cache
        log = data.log
        spec = fitting.with_features(log, find_levels=True)
        takes = "both" if log.columns["action"].dtype.kind != "f" or spec.action.by_name else "continuous"
        self._data = bounded(data.recoded(fitting.with_actions(spec, log, takes, True, settings.discrete)), 0)
        self._processor = fit_processor(self._data, Settings(normalize_obs=True, scale_actions=True))
        self._labels: list[Any] = []
        if self._processor.actions.discrete:
            mask = fitting.mask_column(self._data.log)
            count = int(action_range(self._data)[1].max()) + 1 if mask is None else mask.shape[1]
            self._labels = list(self._processor.spec.action.choices or range(count))

    def judge(self, policy: Any, objective: Objective, against: Any = None, name: str | None = None) -> Improvement:
        """Each policy is an `Actor`, a function or a constant action. `name` is what to call the baseline."""
        with contextlib.ExitStack() as stack, torch.no_grad():
            for actor in (each for each in (policy, against) if isinstance(each, Actor)):
                stack.enter_context(dry_run(actor.algorithm.policy))
            baseline = None if against is None else self._candidate(against)
            fresh = self._fresh(policy) & self._fresh(against)
            return replace(self._improvement(self._candidate(policy), baseline, objective, fresh), against=name)

    def _improvement(
        self, candidate: Candidate, baseline: Candidate | None, objective: Objective, fresh: np.ndarray
    ) -> Improvement:
        count = len(self._data.episode_lengths)
        if self._method is None:
            return no_estimate(self._data, objective, _TOO_WIDE)
        warnings = []
        if count < FEWEST_EPISODES:
            warnings.append(f"A check takes {FEWEST_EPISODES} episodes, and the log has {count}. More would help.")
        elif not fresh.any():
            warnings.append(_NONE_LEFT)
        scored = fresh if fresh.any() else ~fresh
        found = self._method.improvement(candidate, baseline, objective, scored)
        if found.sign != "unclear" and (other := self._if_terminated) is not None:
            rest = _like(objective, self._data, other.data), np.resize(scored, len(other.data.episode_numbers))
            found = _if_both_agree(found, other.improvement(candidate, baseline, *rest))
        divergence = None
        if not candidate.remembers:
            divergence = policy_divergence(self._data, self._processor, self._labels, candidate)
        if baseline is not None and not baseline.remembers and self._processor.spec.mask is not None:
            policy_divergence(self._data, self._processor, self._labels, baseline)  # it asks at logged states
        warnings += _misuses(candidate, "policy") + ([] if baseline is None else _misuses(baseline, "baseline"))
        found = replace(found, episodes=int(fresh.sum()), left_out=int((~fresh).sum()), divergence=divergence)
        return found.with_warnings(*warnings)

    def _candidate(self, policy: Any) -> Candidate:
        if not isinstance(policy, Actor):
            return (Function if callable(policy) else Constant)(policy, self._processor, self._labels)
        own = policy.processor
        as_read = self._given.recoded(own.spec if own.has_spec else None, may_omit=True)
        require_fit(own, as_read.stack_frames(own.frames))
        return Trained(policy, self._processor, self._labels)

    def _fresh(self, policy: Any) -> np.ndarray:
        """(episodes,) whether the policy has learned from none of an episode's rows."""
        if not isinstance(policy, Actor) or policy.trained_on is None:
            return np.ones(len(self._data.episode_lengths), bool)
        fresh = self._given.episode_numbers[fresh_in(self._given, policy.trained_on)]
        return np.isin(self._data.episode_numbers, fresh)

    @cached_property
    def _method(self) -> Bandit | ModelBased | None:
        if (self._data.episode_lengths == 1).all():
            return Bandit(self._data, self._processor, self._labels, self._stages)
        log = self.encoded()
        return None if log is None else self._model_based(log, self._cache)

    @cached_property
    def _if_terminated(self) -> ModelBased | None:
        """Where episodes count as truncated for want of evidence: the estimator that takes them as terminated.

        After our episodes it has those of a single row, which make a transition only if they terminate.
        """
        log, own, given = self._data.log, self._data.episode_numbers, self._given.episode_numbers
        if log.may_terminate is None or log.may_terminate[given].mean() < _LEAST_IN_DOUBT:
            return None
        single = given[log.may_terminate[given] & (log.sizes[given] == 0)]
        episodes = np.append(own, single[: len(single) * len(own) // np.count_nonzero(log.sizes[given])])
        data = replace(self._data, log=log.as_terminated(), episode_numbers=episodes)
        return self._model_based(EncodedLog(data, self._processor, len(self._labels)), None)

    def _model_based(self, log: EncodedLog, cache: Path | None) -> ModelBased:
        with seeded(0, torch.device("cpu")):
            models = LearnedModels(log, self._settings.model_steps, self._device, self._stages, cache)
        return ModelBased(models, self._stages)

    def encoded(self) -> EncodedLog | None:
        """None if the log is too wide for the learned models."""
        if sum(map(math.prod, self._processor.obs_shapes.values())) > MOST_FEATURES:
            return None
        log = EncodedLog(self._data, self._processor, len(self._labels))
        return log if log.width <= 3 * MOST_FEATURES else None


def history_length(data: OfflineDataset) -> int:
    """The `offline.history` that a log calls for: 0 unless earlier steps say much about what follows a row."""
    device, parts = torch.device("cpu"), leaves(data.log.columns["obs"]).values()
    if data.episode_lengths.max() == 1 or any(is_grid(part.shape[1:], part.dtype) for part in parts):
        return 0
    log = Comparison(in_episodes(data, None), Settings(), device, quietly, None).encoded()
    with seeded(0, device):
        return 0 if log is None else history_for_policy(log)


def _like(objective: Objective, data: OfflineDataset, other: OfflineDataset) -> Objective:
    """A horizon that is as long as one log's episodes becomes as long as the other's."""
    own, others = (Objective.of(each, None, objective.discount, 1) for each in (data, other))
    return others if objective == own else objective


def _if_both_agree(found: Improvement, if_terminated: Improvement) -> Improvement:
    """A small log may not show that actions sway who stops, though that would outweigh all that they gain."""
    if replace(if_terminated, warnings=[]).sign == found.sign:
        return found
    value, below, above = if_terminated.margins
    doubted = found.with_warnings(
        f"No flag says how episodes end. If nothing follows the early stops, the improvement is {value:+.4g} "
        f"({value - below:+.4g} to {value + above:+.4g}). To settle it, read the log with --ends."
    )
    return replace(doubted, at_risk=(found.at_risk or 0) + max(found.margins[0] - value, 0))


def _misuses(candidate: Candidate, role: str) -> list[str]:
    found = []
    if candidate.unknown is not None:
        found.append(f"The {role} takes the action {candidate.unknown!r}, which the log never takes.")
    if candidate.share_forbidden > _MOST_FORBIDDEN:
        found.append(f"In {candidate.share_forbidden:.0%} of states the {role} takes an action that the mask forbids.")
    return found
