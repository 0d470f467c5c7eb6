"""Compares any number of policies with one log. What depends on the log alone is computed once."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_ext.acting.actor import Actor
from ding_ext.data.dataset import fitting
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import action_range, fit_processor, require_fit
from ding_ext.data.dataset.views import PLAIN
from ding_ext.estimates import estimators_of, why_no_estimates
from ding_ext.estimates.candidates import Candidate, Function, Trained
from ding_ext.estimates.divergence import policy_divergence
from ding_ext.estimates.estimators import FEWEST_EPISODES, Estimators, out_of_distribution
from ding_ext.estimates.model_based import ModelBased, Stages
from ding_ext.estimates.objective import Objective, covered_steps, logged_returns
from ding_ext.estimates.results import Diagnostic, Estimate, Improvement, bootstrap_mean
from ding_ext.estimates.transitions import MOST_FEATURES, Target, bounded, greedy_choice, transitions_of
from ding_ext.estimates.verdict import MORE_VARIETY, SHARED_ERROR, combined, corrected
from ding_ext.models.fitting import Advance
from ding_ext.models.world import EncodedLog
from ding_ext.settings import Settings
from ding_ext.spec.inputs import Observation
from ding_ext.spec.processor import Processor
from ding_ext.training.randomness import seeded
from ding_ext.tree import Tree

#: The shares of states in which a trusted policy's action may be forbidden, or out of distribution.
_MOST_FORBIDDEN, _MOST_OUTSIDE = 0.01, 0.5
_TOO_WIDE = f"Observations of over {MOST_FEATURES} values, such as images, are too wide for the learned models."


def quietly(label: str, steps: int) -> Advance:
    return lambda: None


def in_episodes(data: OfflineDataset, horizon: int | None) -> OfflineDataset:
    """A log of a few endless episodes is cut into stretches, so that it has start states all along them."""
    endless = data.may_be_endless or data.has_long_episodes
    return replace(data.in_stretches(horizon or 0) if endless else data, view=PLAIN)


class Comparison:
    def __init__(
        self, data: OfflineDataset, settings: Settings, device: torch.device, stages: Stages, cache: Path | None
    ) -> None:
        """`cache` is a file for the learned models."""
        self._given, self._settings = data, settings
        self._device, self._stages, self._cache = device, stages, cache
        log = data.log
        spec = fitting.with_features(log, find_levels=True)
        discrete = log.columns["action"].dtype.kind != "f"
        self._data = bounded(data.recoded(fitting.with_choices(spec, log, None) if discrete else spec), 0)
        self._processor = fit_processor(self._data, Settings(normalize_obs=True, scale_actions=True))
        self._labels: list[Any] = []
        if discrete:
            mask = fitting.mask_column(self._data.log)
            count = int(action_range(self._data)[1].max()) + 1 if mask is None else mask.shape[1]
            self._labels = list(self._processor.spec.action.choices or range(count))
        self._is_bandit = bool((data.episode_lengths == 1).all() and data.episode_terminated.all())
        #: FQE's (members, episodes) values for the logging policy.
        self._logging_values: dict[Objective, np.ndarray] = {}

    def judge(
        self, policy: Actor | Callable[[Any], Any], objective: Objective, held_out: OfflineDataset | None = None
    ) -> tuple[Improvement, Estimators | None]:
        """Also return the policy's other estimators, which average over the `held_out` episodes."""
        candidate, estimators, processor = self._prepared(policy, objective, held_out)
        returns = logged_returns(self._data, objective)
        logged = float(returns.mean())
        gains, diagnostics = dict[str, Estimate](), dict[str, Diagnostic]()
        # The sampling error of the log's mean, where no diagnostic has allowed for it.
        noise = 0.0
        if estimators is not None and self._is_bandit and estimators.data.log_prob is not None:
            gains["dr"], noise = _doubly_robust(estimators, returns)
        elif self._models is not None:
            found = self._models.improvement(candidate, objective, returns)
            gains["model"], diagnostics["model"], extrapolated = found
            logged += extrapolated
        if estimators is not None and "dr" not in gains and objective.horizon <= covered_steps(self._data):
            gains["fqe"], diagnostics["fqe"] = self._by_fqe(estimators, objective, returns)
        if not gains:
            return Improvement.unknown(objective, returns, _TOO_WIDE), estimators

        outside, divergence = None, None
        if estimators is not None:
            outside = estimators.share_outside
            divergence = policy_divergence(self._data, self._processor.spec, estimators.fit_on, processor)
        main, *second = gains.values()
        if outside is not None and outside > _MOST_OUTSIDE:
            main = main.with_warnings(f"{out_of_distribution(outside)} {MORE_VARIETY}")
        gain = combined(main, *second).with_warnings(*self._warnings(candidate, gains))
        return Improvement(
            **vars(gain),
            objective=objective,
            episodes=len(returns),
            logged=logged,
            policy=gain.widened(noise, shift=logged),
            by_estimator={name: each.widened(noise, shift=logged) for name, each in gains.items()},
            checks={name: logged + each.bias for name, each in diagnostics.items()},
            share_outside=outside,
            divergence=divergence,
        ), estimators

    def _prepared(
        self, policy: Actor | Callable[[Any], Any], objective: Objective, held_out: OfflineDataset | None
    ) -> tuple[Candidate, Estimators | None, Processor]:
        """The policy as the learned models play it, its other estimators, and the processor whose units those use."""
        advance = self._stages("Fitted Q evaluation", self._settings.fqe_steps)
        if not isinstance(policy, Actor):
            candidate = Function(policy, self._processor, self._labels)
            return candidate, self._estimators(_target(candidate, self._processor), objective, advance), self._processor
        processor = policy.processor
        recoded = self._given.recoded(processor.spec if processor.has_spec else None)
        require_fit(processor, recoded.stack_frames(processor.frames))
        estimators = None
        if why_no_estimates(policy.algorithm, self._given, policy.settings) is None:
            data, fit_on = (self._given, None) if held_out is None else (held_out, self._given)
            estimators = estimators_of(policy, data, fit_on, objective.discount, 0, advance)
            estimators = replace(estimators, fqe_steps=self._settings.fqe_steps, horizon=objective.horizon)
        return Trained(policy, self._processor, self._labels), estimators, processor

    def _estimators(self, target: Target, objective: Objective, advance: Advance) -> Estimators:
        with seeded(0, torch.device("cpu")):
            (found,) = transitions_of([self._data], self._processor, target, lambda: None)
        steps = self._settings.fqe_steps
        return Estimators(found, found, objective.discount, steps, 0, advance, self._device, objective.horizon)

    def _warnings(self, candidate: Candidate, gains: dict[str, Estimate]) -> list[str]:
        found = [] if gains.keys() & {"model", "dr"} else [_TOO_WIDE]
        if (count := len(self._data.episode_lengths)) < FEWEST_EPISODES:
            found.append(f"A check takes {FEWEST_EPISODES} episodes, and the log has {count}. More would help.")
        if candidate.is_recurrent:
            found.append(
                "The policy is recurrent, and the learned models see only the present observation, so they miss what "
                "its memory is for. Play it in an environment."
            )
        if candidate.unknown is not None:
            found.append(f"The policy takes the action {candidate.unknown!r}, which the log never takes.")
        if candidate.forbidden and (share := np.mean(candidate.forbidden)) > _MOST_FORBIDDEN:
            found.append(f"In {share:.0%} of states the policy takes an action that the mask forbids.")
        return found

    def _by_fqe(self, estimators: Estimators, objective: Objective, returns: np.ndarray) -> tuple[Estimate, Diagnostic]:
        if objective not in self._logging_values:
            advance = self._stages("Checking FQE on the log's own policy", self._settings.fqe_steps)
            own = self._estimators(lambda obs, mask, logged: (logged[:, None], None), objective, advance)
            # The last step of an episode that was cut off has no next action, so it repeats its own.
            following, ends = own.data.choice.roll(-1, 0), own.data.lengths.cumsum(0) - 1
            following[ends] = own.data.choice[ends]
            data = replace(own.data, next_choice=following)
            self._logging_values[objective] = replace(own, data=data, fit_on=data).start_values.numpy()
        logging = self._logging_values[objective]
        diagnostic = Diagnostic.of(logging.mean(0), returns)
        gain = corrected((estimators.start_values.numpy() - logging).mean(1), 0, diagnostic, "FQE misses")
        return gain.with_warnings(*estimators.estimate("fqe").warnings[:1]), diagnostic

    @cached_property
    def _models(self) -> ModelBased | None:
        if sum(map(math.prod, self._processor.obs_shapes.values())) > MOST_FEATURES:
            return None
        log = EncodedLog(self._data, self._processor, len(self._labels))
        if log.coding.numbers + sum(map(len, log.coding.ranks)) + len(self._labels) > 3 * MOST_FEATURES:
            return None
        return ModelBased(log, self._settings.model_steps, self._device, self._stages, self._cache)


def _target(candidate: Candidate, processor: Processor) -> Target:
    """It also records how often the candidate takes a forbidden action."""

    def target(obs: Tree, mask: Tensor | None, logged: Tensor) -> tuple[Tensor, Tensor | None]:
        actions, _ = candidate.act(Observation(obs, None if mask is None else mask != 0), None)
        if mask is not None:
            is_forbidden = (mask.gather(1, actions[:, None])[:, 0] == 0) & mask.any(1)
            candidate.forbidden.append(float(is_forbidden.float().mean()))
        return greedy_choice(processor.actions.encode(actions).reshape(logged.shape), logged)

    return target


def _doubly_robust(estimators: Estimators, returns: np.ndarray) -> tuple[Estimate, float]:
    """The improvement on a bandit log, and the error that the policy's own return has beyond that."""
    own = estimators.estimate("wdr")
    gain = bootstrap_mean(estimators.doubly_robust_gains(), 0).with_warnings(*own.warnings)
    if own.behaviour == "fitted":  # a model of the logging policy may be wrong in ways that the interval does not show
        gain = gain.widened(SHARED_ERROR * gain.margins[0])
    own_width, gain_width = ((each.high or 0) - (each.low or 0) for each in (own, gain))
    return gain, math.sqrt(max((own_width**2 - gain_width**2) / 4, 1.96**2 * float(returns.var()) / len(returns)))
