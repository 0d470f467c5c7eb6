"""Compares any number of policies with one log. What depends on the log alone is worked out once."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_ext.acting.agent import Agent
from ding_ext.data.dataset import fitting
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import Processor, action_range
from ding_ext.data.dataset.views import PLAIN
from ding_ext.data.order import permutation
from ding_ext.estimates import estimators_of, model_file, why_no_estimates
from ding_ext.estimates.candidates import Candidate, Function, Trained
from ding_ext.estimates.departures import departures
from ding_ext.estimates.dynamics import MEMBERS, clone_updates
from ding_ext.estimates.estimators import Estimators
from ding_ext.estimates.intervals import interval
from ding_ext.estimates.objective import Objective, logged_returns, reach_of
from ding_ext.estimates.result import Result
from ding_ext.estimates.rollouts import Rollouts, Simulator
from ding_ext.estimates.transitions import (
    MOST_FEATURES,
    Features,
    Target,
    bounded,
    greedy_choice,
    transitions_of,
)
from ding_ext.estimates.verdict import (
    MORE_EPISODES,
    Check,
    Gain,
    by_rollouts,
    checked,
    combined,
)
from ding_ext.settings import Settings
from ding_ext.training.randomness import seeded
from ding_ext.tree import Tree

#: Raised whenever the same log would give other models or results, so that no kept ones are taken for them.
METHOD = 1
#: Told of a piece of work and its number of steps, it gives what to call after each.
Stages = Callable[[str, int], Callable[[], None]]
_FEWEST_EPISODES, _MOST_FORBIDDEN = 5, 0.01
#: A policy plays this many steps in the models for each row of the log, within these bounds.
_STEPS_A_ROW, _MOST_STEPS = 8, 400_000
_FEWEST_ROLLOUTS, _MOST_ROLLOUTS, _SLOW_ROLLOUTS = 128, 8192, 128


def quietly(label: str, steps: int) -> Callable[[], None]:
    return lambda: None


def in_episodes(data: OfflineDataset, horizon: int | None) -> OfflineDataset:
    """A log of a few endless episodes has its starts all along them."""
    endless = data.may_be_endless or data.has_long_episodes
    return replace(data.in_stretches(horizon or 0) if endless else data, view=PLAIN)


class Comparison:
    def __init__(
        self,
        data: OfflineDataset,
        settings: Settings,
        device: torch.device,
        stages: Stages = quietly,
        kept: Path | None = None,
    ) -> None:
        """The learned models are stored at `kept`, and taken from there if they are this log's."""
        self._given, self._settings, self._device, self._stages, self._kept = data, settings, device, stages, kept
        log = data.log
        schema = fitting.with_features(log, find_categories=True)
        discrete = log.columns["action"].dtype.kind != "f"
        self._data = bounded(data.recoded(fitting.with_choices(schema, log, None) if discrete else schema), 0)
        self._processor = Processor.fit(self._data, Settings(normalize_obs=True, scale_actions=True))
        mask, self._labels = fitting.mask_column(self._data.log), list[Any]()
        if discrete:
            count = int(action_range(self._data)[1].max()) + 1 if mask is None else mask.shape[1]
            self._labels = list(self._processor.spec.choices or range(count))
        self._is_bandit = bool((data.episode_lengths == 1).all() and data.episode_terminated.all())
        self._known: dict[Any, Any] = {}
        self._has_second_clone = False

    def judge(
        self, policy: Any, objective: Objective, held_out: OfflineDataset | None = None
    ) -> tuple[Result, Estimators | None]:
        """Also return the policy's other estimators, which average over the `held_out` episodes."""
        candidate, estimators, processor = self._prepared(policy, objective, held_out)
        returns = logged_returns(self._data, objective)
        logged, outside = float(returns.mean()), None if estimators is None else estimators.share_outside
        gains, checks = dict[str, Gain](), dict[str, float]()
        if estimators is not None and self._is_bandit and estimators.data.log_prob is not None:
            gains["dr"] = self._one_step(estimators)
        elif self._simulator is not None:
            gains["model"], bias, beyond = self._by_model(candidate, objective, returns)
            checks["model"], logged = logged + beyond + bias, logged + beyond
        if estimators is not None and "dr" not in gains and objective.horizon <= reach_of(self._data):
            gains["fqe"], bias = self._by_fqe(estimators, objective, returns)
            checks["fqe"] = logged + bias
        if not gains:
            return Result.unknown(objective, returns, self._too_wide), estimators
        main, *others = gains.values()
        gain = combined(main, next(iter(others), None), outside or 0).doubting(*self._doubts(candidate, gains))
        shown = None
        if estimators is not None:
            shown = departures(self._data, self._processor.spec, estimators.fit_on, processor)
        # A check against the log already allows for the chance in the log's own mean.
        noise = 0 if checks or estimators is None else self._one_step_noise(estimators, main, returns)
        by_estimator = {name: each.widened(noise).estimate(logged) for name, each in gains.items()}
        figures = gain.widened(noise).estimate(logged), gain.estimate(), by_estimator, checks, outside, shown
        return Result(objective, len(returns), logged, *figures), estimators

    def _prepared(
        self, policy: Any, objective: Objective, held_out: OfflineDataset | None
    ) -> tuple[Candidate, Estimators | None, Processor]:
        advance = self._stages("Fitted Q evaluation", self._settings.fqe_steps)
        if not isinstance(policy, Agent):
            candidate = Function(policy, self._processor, self._labels)
            found = self._estimators(
                lambda obs, mask, logged: self._choice(candidate, obs, mask, logged), objective, advance
            )
            return candidate, found, self._processor
        algorithm, processor, estimators = policy._algorithm, policy._processor, None
        processor.check(
            self._given.recoded(processor.spec if processor.schema else None).stack_frames(processor.frames)
        )
        if why_no_estimates(algorithm, self._given, policy._settings) is None:
            data, fit_on = (self._given, None) if held_out is None else (held_out, self._given)
            settings = policy._settings.model_copy(update={"fqe_steps": self._settings.fqe_steps})
            estimators = estimators_of(
                algorithm, data, fit_on, processor, settings, objective.discount, 0, advance, objective.horizon
            )
        return Trained(policy, self._processor, self._labels), estimators, processor

    def _choice(
        self, candidate: Candidate, obs: Tree, mask: Tensor | None, logged: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        actions = candidate(obs, None if mask is None else mask != 0, None)
        if mask is not None:
            candidate.forbidden.append(
                float(((mask.gather(1, actions[:, None])[:, 0] == 0) & mask.any(1)).float().mean())
            )
        return greedy_choice(actions, logged)

    def _estimators(self, target: Target, objective: Objective, advance: Callable[[], None]) -> Estimators:
        with seeded(0, torch.device("cpu")):
            features = Features(self._data, self._processor)
        found = transitions_of(self._data, self._processor, features, target, lambda: None)
        given = (
            objective.discount,
            self._settings.fqe_steps,
            0,
            advance,
            self._device,
            objective.horizon,
            features.width,
        )
        return Estimators(found, found, *given)

    def _doubts(self, candidate: Candidate, gains: dict[str, Gain]) -> list[str]:
        doubts = [] if gains.keys() & {"model", "dr"} else [self._too_wide]
        if (episodes := len(self._data.episode_lengths)) < _FEWEST_EPISODES:
            doubts.append(f"A check takes {_FEWEST_EPISODES} episodes, and the log has {episodes}. {MORE_EPISODES}")
        if candidate.unknown is not None:
            doubts.append(f"The policy takes the action {candidate.unknown!r}, which the log never takes.")
        if candidate.forbidden and (share := np.mean(candidate.forbidden)) > _MOST_FORBIDDEN:
            doubts.append(f"In {share:.0%} of states the policy takes an action that the mask forbids.")
        return doubts

    @property
    def _too_wide(self) -> str:
        return f"Observations of over {MOST_FEATURES} values, such as images, are too wide for the learned models."

    def _one_step(self, estimators: Estimators) -> Gain:
        value, low, high = interval(estimators.doubly_robust_gains(), 0)
        found = estimators.estimate("wdr")
        # A model of the logging policy may be wrong in ways that the interval does not show.
        more = abs(value) / 4 * (found.behaviour == "fitted")
        return Gain(value, math.hypot(value - low, more), math.hypot(high - value, more), found.warnings)

    def _one_step_noise(self, estimators: Estimators, gain: Gain, returns: np.ndarray) -> float:
        """What the interval of the policy's own return has beyond that of its gain."""
        found = estimators.estimate("wdr")
        beyond = (((found.high or 0) - (found.low or 0)) ** 2 - (gain.above + gain.below) ** 2) / 4
        return math.sqrt(max(beyond, 1.96**2 * float(returns.var()) / len(returns)))

    def _by_fqe(self, estimators: Estimators, objective: Objective, returns: np.ndarray) -> tuple[Gain, float]:
        if ("fqe", objective) not in self._known:
            advance = self._stages("Checking FQE on the log's own policy", self._settings.fqe_steps)
            own = self._estimators(lambda obs, mask, logged: (logged[:, None], None), objective, advance)
            # The last step of an episode that was cut off has no next action, so it repeats its own.
            following, ends = own.data.choice.roll(-1, 0), own.data.lengths.cumsum(0) - 1
            following[ends] = own.data.choice[ends]
            logs = replace(own.data, next_choice=following)
            self._known["fqe", objective] = replace(own, data=logs, fit_on=logs).start_values.numpy()
        logs_values = self._known["fqe", objective]
        check, gains = Check.of(logs_values.mean(0), returns), estimators.start_values.numpy() - logs_values
        gain = checked(gains.mean(1), 0, check, "FQE misses").doubting(*estimators.estimate("fqe").warnings[:1])
        return gain, check.bias

    def _by_model(self, candidate: Candidate, objective: Objective, returns: np.ndarray) -> tuple[Gain, float, float]:
        """Also return the check's bias, and what the log's policy earns past the steps that the log reaches."""
        count = _SLOW_ROLLOUTS if candidate.is_slow else self._rollouts(objective)
        by_return = False
        check, beyond = self._check(objective, returns, by_return)
        # Where several policies wrote the log, a clone of them all changes from one to another within an episode.
        if not check.passed and (second := self._check(objective, returns, True))[0].passed:
            by_return, (check, beyond) = True, second
        own = self._play(candidate, objective, count, "Playing in the learned models")
        return by_rollouts(own, self._logs_own(objective, count, by_return), check), check.bias, beyond

    def _check(self, objective: Objective, returns: np.ndarray, by_return: bool) -> tuple[Check, float]:
        """It gets more rollouts, from as many of the log's starts as it can."""
        count = 2 * self._rollouts(objective)
        wide, episodes = self._logs_own(objective, count, by_return), self._starts(count)
        seen, within = np.unique(episodes), np.bincount(episodes, wide.returns - wide.beyond)
        check = Check.of(within[seen] / np.bincount(episodes)[seen], returns[seen])
        weights, reach = objective.weights, int(min(reach_of(self._data), objective.horizon))
        further = float(weights.sum() / weights[:reach].sum())
        return replace(check, bias=check.bias * further, noise=check.noise * further), float(wide.beyond.mean())

    def _rollouts(self, objective: Objective) -> int:
        steps = min(_MOST_STEPS, _STEPS_A_ROW * len(self._data))
        count = min(max(steps // len(objective.weights), _FEWEST_ROLLOUTS), _MOST_ROLLOUTS)
        return count - count % MEMBERS

    def _starts(self, count: int) -> np.ndarray:
        """Where there are few, each member gets each of them."""
        episodes = permutation(len(self._data.episode_lengths), 0, "starts")
        return (
            np.resize(episodes, count // MEMBERS).repeat(MEMBERS)
            if len(episodes) * MEMBERS <= count
            else np.resize(episodes, count)
        )

    def _logs_own(self, objective: Objective, count: int, by_return: bool) -> Rollouts:
        assert self._simulator is not None
        if by_return and not self._has_second_clone:
            updates = clone_updates(self._settings.model_steps or self._simulator.updates)
            self._simulator.fit_clone_by_return(updates, self._stages("Cloning the log's policies by return", updates))
            self._has_second_clone = True
        if (key := (objective, count, by_return)) not in self._known:
            label = "Checking the models on the log's own policy"
            self._known[key] = self._play(None, objective, count, label, by_return)
        return self._known[key]

    def _play(
        self, candidate: Candidate | None, objective: Objective, count: int, label: str, by_return: bool = False
    ) -> Rollouts:
        assert self._simulator is not None
        starts, advance = self._starts(count), self._stages(label, len(objective.weights))
        return self._simulator.play(candidate, starts, objective.weights, reach_of(self._data), advance, by_return)

    @cached_property
    def _simulator(self) -> Simulator | None:
        if sum(map(math.prod, self._processor.obs_shapes.values())) > MOST_FEATURES:
            return None
        simulator = Simulator(self._data, self._processor, len(self._labels), self._device)
        if simulator.is_too_wide:
            return None
        updates, tensors = self._settings.model_steps or simulator.updates, simulator.dynamics.tensors()
        key = hashlib.sha256(repr((METHOD, self._data.checksum(), updates)).encode()).hexdigest()
        with model_file.locked(self._kept):
            if not model_file.load(self._kept, key, tensors):
                simulator.fit(updates, self._stages("Learning models of the log", updates))
                model_file.save(self._kept, key, tensors)
        return simulator
