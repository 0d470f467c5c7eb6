"""The estimator for episodes: a policy and its baseline are rolled out in the same learned dynamics, and the difference
is corrected by the log's real steps.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_ext.acting.rollout import Acts, State, rollout
from ding_ext.data.order import permutation
from ding_ext.estimates import limits
from ding_ext.estimates.candidates import Candidate
from ding_ext.estimates.correction import Corrector
from ding_ext.estimates.difference import Valued, difference, over_the_log
from ding_ext.estimates.objective import Objective, covered_steps, logged_returns
from ding_ext.estimates.results import Diagnostic, HiddenBias, Improvement, LimitEstimate, sampling_error
from ding_ext.estimates.sensitivity import hidden_bias
from ding_ext.estimates.support import (
    at_risk,
    doubts,
    held_out_beyond,
    lack_of_exploration,
    outgrows_the_log,
    outlives_the_log,
    signs_of_bias,
)
from ding_ext.models.behaviour import BehaviourPolicy
from ding_ext.models.dynamics import MEMBERS
from ding_ext.models.fitting import Stages
from ding_ext.models.learned import LearnedModels
from ding_ext.models.world import LearnedWorld, Rollouts
from ding_ext.spec.inputs import Observation
from ding_ext.training.randomness import seeded
from ding_ext.upload import send

#: A policy is rolled out for this many steps for each row of the log, within these bounds.
_STEPS_A_ROW, _FEWEST_STEPS, _MOST_STEPS = 8, 40_000, 300_000
_FEWEST_ROLLOUTS, _MOST_ROLLOUTS = 128, 8192
#: Limits on an endless log are checked over this many of its stretches.
_STRETCHES = 4


class _LoggingPolicy:
    """A model of the logging policy as an actor. It acts on the world's own state, after the `given` conditions."""

    def __init__(self, model: BehaviourPolicy, world: LearnedWorld, given: list[Tensor], device: torch.device) -> None:
        self._model, self._world, self._given, self._device = model, world, given, device
        self._noise = torch.Generator().manual_seed(1)

    def act(self, observation: Observation, state: State | None, reward: Tensor | None = None) -> tuple[Tensor, State]:
        inputs = torch.cat([send(each, self._device) for each in (*self._given, self._world.state)], 1)
        return self._model.sample(inputs, observation.mask, self._noise), State()


class _Reference(NamedTuple):
    """What every policy is compared with. It depends only on the log, and on which episodes are scored."""

    logging: Valued
    #: The log's mean return, and how far the models miss it.
    logged: float
    diagnostic: Diagnostic
    doubts: list[str]
    usual_beyond: np.ndarray
    #: What a choice takes off every estimate, for signs of bias.
    price: float | None


class ModelBased:
    def __init__(self, models: LearnedModels, stages: Stages) -> None:
        self._models, self._log, self._stages = models, models.log, stages
        self._corrector, self.data = Corrector(models), models.log.data
        self._covered = covered_steps(self.data)
        self._logging_rollouts: dict[tuple[Objective, int, bool], Rollouts] = {}
        self._references: dict[tuple[Objective, int, bytes], _Reference] = {}
        self._limit_references: dict[tuple[Objective, int, int], tuple[Valued, list[str]]] = {}

    def improvement(
        self, candidate: Candidate, baseline: Candidate | None, objective: Objective, fresh: np.ndarray
    ) -> Improvement:
        count = _FEWEST_ROLLOUTS if candidate.is_slow or (baseline and baseline.is_slow) else self._count(objective)
        if (key := (objective, count, fresh.tobytes())) not in self._references:
            self._references[key] = self._reference(objective, count, fresh)
        logging, logged, diagnostic, of_the_log, usual_beyond, price = self._references[key]

        def valued(policy: Candidate) -> Valued:
            played = self._played(policy, self._world(objective, count), objective, "Playing in the learned models")
            return Valued(played, self._corrector.of(played, policy, objective.discount, fresh))

        most = self._log.reward_span * float(objective.weights.sum())
        own = valued(candidate)
        gain, other = over_the_log(difference(own, logging, most), diagnostic), logging
        found = of_the_log or doubts(self._log, own, logging, usual_beyond, "policy", -(gain.high or 0))
        gain = gain.with_warnings(*found)
        starts = np.unique(self._episodes(count), return_inverse=True)[1]
        by_start = np.bincount(starts, own.played.returns) / np.bincount(starts)
        policy, rivals = gain.widened(sampling_error(by_start) if starts.any() else 0, shift=logged), None
        if baseline is not None:
            other = valued(baseline)
            gain = difference(own, other, most).with_warnings(*policy.warnings)
            if not of_the_log:
                gain = gain.with_warnings(*doubts(self._log, other, logging, usual_beyond, "baseline", gain.low or 0))
            rivals = policy.margins[0] - gain.margins[0]
        outlives = outlives_the_log(self._log, objective, own.played, other.played, gain)
        outlives += outgrows_the_log(self._models, objective, own.played)
        gain = gain.with_warnings(*outlives)
        risk, rivals_risk = (at_risk(self._corrector, each, logging, usual_beyond) for each in (own, other))
        uses = self._limits([(candidate, own), *([(baseline, other)] if baseline else [])], objective, count)
        of_policy = of_the_log or doubts(self._log, own, logging, usual_beyond, "policy", -math.inf) if uses else []
        bias = None
        if "action_logp" not in self.data.log.columns:
            bias = HiddenBias(hidden_bias(gain, logging.correction.surprises, 1.0, logging.correction.weights))
        return Improvement(
            **vars(gain),
            objective=objective,
            episodes=len(self._log.starts),
            logged=logged,
            policy=policy,
            baseline=rivals,
            hidden_bias=bias,
            by_estimator={"model": policy},
            checks={"model": logged + diagnostic.bias},
            share_outside=own.correction.share_outside,
            at_risk=None if outlives or price is None or risk is None or rivals_risk is None else risk + price,
            limits=[replace(each, warnings=of_policy or each.warnings) for each in uses],
        )

    def _limits(self, sides: list[tuple[Candidate, Valued]], objective: Objective, count: int) -> list[LimitEstimate]:
        """`sides` are the policy, and any baseline, with their rollouts for the return."""
        if not (places := range(self._log.limited.shape[1])):
            return []
        played = [each.played for _, each in sides]
        # Every step counts alike, and an endless process has time to settle under the policy.
        whole = Objective(objective.horizon * (_STRETCHES if self.data.log.stretch else 1), 1.0)
        if whole != objective:
            count = min(count, self._count(whole))
            played = [self._played(each, self._world(whole, count), whole, "Checking the limits") for each, _ in sides]
        found = []
        for place in places:
            if (key := (whole, count, place)) not in self._limit_references:
                corrector, logging = limits.valued(self._corrector, self._of_logging(whole, count, False), place)
                self._limit_references[key] = logging, signs_of_bias(corrector, logging)[0]
            logging, warnings = self._limit_references[key]
            own = limits.of_rollouts(self._corrector, played[0], logging, place).with_warnings(*warnings)
            baseline = limits.mean_in(played[1], place) if played[1:] else None
            found.append(limits.described(self.data, place, own, baseline))
        return found

    def _reference(self, objective: Objective, count: int, fresh: np.ndarray) -> _Reference:
        data = self.data  # the models supply what follows the steps that it covers
        returns = logged_returns(data, replace(objective, horizon=int(min(objective.horizon, self._covered))))
        diagnostic, by_return = self._diagnostic(objective, returns, by_return=False), False
        # Where several policies wrote the log, one model of them all switches between them within an episode.
        if not diagnostic.passed and (second := self._diagnostic(objective, returns, by_return=True)).passed:
            diagnostic, by_return = second, True
        played = replace(self._of_logging(objective, count, by_return), forgone=0.0)  # the diagnostic checks its ends
        logging = Valued(played, self._corrector.of(played, None, objective.discount, fresh))
        logged = float(np.average(returns, weights=data.start_weights) + played.extrapolated.mean())
        bias, price = signs_of_bias(self._corrector, logging)
        found = lack_of_exploration(self._corrector) or bias
        return _Reference(logging, logged, diagnostic, found, held_out_beyond(self._log), price)

    def _diagnostic(self, objective: Objective, returns: np.ndarray, by_return: bool) -> Diagnostic:
        count = self._count(objective)
        found = self._of_logging(objective, count, by_return)
        seen, places = np.unique(self._episodes(count), return_inverse=True)
        visits = np.bincount(places)
        means = np.bincount(places, found.returns - found.extrapolated) / visits
        diagnostic = Diagnostic.of(means, returns[seen], visits)
        # The bias is assumed to go on at the same rate after the steps that the log covers.
        factor = float(objective.weights.sum() / objective.weights[: int(min(self._covered, objective.horizon))].sum())
        return replace(diagnostic, bias=diagnostic.bias * factor, noise=diagnostic.noise * factor)

    def _of_logging(self, objective: Objective, count: int, by_return: bool) -> Rollouts:
        """Rollouts of the logging policy's model; `by_return`, of the one that is also given its episode's return."""
        if (key := (objective, count, by_return)) not in self._logging_rollouts:
            world, models = self._world(objective, count), self._models
            with seeded(2, torch.device("cpu")):
                behaviour, returns = models.behaviour_by_return if by_return else (models.behaviour, None)
            given = [] if returns is None else [returns[self._episodes(count)]]
            actor, label = _LoggingPolicy(behaviour, world, given, models.device), "Playing the log's own policy"
            self._logging_rollouts[key] = self._played(actor, world, objective, label)
        return self._logging_rollouts[key]

    def _played(self, actor: Acts, world: LearnedWorld, objective: Objective, label: str) -> Rollouts:
        advance = self._stages(label, len(objective.weights))
        for _ in rollout(actor, world):
            advance()
        return world.rollouts()

    def _world(self, objective: Objective, count: int) -> LearnedWorld:
        starts = self._models.steps.state[self._log.starts[self._episodes(count)]]
        return LearnedWorld(
            self._log, self._models.dynamics, starts, objective.weights, self._covered, self._models.limited
        )

    def _count(self, objective: Objective) -> int:
        steps = min(max(_STEPS_A_ROW * len(self.data), _FEWEST_STEPS), _MOST_STEPS)
        count = min(max(steps // len(objective.weights), _FEWEST_ROLLOUTS), _MOST_ROLLOUTS)
        return count - count % MEMBERS

    def _episodes(self, count: int) -> np.ndarray:
        """Where that many rollouts start, by the episodes' weights. With few, every member rolls out from all."""
        episodes = permutation(len(self._log.starts), 0, "starts")
        repeats = MEMBERS if len(episodes) * MEMBERS <= count else 1
        shares = self.data.start_weights[episodes].cumsum(dtype=np.float64)
        marks = (np.arange(count // repeats) + 0.5) / (count // repeats) * shares[-1]
        return episodes[shares.searchsorted(marks)].repeat(repeats)
