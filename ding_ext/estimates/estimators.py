"""FQE and the importance sampling estimators, each with its interval and the reasons not to trust it."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ding_ext.data.order import derived_seed
from ding_ext.estimates.divergence import share_out_of_distribution
from ding_ext.estimates.fqe import STUDENTS_T, FittedQ
from ding_ext.estimates.results import Estimate, bootstrap_mean
from ding_ext.estimates.transitions import MOST_FEATURES, Transitions
from ding_ext.estimates.weighting import Weighted
from ding_ext.models.behaviour import BehaviourPolicy, Labels, Mixed, Numbers
from ding_ext.models.fitting import BATCH, Advance
from ding_ext.training.randomness import seeded
from ding_ext.upload import send

FEWEST_EPISODES, _FEWEST_EFFECTIVE = 5, 10
_MOST_OUTSIDE = 0.25
#: As shares of the range of possible values.
_MOST_DRIFT, _MOST_SPREAD = 0.05, 0.1
_BEHAVIOUR_EPOCHS, _MOST_BEHAVIOUR_STEPS, _BLOCK = 10, 600, 4096


def out_of_distribution(share: float) -> str:
    return f"In {share:.0%} of states the policy takes an action that the log never takes in states like them."


@dataclass(frozen=True)
class Estimators:
    """Models are fitted on `fit_on`, once and when first needed. Estimates are means over the episodes of `data`."""

    data: Transitions
    fit_on: Transitions
    gamma: float
    fqe_steps: int
    seed: int
    advance: Advance = lambda: None
    #: Where the models are fitted. Their random numbers are drawn on the CPU, and so are the same on any device.
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    #: With none, fitted values go on past a time limit.
    horizon: int | None = None

    def estimate(self, name: str) -> Estimate:
        if name in ("fqe", "dr", "wdr") and self.gamma >= 1 and self.horizon is None and not self.fit_on.done.any():
            return Estimate(warnings=["No episode terminates, so with a discount of 1 the value has no end."])
        if name != "fqe" and self.data.log_prob is None:
            why = "A greedy continuous action has no probability to weigh by. Set offline.eval_mode=exploration."
            return Estimate(warnings=[why])
        found = self._fqe() if name == "fqe" else self._weighted_estimate(name)
        if (width := self.data.width) > MOST_FEATURES and (name == "fqe" or found.behaviour == "fitted"):
            why = f"The fit sees only {MOST_FEATURES} random mixtures of an observation's {width} values."
            found = found.with_warnings(why)
        if all(each is not None and math.isfinite(each) for each in (found.value, found.low, found.high)):
            return found
        return Estimate(warnings=["The estimate is not a finite number.", *found.warnings])

    def _seeded(self, purpose: int) -> AbstractContextManager[None]:
        return seeded(derived_seed(self.seed, purpose), torch.device("cpu"))

    @cached_property
    def _q(self) -> FittedQ:
        with self._seeded(0):
            q = FittedQ(self.fit_on, self.gamma, self.horizon, self._actions).to(self.device)
            q.fit(self.fit_on, self.fqe_steps, self.advance)
        return q

    @property
    def _actions(self) -> int:
        return max(self.data.actions, self.fit_on.actions)

    @cached_property
    def share_outside(self) -> float:
        with self._seeded(1):
            return share_out_of_distribution(self.fit_on)

    @property
    def _outside(self) -> list[str]:
        return [out_of_distribution(self.share_outside)] if self.share_outside > _MOST_OUTSIDE else []

    @cached_property
    def start_values(self) -> Tensor:
        """(members, episodes) FQE's values for the start states of `fit_on`."""
        return self._q.values(self.fit_on.obs[self.fit_on.starts], self.fit_on.choice[self.fit_on.starts]).double()

    def _fit_warnings(self) -> list[str]:
        q, values, data = self._q, self.start_values.mean(1), self.fit_on
        if not q.span:
            return []
        # Where rewards are rare, the bounds lie far beyond what any episode earns.
        episodes = torch.repeat_interleave(data.lengths)
        sizes = data.reward.abs() * self.gamma**data.timesteps * data.counted(self.horizon)
        earned = float(torch.zeros(len(data.lengths)).index_add_(0, episodes, sizes).max())
        span = min(q.span, 2 * max(earned, float(values.abs().max())))
        if abs(float(values.mean()) - q.earlier) > _MOST_DRIFT * span or self.fqe_steps < 3 * q.horizon:
            return ["The fit had not settled when it ended: it diverges, or needs more offline.fqe_steps."]
        if values.std() > _MOST_SPREAD * span:
            return [f"Fits to resampled episodes disagree, from {values.min():.4g} to {values.max():.4g}."]
        return []

    def _fqe(self) -> Estimate:
        data, episodes = self.data, len(self.data.lengths)
        values = self._q.values(data.obs[data.starts], data.choice[data.starts]).double()
        needs = f"It needs {FEWEST_EPISODES} episodes to start from, and has {episodes}."
        few = [needs] if episodes < FEWEST_EPISODES else []
        found = bootstrap_mean(values.mean(0), self.seed, data.start_weights).widened(
            STUDENTS_T * float(values.mean(1).std())
        )
        value, below, above = found.margins
        return Estimate(
            value,
            min(max(value - below, self._q.low), value),
            max(min(value + above, self._q.high), value),
            warnings=[*self._fit_warnings(), *self._outside, *few],
            leaves_out="the error that all the fitted networks share, which grows as the policy diverges from the log",
        )

    @cached_property
    def _weighted(self) -> Weighted:
        data = self.data
        behaviour = self._fitted_log_prob() if data.logged_log_prob is None else data.logged_log_prob
        assert data.log_prob is not None
        log_ratios = self._padded(data.log_prob - behaviour)
        if data.start_weights is not None:
            log_ratios[:, 0] += (data.start_weights / data.start_weights.mean()).log()
        return Weighted(log_ratios, self._padded(data.reward), self.gamma)

    def _fitted_log_prob(self) -> Tensor:
        """(N,) of the logged actions, under a model of the logging policy."""
        obs, mixed = self.fit_on.obs, self.fit_on.mixed
        action, scored = (mixed.decode(each.action) if mixed else each.action for each in (self.fit_on, self.data))
        actions = Mixed(mixed) if mixed else Labels(self._actions) if self._actions else Numbers(action)
        steps = min(_MOST_BEHAVIOUR_STEPS, 50 + _BEHAVIOUR_EPOCHS * len(obs) // BATCH)
        width = 64 if len(obs) > 10_000 else 32
        with self._seeded(2):
            behaviour = BehaviourPolicy(obs.shape[1], actions, width).to(self.device)
            behaviour.fit(obs, action, self.fit_on.row_weights, steps, lambda: None)
        blocks = (send(each, self.device).split(_BLOCK) for each in (self.data.obs, scored))
        return torch.cat(list(map(behaviour.log_prob, *blocks))).cpu() + (mixed.log_volume if mixed else 0)

    def _padded(self, values: Tensor) -> Tensor:
        return self.data.padded(values.where(self.data.counted(self.horizon), 0))

    @cached_property
    def _model_values(self) -> tuple[Tensor, Tensor, Tensor]:
        """Q(s, a), V(s) and V(s') by FQE, for the doubly robust estimators."""
        data, q = self.data, self._q
        steps = data.timesteps
        logged = q.values(data.obs, data.action[:, None], steps)
        now = q.values(data.obs, data.choice, steps)
        following = q.values(data.next_obs, data.next_choice, steps + 1) * (1 - data.done)
        return self._padded(logged.mean(0)), self._padded(now.mean(0)), self._padded(following.mean(0))

    def _weighted_estimate(self, name: str) -> Estimate:
        weighted, episodes = self._weighted, len(self.data.lengths)
        kind, normalised = name.removeprefix("w"), name.startswith("w")
        left_out = ["rare episodes of great weight that the log does not hold"]
        left_out += ["the bias of normalising"] if normalised else []
        if kind == "dr":
            values = weighted.doubly_robust(*self._model_values, normalised, self.data.start_weights)
        else:
            values = weighted.trajectory(normalised) if kind == "is" else weighted.per_decision(normalised)
        if self.data.done.sum() < episodes and self.horizon is None:
            left_out.append("the fit's error beyond a time limit" if kind == "dr" else "rewards beyond a time limit")
        fitted = self.data.logged_log_prob is None
        left_out += ["the error of the fitted behaviour model"] if fitted else []
        effective = weighted.effective_episodes(per_decision=kind != "is")
        warnings = []
        if effective < _FEWEST_EFFECTIVE:
            warnings.append(
                f"Importance sampling is unreliable here: the effective sample size is {effective:.1f} of "
                f"{episodes:,} episodes. Use FQE, or shorter episodes."
            )
        # Weights average 1 when the log covers all that the policy does.
        mean_weight = float(weighted.log_weights[:, -1].logsumexp(0).exp()) / episodes
        if not warnings and (mean_weight < 0.5 or (mean_weight > 2 and not normalised)):
            warnings = [f"The episodes' weights average {mean_weight:.2g}, not 1: the log does not cover the policy."]
        return replace(
            bootstrap_mean(values, self.seed),
            warnings=[*warnings, *self._outside],
            leaves_out="; ".join(left_out),
            effective_episodes=effective,
            behaviour="fitted" if fitted else "logged",
        )
