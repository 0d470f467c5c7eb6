"""The model-based estimator: a policy and a model of the logging policy are rolled out in the same learned dynamics."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ding_ext.acting.rollout import Acts, State, rollout
from ding_ext.data.order import permutation
from ding_ext.estimates.candidates import Candidate
from ding_ext.estimates.objective import Objective, covered_steps, logged_returns
from ding_ext.estimates.results import Diagnostic, Estimate, Improvement, sampling_error
from ding_ext.estimates.verdict import MORE_VARIETY, SHARED_ERROR, corrected
from ding_ext.models.behaviour import BehaviourPolicy
from ding_ext.models.dynamics import MEMBERS, Dynamics
from ding_ext.models.fitting import BATCH, Advance, Stages, fit_once, fit_rows
from ding_ext.models.outliers import standardiser
from ding_ext.models.world import EncodedLog, LearnedWorld, Rollouts
from ding_ext.spec.inputs import Observation
from ding_ext.training.randomness import seeded
from ding_ext.upload import send

#: Raise this whenever the same log would give other models or results, so that cached ones are not used.
METHOD = 2
_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 25, 300, 9000
#: A policy is rolled out for this many steps for each row of the log, within these bounds.
_STEPS_A_ROW, _MOST_STEPS = 8, 400_000
_FEWEST_ROLLOUTS, _MOST_ROLLOUTS = 128, 8192
_MOST_OUT_OF_DISTRIBUTION = 0.5
_CPU = torch.device("cpu")


class _LoggingPolicy:
    """A model of the logging policy as an actor. It acts on the world's own state, after the `given` conditions."""

    def __init__(self, model: BehaviourPolicy, world: LearnedWorld, given: list[Tensor], device: torch.device) -> None:
        self._model, self._world, self._given, self._device = model, world, given, device
        self._noise = torch.Generator().manual_seed(1)

    def act(self, observation: Observation, state: State | None, reward: Tensor | None = None) -> tuple[Tensor, State]:
        inputs = torch.cat([send(each, self._device) for each in (*self._given, self._world.state)], 1)
        return self._model.sample(inputs, observation.mask, self._noise), State()


def _played(actor: Acts, world: LearnedWorld, advance: Advance) -> Rollouts:
    for _ in rollout(actor, world):
        advance()
    return world.rollouts()


class ModelBased:
    def __init__(
        self, log: EncodedLog, updates: int | None, device: torch.device, stages: Stages, cache: Path | None
    ) -> None:
        """Fit the models to `log`, unless the file `cache` has them."""
        self._log, self._device, self._stages = log, device, stages
        data = log.data
        self._covered = covered_steps(data)
        self._width = 128 if len(data) > 10_000 else 64
        updates = updates or min(max(_EPOCHS * len(data) // BATCH, _FEWEST_UPDATES), _MOST_UPDATES)
        self._behaviour_updates = updates // 3 + 1
        self._logging_rollouts: dict[tuple[Objective, int, bool], Rollouts] = {}

        def fit() -> None:
            self._dynamics.fit(log.steps, updates, stages("Learning models of the log", updates))
            fit_rows(self._behaviour, [log.steps.state, log.steps.action], self._behaviour_updates, lambda: None)

        with seeded(0, _CPU):
            self._dynamics = Dynamics(log.coding, log.actions, log.rewards, log.steps, self._width).to(device)
            self._behaviour = self._new_behaviour(0)
            key = hashlib.sha256(repr((METHOD, data.checksum(), updates)).encode()).hexdigest()
            fit_once(nn.ModuleList([self._dynamics, self._behaviour]), cache, key, fit)

    def improvement(
        self, candidate: Candidate, baseline: Candidate | None, objective: Objective, fresh: np.ndarray
    ) -> Improvement:
        returns = logged_returns(self._log.data, objective)
        gain, _, more = self._improvement(candidate, objective, returns)
        logged = float(returns.mean()) + more
        return Improvement(
            **vars(gain), objective=objective, episodes=len(returns), logged=logged, policy=gain.widened(0, logged)
        )

    def _improvement(
        self, candidate: Candidate, objective: Objective, returns: np.ndarray
    ) -> tuple[Estimate, Diagnostic, float]:
        """Also return the diagnostic, and what the logging policy earns after the steps that the log covers."""
        diagnostic, extrapolated = self._diagnostic(objective, returns, by_return=False)
        # Where several policies wrote the log, one model of them all switches between them within an episode.
        by_return = not diagnostic.passed and self._diagnostic(objective, returns, by_return=True)[0].passed
        if by_return:
            diagnostic, extrapolated = self._diagnostic(objective, returns, by_return=True)
        count = _FEWEST_ROLLOUTS if candidate.is_slow else self._count(objective)
        advance = self._stages("Playing in the learned models", len(objective.weights))
        own = _played(candidate, self._world(objective, count), advance)
        return _difference(own, self._of_logging(objective, count, by_return), diagnostic), diagnostic, extrapolated

    def _diagnostic(self, objective: Objective, returns: np.ndarray, by_return: bool) -> tuple[Diagnostic, float]:
        """It takes twice the rollouts, to start from as many of the log's episodes as it can."""
        count = 2 * self._count(objective)
        found, episodes = self._of_logging(objective, count, by_return), self._episodes(count)
        seen, places = np.unique(episodes, return_inverse=True)
        means = np.bincount(places, found.returns - found.extrapolated) / np.bincount(places)
        diagnostic = Diagnostic.of(means, returns[seen])
        # The bias is assumed to go on at the same rate after the steps that the log covers.
        factor = float(objective.weights.sum() / objective.weights[: int(min(self._covered, objective.horizon))].sum())
        scaled = replace(diagnostic, bias=diagnostic.bias * factor, noise=diagnostic.noise * factor)
        return scaled, float(found.extrapolated.mean())

    def _of_logging(self, objective: Objective, count: int, by_return: bool) -> Rollouts:
        """Rollouts of the logging policy's model; `by_return`, of the one that is also given its episode's return."""
        if (key := (objective, count, by_return)) not in self._logging_rollouts:
            world = self._world(objective, count)
            behaviour, returns = self._conditioned if by_return else (self._behaviour, None)
            given = [] if returns is None else [returns[self._episodes(count)]]
            advance = self._stages("Checking the models on the log's own policy", len(objective.weights))
            self._logging_rollouts[key] = _played(_LoggingPolicy(behaviour, world, given, self._device), world, advance)
        return self._logging_rollouts[key]

    @cached_property
    def _conditioned(self) -> tuple[BehaviourPolicy, Tensor]:
        """The return-conditioned model of the logging policy, and the (episodes, 1) standardised returns."""
        log, updates = self._log, self._behaviour_updates
        returns = torch.tensor(log.returns, dtype=torch.float32)[:, None]
        returns = standardiser(returns)(returns)
        state = torch.cat([returns.repeat_interleave(torch.tensor(log.data.episode_lengths), 0), log.steps.state], 1)
        with seeded(2, _CPU):
            behaviour = self._new_behaviour(1)
            advance = self._stages("Cloning the log's policies by return", updates)
            fit_rows(behaviour, [state, log.steps.action], updates, advance)
        return behaviour, returns

    def _new_behaviour(self, conditions: int) -> BehaviourPolicy:
        encoder = self._dynamics.encoder
        return BehaviourPolicy(conditions + encoder.outputs, self._log.actions, self._width, encoder).to(self._device)

    def _world(self, objective: Objective, count: int) -> LearnedWorld:
        return LearnedWorld(self._log, self._dynamics, self._episodes(count), objective.weights, self._covered)

    def _count(self, objective: Objective) -> int:
        steps = min(_MOST_STEPS, _STEPS_A_ROW * len(self._log.data))
        count = min(max(steps // len(objective.weights), _FEWEST_ROLLOUTS), _MOST_ROLLOUTS)
        return count - count % MEMBERS

    def _episodes(self, count: int) -> np.ndarray:
        """Where that many rollouts start. With few start states, every ensemble member rolls out from all of them."""
        episodes = permutation(len(self._log.starts), 0, "starts")
        repeats = MEMBERS if len(episodes) * MEMBERS <= count else 1
        return np.resize(episodes, count // repeats).repeat(repeats)


def _difference(own: Rollouts, logging: Rollouts, diagnostic: Diagnostic) -> Estimate:
    """The improvement of one policy's rollouts over the logging policy's, from the same start states."""
    penalty = own.penalty - logging.penalty
    # A policy earns nothing by staying in distribution more than the logging policy does.
    gains = own.pessimistic - logging.pessimistic + min(penalty, 0)
    found = corrected(gains.reshape(-1, MEMBERS).mean(0), sampling_error(gains), diagnostic, "the learned models miss")
    value, below, above = found.widened(SHARED_ERROR * float(own.assumed.mean())).margins
    found = found.with_margins(value, below, above + 2 * max(penalty, 0))
    share = own.share_out_of_distribution
    if share - logging.share_out_of_distribution <= _MOST_OUT_OF_DISTRIBUTION:
        return found
    return found.with_warnings(f"The learned models disagree on {share:.0%} of the policy's steps. {MORE_VARIETY}")
