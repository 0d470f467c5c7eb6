"""Checks a model-based estimate against the log's real steps, as the doubly robust estimator does.

The models' error in a policy's return is the sum, over the steps that it takes, of their error in one step's reward
plus the next state's value (Kallus and Uehara, 2020). The log shows that error at its own rows, each predicted by the
member that never saw it. The rows are weighted so that their mean features match those of the policy's steps, with the
least variance (Duan and Wang, 2020). The weighted error corrects the estimate, and its spread over episodes is the
sampling error. What no weighting can match is what the log cannot tell.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_ext.estimates.candidates import Candidate
from ding_ext.models.learned import LearnedModels
from ding_ext.models.networks import RandomFeatures
from ding_ext.models.world import Rollouts
from ding_ext.upload import send

_STATE_FEATURES, _ACTION_FEATURES = 96, 256
#: The next states that are drawn for each row, to take the models' mean.
_DRAWS = 3
_VALUE_RIDGES, _LEAST_RIDGE = (3e-4, 3e-3, 3e-2, 0.3), 1e-2
#: In rows. The models have fitted the log, so their mean error is taken to be well below one step's noise.
_CORRECTION_RIDGE = 20.0
#: A discrete action has next to no chance below this share of an even one's. A continuous one has, if it is this many
#: times as far from the logger's mean as 99% of the logged ones are.
_LEAST_CHANCE, _FURTHEST = 0.02, 3.0
#: So many steps, and parts of an action, are tested one by one for a trace in the errors.
_MOST_TESTED, _STANDARD_ERRORS = 32, 4.5
#: Errors that add up to less than this share of the spread of the returns hide no effect that matters.
_SLIGHT = 0.05


@dataclass(frozen=True)
class Correction:
    #: For each scored episode. Their sum is to be added to the models' return.
    by_episode: np.ndarray
    #: The features of the policy's steps that the whole log cannot match, times how much each may matter.
    unmatched: np.ndarray
    #: The share of the log's rows that were scored.
    share_scored: float
    #: The share of the policy's steps whose action the logger gives next to no chance.
    share_outside: float
    #: The share whose action lies further from the logger's mean than 99% of the logged ones do.
    share_unusual: float
    #: The models' error at each row of a sample of the log.
    errors: Tensor
    #: The part of each checked episode's return that the models did not foresee, and those episodes' weights.
    surprises: np.ndarray
    weights: np.ndarray


class Trace(NamedTuple):
    """How far the models' errors go with something that they should not. Both figures are 0 within chance."""

    correlation: float = 0.0
    #: How much an episode's errors would change if each such cause went from its least logged value to its greatest.
    effect: float = 0.0


class Corrector:
    def __init__(self, models: LearnedModels) -> None:
        self.models = models
        log, history = models.log, models.dynamics.history
        self._encoder = log.history(0).encoder
        steps = models.steps.at(log.sample())
        states, actions = self._encoder(steps.state), log.actions.encode(steps.action)
        groups = [history.times, history.size - history.times, self._encoder.outputs]
        self._of_state = RandomFeatures(states, groups, _STATE_FEATURES)
        both = torch.cat([states, actions - actions.mean(0)], 1)
        self._of_action = RandomFeatures(both, [*groups, actions.shape[1]], _ACTION_FEATURES)
        self._action_variance = actions.var(0, correction=0).sum().clamp(min=1e-12)
        self._all = _Rows(self, log.sample())
        self._fresh, self._returns = self._all, log.returns
        #: The share of a continuous action's spread that is left, at the median, once the state has predicted it.
        self.exploration = 1.0
        if steps.action.is_floating_point() and actions.shape[1] > (labels := sum(log.actions.label_counts)):
            spread = actions[:, labels:].var(0, correction=0).sum().clamp(min=1e-12).sqrt()
            self.exploration = float(self._all.departures[:, labels:].norm(dim=1).median() / spread)

    def of_limited(self, place: int, less: float) -> "Corrector":
        """With a limited column, less that much, in place of the reward."""
        other: Corrector = copy.copy(self)
        log = self.models.log
        values = log.limited[:, place] - less
        other._all = other._fresh = self._all.with_rewards(values[self._all.rows], self._all.limited_errors[:, place])
        other._returns = np.add.reduceat(values.double().numpy(), log.starts)
        return other

    def state_features(self, state: Tensor) -> Tensor:
        return self._of_state(self._encoder(state))

    def action_features(self, state: Tensor, departure: Tensor) -> Tensor:
        """An action counts by its departure from the logger's mean, which is all that can show its effect."""
        return self._of_action(torch.cat([self._encoder(state), departure], 1))

    def departures(self, state: Tensor, action: Tensor) -> Tensor:
        mean = self.models.behaviour.mean(send(state, self.models.device))
        return (self.models.behaviour.actions.encode(send(action, self.models.device)) - mean).cpu()

    def of(
        self, played: Rollouts, candidate: Candidate | None, discount: float, fresh: np.ndarray | None
    ) -> Correction:
        """Only the `fresh` episodes, or with None all, correct the estimate. A `candidate` is checked for having
        learned the log's noise.
        """
        log, everything = self.models.log, self._all
        if not torch.equal(rows := log.sample(fresh), self._fresh.rows):
            self._fresh = everything if torch.equal(rows, everything.rows) else _Rows(self, rows)
        scored, (state, action, *_) = self._fresh, played.steps
        discount *= max(1 - 2 * played.share_cut_off, 0)  # on average, half of the horizon is left
        state_features, departures = self.state_features(state), self.departures(state, action)
        values = discount * self._values(played, state_features, discount)
        target = played.visits @ self.action_features(state, departures)

        errors = everything.errors(values)
        noise, signal = float(errors.var(correction=0)), everything.signal(values, discount)
        ridge = max(noise / (signal or 1), _LEAST_RIDGE)
        unmatched = _solve(everything.gram, target, ridge) * ridge * signal**0.5

        features, gram = scored.features, scored.gram
        if candidate is not None and not candidate.remembers:
            # A policy may have learned the log's noise, row by row. Only its own actions at those rows can show that.
            own = self.departures(scored.steps.state, scored.actions_of(candidate))
            agreement = (scored.departures * own).sum(1, keepdim=True) / self._action_variance
            features = torch.cat([features, agreement * scored.state_features], 1)
            distance = departures.square().sum(1) / self._action_variance
            target = torch.cat([target, (played.visits * distance) @ state_features])
            gram = features.T @ (scored.weights[:, None] * features)
        solution = _solve(gram, target, _CORRECTION_RIDGE)
        weighted = scored.weights * (features @ solution) * scored.errors(values)

        return Correction(
            by_episode=np.bincount(scored.episodes, weighted),
            unmatched=unmatched.numpy(),
            share_scored=len(scored.rows) / len(log.data),
            share_outside=float(played.visits @ self._outside(action, departures).float() / played.visits.sum()),
            share_unusual=float(played.visits @ self._further(departures, 1).float() / played.visits.sum()),
            errors=errors,
            surprises=np.bincount(everything.episodes, errors * discount ** log.timesteps[everything.rows]),
            weights=np.bincount(everything.episodes, everything.weights) / np.bincount(everything.episodes),
        )

    def unexplained(self, logging: Correction) -> tuple[Trace, Trace]:
        """How far the models' errors under the logging policy go with two things that sound models leave no trace of.

        The first is any earlier action's departure, as with a payoff that comes later than the history reaches. The
        second is what the logged propensities know beyond the state.
        """
        rows, log, errors = self._all, self.models.log, logging.errors
        timesteps, episodes = log.timesteps[rows.rows], rows.episodes
        departures = rows.departures[:, rows.departures.var(0).argsort(descending=True)[:_MOST_TESTED]]
        # An error that the present state accounts for is a poor fit, which the correction sees, and hides nothing.
        fitted = rows.features @ _solve(rows.gram, rows.features.T @ (rows.weights * errors), 1.0)
        totals = (errors - fitted).double().cumsum(0)
        lasts = torch.arange(len(errors)) - timesteps + torch.bincount(episodes)[episodes] - 1
        later, departures = _centred((totals[lasts] - totals).float(), timesteps), _centred(departures, timesteps)
        by_step = torch.stack([timesteps.clamp(max=_MOST_TESTED) + 1, torch.zeros_like(timesteps)])
        delayed = Trace(*map(max, *(_trace(departures, later, episodes, groups) for groups in by_step)))
        if later.square().mean() < _SLIGHT**2 * self._returns.var():
            delayed = Trace()
        if "action_logp" not in log.data.log.columns:
            return delayed, Trace()
        state, action = (send(each, self.models.device) for each in rows.steps[:2])
        logged = log.data[rows.rows]["action_logp"].reshape(-1)
        surprise = (self.models.behaviour.log_prob(state, action).cpu() - logged).clamp(-2, 2)
        surprise = (surprise - surprise.mean())[:, None] * departures
        return delayed, _trace(surprise, errors, episodes, by_step[1])

    def _values(self, played: Rollouts, features: Tensor, discount: float) -> Tensor:
        """The coefficients of the policy's value in the models, by least-squares temporal differences."""
        steps, weighted = played.steps, (played.visits / played.visits.sum())[:, None] * features
        following = discount * (1 - steps.done[:, None]) * self.state_features(steps.next_state)
        matrix, target = (weighted.T @ (features - following)).double(), (steps.reward @ weighted).double()
        largest = max(np.abs(played.returns).max(), np.abs(self._returns).max())
        for ridge in _VALUE_RIDGES:  # the matrix may be nearly singular, and the values then wild
            penalties = torch.full((len(matrix),), ridge).index_fill_(0, torch.tensor(0), 1e-8)
            values = torch.linalg.solve(matrix + penalties.diag(), target).float()
            if (self._all.state_features @ values).std(correction=0) <= largest:
                break
        return values

    def _outside(self, action: Tensor, departures: Tensor) -> Tensor:
        """Each part of an action goes by the rule of its own kind."""
        counts = self.models.log.actions.label_counts if action.is_floating_point() else departures.shape[1:]
        labels = departures[:, : sum(counts)].split(list(counts), 1) if counts else ()
        rare = [1 - each.amax(1) < _LEAST_CHANCE / each.shape[1] for each in labels]
        return torch.stack([*rare, self._further(departures, _FURTHEST) & action.is_floating_point()]).any(0)

    def _further(self, departures: Tensor, times: float) -> Tensor:
        """Whether an action's numbers are that many times as far from the logger's mean as 99% of the logged are."""
        labels = sum(self.models.log.actions.label_counts)
        own, logged = (each[:, labels:].norm(dim=1) for each in (departures, self._all.departures))
        return own > times * logged.quantile(0.99)


def _centred(values: Tensor, groups: Tensor) -> Tensor:
    sums = values.new_zeros(int(groups.max()) + 1, *values.shape[1:]).index_add_(0, groups, values)
    return values - sums[groups] / torch.bincount(groups)[groups].view(-1, *[1] * (values.ndim - 1))


def _trace(causes: Tensor, effects: Tensor, episodes: Tensor, groups: Tensor) -> Trace:
    """Its correlation is the largest of any column of `causes` with the effects, within any group of rows.

    Each episode counts once: its products are summed for the test, and its causes for the correlation.
    """
    shape = int(episodes.max()) + 1, int(groups.max()) + 1

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(*shape, *values.shape[1:]).index_put_((episodes, groups), values, accumulate=True)

    products = summed(causes * (effects - effects.mean())[:, None])
    real = products.sum(0).abs() * (products.sum(0).abs() > _STANDARD_ERRORS * products.norm(dim=0))
    counts, squares = summed(torch.ones_like(effects)), summed(causes.square()).sum(0)
    widest = squares.amax(1, keepdim=True)  # a column that hardly varies is no action of the logger's
    scale = (widest * (summed(effects.square()) / counts.clamp(min=1)).sum(0)[:, None]).sqrt()
    slopes, spans = real / squares.clamp(min=1e-30), causes.amax(0) - causes.amin(0)
    return Trace(float((real / scale.clamp(min=1e-30)).max()), float(counts.amax(0) @ slopes @ spans))


def _solve(gram: Tensor, target: Tensor, ridge: float) -> Tensor:
    return torch.linalg.solve(gram.double() + ridge * torch.eye(len(gram)), target.double()).float()


class _Rows:
    """Some of the log's rows, with all that does not depend on the policy."""

    def __init__(self, corrector: Corrector, rows: Tensor) -> None:
        models, log = corrector.models, corrector.models.log
        self._log, self.rows, self.steps, self.weights = log, rows, models.steps.at(rows), log.weights[rows]
        self.episodes = log.episodes[rows].unique(return_inverse=True)[1]
        state, action, reward, after, done = self.steps
        self.departures = corrector.departures(state, action)
        self.state_features = corrector.state_features(state)
        self.features = corrector.action_features(state, self.departures)
        after = log.history(models.dynamics.history.length, *models.clocks).advanced(state, action, after)
        self._following = (1 - done[:, None]) * corrector.state_features(after)

        padded, places = log.by_fold(rows)
        self._unforeseen, noise = self._following.clone(), torch.Generator().manual_seed(0)
        self.limited_errors, taken = log.limited[rows], models.steps.at(padded)[:2]
        for _ in range(_DRAWS):
            found = models.dynamics.sample(*taken, noise, compare=False)
            if models.limited is not None:
                self.limited_errors -= models.limited(*taken, found.next_state)[places] / _DRAWS
            features = corrector.state_features(found.next_state.cpu()[places])
            self._unforeseen -= (1 - found.termination[places, None]) * features / _DRAWS
        self._reward_errors = reward - found.reward[places]

    def with_rewards(self, rewards: Tensor, errors: Tensor) -> "_Rows":
        other: _Rows = copy.copy(self)
        other.steps, other._reward_errors = self.steps._replace(reward=rewards), errors
        return other

    @cached_property
    def gram(self) -> Tensor:
        return self.features.T @ (self.weights[:, None] * self.features)

    def errors(self, values: Tensor) -> Tensor:
        """(N,) in the reward plus the next state's value, which has these coefficients."""
        return self._reward_errors + self._unforeseen @ values

    def signal(self, values: Tensor, discount: float) -> float:
        """How much a state and an action may matter: the variance of the reward, plus that of the advantage."""
        reward = self.steps.reward
        advantages = reward + self._following @ values - self.state_features @ values / (discount or 1)
        return float(reward.var(correction=0) + advantages.var(correction=0))

    def actions_of(self, candidate: Candidate) -> Tensor:
        logged = self.steps.action
        history = candidate.history_at(self._log.data, self.rows.numpy())
        seen = replace(self._log.observation(self.steps.state), history=history)
        return candidate.act(seen, None)[0].reshape(logged.shape).to(logged.dtype)
