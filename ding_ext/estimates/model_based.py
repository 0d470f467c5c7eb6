"""The estimator for episodes: a policy and its baseline are rolled out in the same learned dynamics, and the difference
is corrected by the log's real steps.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ding_ext.acting.rollout import Acts, State, rollout
from ding_ext.data.order import permutation
from ding_ext.estimates.candidates import Candidate
from ding_ext.estimates.correction import Correction, Corrector
from ding_ext.estimates.objective import Objective, covered_steps, logged_returns
from ding_ext.estimates.results import MORE_VARIETY, Diagnostic, Estimate, HiddenBias, Improvement, sampling_error
from ding_ext.estimates.sensitivity import hidden_bias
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
#: An ensemble's members share errors that their spread does not show. This share of a figure is allowed for those.
_SHARED_ERROR = 0.25
#: The shares of a trusted policy's steps, beyond the logging policy's own: on which the members disagree, whose action
#: the logger never takes, and that go beyond a logged range.
_MOST_DISPUTED, _MOST_OUTSIDE, _MOST_BEYOND = 0.5, 0.25, 0.001
_LEAST_EXPLORATION = 0.05


@dataclass(frozen=True)
class _Valued:
    played: Rollouts
    correction: Correction


class _LoggingPolicy:
    """A model of the logging policy as an actor. It acts on the world's own state, after the `given` conditions."""

    def __init__(self, model: BehaviourPolicy, world: LearnedWorld, given: list[Tensor], device: torch.device) -> None:
        self._model, self._world, self._given, self._device = model, world, given, device
        self._noise = torch.Generator().manual_seed(1)

    def act(self, observation: Observation, state: State | None, reward: Tensor | None = None) -> tuple[Tensor, State]:
        inputs = torch.cat([send(each, self._device) for each in (*self._given, self._world.state)], 1)
        return self._model.sample(inputs, observation.mask, self._noise), State()


class ModelBased:
    def __init__(self, models: LearnedModels, stages: Stages) -> None:
        self._models, self._log, self._stages = models, models.log, stages
        self._corrector = Corrector(models)
        self._covered = covered_steps(self._log.data)
        self._logging_rollouts: dict[tuple[Objective, int, bool], Rollouts] = {}

    def improvement(
        self, candidate: Candidate, baseline: Candidate | None, objective: Objective, fresh: np.ndarray
    ) -> Improvement:
        data, returns = self._log.data, logged_returns(self._log.data, objective)
        count = _FEWEST_ROLLOUTS if candidate.is_slow or (baseline and baseline.is_slow) else self._count(objective)
        # Where several policies wrote the log, one model of them all switches between them within an episode.
        by_return = (
            not self._diagnostic(objective, returns, False).passed and self._diagnostic(objective, returns, True).passed
        )
        diagnostic = self._diagnostic(objective, returns, by_return)

        def valued(each: Candidate | None) -> _Valued:
            if each is None:
                played = self._of_logging(objective, count, by_return)
            else:
                played = self._played(each, self._world(objective, count), objective, "Playing in the learned models")
            return _Valued(played, self._corrector.of(played, each, objective.discount, fresh))

        logging, own = valued(None), valued(candidate)
        logged = float(np.average(returns, weights=data.episode_weights) + logging.played.extrapolated.mean())
        gain = _over_the_log(_difference(own, logging), diagnostic)
        policy = gain.widened(0, shift=logged).with_warnings(*self._doubts(own, logging, "policy", -(gain.high or 0)))
        gain, rivals = replace(gain, warnings=policy.warnings), None
        if baseline is not None:
            other = valued(baseline)
            gain = _difference(own, other)
            gain = gain.with_warnings(
                *dict.fromkeys([*policy.warnings, *self._doubts(other, logging, "baseline", gain.low or 0)])
            )
            rivals = policy.margins[0] - gain.margins[0]
        bias = None
        if "action_logp" not in data.log.columns:
            bias = HiddenBias(hidden_bias(gain, logging.correction.surprises, 1.0, logging.correction.weights))
        return Improvement(
            **vars(gain),
            objective=objective,
            episodes=len(returns),
            logged=logged,
            policy=policy,
            baseline=rivals,
            hidden_bias=bias,
            by_estimator={"model": policy},
            checks={"model": logged + diagnostic.bias},
            share_outside=own.correction.share_outside,
        )

    def _doubts(self, own: _Valued, logging: _Valued, role: str, behind: float) -> list[str]:
        """Why the log cannot speak for this policy, which is at least that far `behind` its rival."""
        found, played = [], own.played
        if (left := self._corrector.exploration) < _LEAST_EXPLORATION:
            return [
                f"The logger hardly explored: the state and its history predict all but {left:.1%} of its actions' spread, "
                "so the log cannot show what another action does. Add some random noise to the actions, and log again."
            ]
        if (share := own.correction.share_outside) - logging.correction.share_outside > _MOST_OUTSIDE:
            found.append(
                f"In {share:.0%} of its steps the {role} takes an action that the log never takes in such states."
            )
        share = played.share_out_of_distribution
        if share - logging.played.share_out_of_distribution > _MOST_DISPUTED:
            found.append(f"The learned models disagree on {share:.0%} of the {role}'s steps.")
        excess = played.shares_beyond - 3 * np.maximum(logging.played.shares_beyond, self._held_out_beyond())
        places = [each for each in np.argsort(-excess)[:3] if excess[each] > _MOST_BEYOND]
        # A loss stands if even the log's whole range of rewards, on each step out there, would not make up for it.
        steps_beyond = min(played.shares_beyond.sum(), 1) * float(played.visits.sum())
        if places and behind < steps_beyond * self._log.reward_span:
            named = ", ".join(f"{self._log.names[each]} in {played.shares_beyond[each]:.1%}" for each in places)
            gain = float((played.returns - logging.played.returns).mean())
            found.append(
                f"The {role} goes beyond the range that the log has seen: {named} of its steps. "
                f"If nothing changes out there, it gains {gain:+.4g} over the log."
            )
        return [*found[:-1], f"{found[-1]} {MORE_VARIETY}"] if found else []

    def _held_out_beyond(self) -> np.ndarray:
        """For each part of a state and the reward, the share of the log's steps that lie beyond the range of all the other episodes."""
        steps, episodes = self._log.steps, self._log.episodes
        values = torch.cat([steps.next_state, steps.reward[:, None]], 1)
        both = torch.stack([values, -values])
        of_others = both.masked_fill(episodes[:, None] == episodes[both.argmax(1, keepdim=True)], -math.inf).amax(
            1, True
        )
        return (both > of_others).any(0).float().mean(0).numpy()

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
            actor = _LoggingPolicy(
                behaviour, world, [] if returns is None else [returns[self._episodes(count)]], models.device
            )
            self._logging_rollouts[key] = self._played(
                actor, world, objective, "Checking the models on the log's own policy"
            )
        return self._logging_rollouts[key]

    def _played(self, actor: Acts, world: LearnedWorld, objective: Objective, label: str) -> Rollouts:
        advance = self._stages(label, len(objective.weights))
        for _ in rollout(actor, world):
            advance()
        return world.rollouts()

    def _world(self, objective: Objective, count: int) -> LearnedWorld:
        starts = self._models.steps.state[self._log.starts[self._episodes(count)]]
        return LearnedWorld(self._log, self._models.dynamics, starts, objective.weights, self._covered)

    def _count(self, objective: Objective) -> int:
        steps = min(max(_STEPS_A_ROW * len(self._log.data), _FEWEST_STEPS), _MOST_STEPS)
        count = min(max(steps // len(objective.weights), _FEWEST_ROLLOUTS), _MOST_ROLLOUTS)
        return count - count % MEMBERS

    def _episodes(self, count: int) -> np.ndarray:
        """Where that many rollouts start, by the episodes' weights. With few, every member rolls out from all."""
        episodes = permutation(len(self._log.starts), 0, "starts")
        repeats = MEMBERS if len(episodes) * MEMBERS <= count else 1
        shares = self._log.data.episode_weights[episodes].cumsum(dtype=np.float64)
        marks = (np.arange(count // repeats) + 0.5) / (count // repeats) * shares[-1]
        return episodes[shares.searchsorted(marks)].repeat(repeats)


def _difference(own: _Valued, other: _Valued) -> Estimate:
    """The improvement of one policy over another, from the same start states and random numbers."""
    gains = own.played.pessimistic - other.played.pessimistic
    # A policy earns nothing by staying in distribution more than the other does.
    in_models = float(gains.mean()) + min(own.played.penalty - other.played.penalty, 0)
    spread = max(2 * float(gains.reshape(-1, MEMBERS).mean(0).std(ddof=1)), sampling_error(gains))
    spread = math.hypot(spread, _SHARED_ERROR * in_models, _SHARED_ERROR * float(own.played.assumed.mean()))

    corrections = own.correction.by_episode - other.correction.by_episode
    correction, count = float(corrections.sum()), len(corrections)
    sampling = abs(correction)
    if count > 1:
        sampling = float(stats.t.ppf(0.975, count - 1) * corrections.std(ddof=1)) * math.sqrt(count)
    # The correction is a noisy reading of the models' error, and is shrunk as such. That error is expected to be about
    # as large as the members' spread, and twice the sampling error of the whole log, whose noise they may have learned.
    expected = spread**2 + 4 * own.correction.share_scored * sampling**2
    share = expected / (expected + sampling**2 or 1)
    value = in_models + share * correction
    unmatched = float(np.linalg.norm(own.correction.unmatched - other.correction.unmatched))
    margin = math.hypot(spread, math.sqrt(share) * sampling, 1.96 * unmatched)
    # Where the correction is large, the policy may have been fitted to these very rows. So both figures are held.
    low, high = min(value - margin, in_models - spread), max(value + margin, in_models + spread)
    bonus = own.played.bonus - other.played.bonus
    return Estimate(value, low + min(bonus, 0), high + max(bonus, 0))


def _over_the_log(gain: Estimate, diagnostic: Diagnostic) -> Estimate:
    """From the improvement over our model of the logging policy, to that over the log itself.

    The diagnostic's bias may lie in the dynamics, and then cancels. Or it lies in that model, and then belongs to the
    improvement. So half of it is added, and the interval holds both cases.
    """
    value, below, above = gain.widened(diagnostic.noise).margins
    half = abs(diagnostic.bias) / 2
    found = gain.with_margins(value + diagnostic.bias / 2, below + half, above + half)
    if diagnostic.passed:
        return found
    return found.with_warnings(
        f"Given the log's own policy, the learned models miss the log's return by {abs(diagnostic.bias):.4g}. The "
        "observations may lack something that matters. Logging more features would help."
    )
