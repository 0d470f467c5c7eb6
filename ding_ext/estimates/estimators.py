"""Each estimator with its interval, and the reasons not to believe it."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ding_ext.data.order import derived_seed
from ding_ext.estimates.behaviour import fitted_log_prob, share_outside
from ding_ext.estimates.fqe import STUDENTS_T, FittedQ
from ding_ext.estimates.intervals import interval
from ding_ext.estimates.transitions import MOST_FEATURES, Transitions
from ding_ext.estimates.weighting import Weighted
from ding_ext.training.randomness import seeded

_FEWEST_EFFECTIVE, _FEWEST_EPISODES = 10, 5
_MOST_OUTSIDE = 0.25
#: As shares of the range of possible values.
_MOST_DRIFT, _MOST_SPREAD = 0.05, 0.1


@dataclass(frozen=True)
class Estimate:
    """A return and its 95% interval. With no value, the warnings say why there is none."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    warnings: list[str] = field(default_factory=list)
    leaves_out: str = ""
    effective_episodes: float | None = None
    #: Where the logging policy's probabilities come from: "logged" or "fitted".
    behaviour: str | None = None

    @property
    def trusted(self) -> bool:
        return self.value is not None and not self.warnings

    def as_cost(self) -> Estimate:
        value, low, high = (None if each is None else -each for each in (self.value, self.high, self.low))
        return replace(self, value=value, low=low, high=high)


@dataclass(frozen=True)
class Estimators:
    """Models are fitted on `fit_on`, once and when first needed. Estimates are means over the episodes of `data`."""

    data: Transitions
    fit_on: Transitions
    gamma: float
    fqe_steps: int
    seed: int
    advance: Callable[[], None] = lambda: None
    #: Where the models are fitted. Their random numbers are drawn on the CPU, and so are the same on any device.
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    #: With none, fitted values go on past a time limit.
    horizon: int | None = None
    #: The values in an observation, before any projection.
    width: int = 0

    def estimate(self, name: str) -> Estimate:
        if name in ("fqe", "dr", "wdr") and self.gamma >= 1 and self.horizon is None and not self.fit_on.done.any():
            return Estimate(warnings=["No episode terminates, so with a discount of 1 the value has no end."])
        if name != "fqe" and self.data.log_prob is None:
            why = "A greedy continuous action has no probability to weigh by. Set offline.eval_mode=exploration."
            return Estimate(warnings=[why])
        found = self._fqe() if name == "fqe" else self._weighted_estimate(name)
        if self.width > MOST_FEATURES and (name == "fqe" or found.behaviour == "fitted"):
            blurred = f"The fit sees only {MOST_FEATURES} random mixtures of an observation's {self.width} values."
            found.warnings.append(blurred)
        if all(each is not None and math.isfinite(each) for each in (found.value, found.low, found.high)):
            return found
        return Estimate(warnings=["The estimate is not a finite number.", *found.warnings])

    def _seeded(self, purpose: int) -> AbstractContextManager[None]:
        return seeded(derived_seed(self.seed, purpose), torch.device("cpu"))

    @cached_property
    def _q(self) -> FittedQ:
        with self._seeded(0):
            return FittedQ(
                self.fit_on, self.gamma, self.horizon, self.fqe_steps, self.advance, self.device, self.data.actions
            )

    @cached_property
    def share_outside(self) -> float:
        with self._seeded(1):
            return share_outside(self.fit_on)

    @property
    def _outside(self) -> list[str]:
        share = self.share_outside
        why = f"In {share:.0%} of states the policy takes an action that the log never takes in states like them."
        return [why] if share > _MOST_OUTSIDE else []

    @cached_property
    def start_values(self) -> Tensor:
        """(members, E) by FQE, for the episodes that it was fitted on."""
        return self._q.of_states(self.fit_on.obs[self.fit_on.starts], self.fit_on.choice[self.fit_on.starts]).double()

    @cached_property
    def fit_warnings(self) -> list[str]:
        q, values, data = self._q, self.start_values.mean(1), self.fit_on
        if not q.span:
            return []
        # Where rewards are rare, the bounds lie far beyond what any episode earns.
        episodes = torch.repeat_interleave(data.lengths)
        sizes = data.reward.abs() * self.gamma**data.timesteps * data.counted(self.horizon)
        earned = float(torch.zeros(len(data.lengths)).index_add_(0, episodes, sizes).max())
        span, value = min(q.span, 2 * max(earned, float(values.abs().max()))), float(values.mean())
        if abs(value - q.earlier) > _MOST_DRIFT * span or self.fqe_steps < 3 * q.horizon:
            return ["The fit had not settled when it ended: it diverges, or needs more offline.fqe_steps."]
        if values.std() > _MOST_SPREAD * span:
            return [f"Fits to resampled episodes disagree, from {values.min():.4g} to {values.max():.4g}."]
        return []

    def _fqe(self) -> Estimate:
        data, episodes = self.data, len(self.data.lengths)
        values = self._q.of_states(data.obs[data.starts], data.choice[data.starts]).double()
        needs = f"It needs {_FEWEST_EPISODES} episodes to start from, and has {episodes}."
        few = [needs] if episodes < _FEWEST_EPISODES else []
        value, low, high = interval(values.mean(0), self.seed, STUDENTS_T * float(values.mean(1).std()))
        return Estimate(
            value,
            min(max(low, self._q.low), value),
            max(min(high, self._q.high), value),
            warnings=[*self.fit_warnings, *self._outside, *few],
            leaves_out="the error that all the fitted networks share, which grows as the policy departs from the log",
        )

    @cached_property
    def _weighted(self) -> Weighted:
        data, behaviour = self.data, self.data.logged_log_prob
        if behaviour is None:
            with self._seeded(2):
                behaviour = fitted_log_prob(self.fit_on.to(self.device), data.to(self.device)).cpu()
        assert data.log_prob is not None
        return Weighted(self._padded(data.log_prob - behaviour), self._padded(data.reward), self.gamma)

    def _padded(self, values: Tensor) -> Tensor:
        return self.data.padded(values.where(self.data.counted(self.horizon), 0))

    def doubly_robust_gains(self) -> Tensor:
        """(E,) the self-normalised estimate less the log's own reward, for a log of one-step episodes."""
        return self._weighted.doubly_robust(*self._model_values, True) - self.data.reward

    @cached_property
    def _model_values(self) -> tuple[Tensor, Tensor, Tensor]:
        data, q = self.data, self._q
        steps = data.timesteps
        logged, now = q.of_actions(data.obs, data.action, steps), q.of_states(data.obs, data.choice, steps)
        following = q.of_states(data.next_obs, data.next_choice, steps + 1) * (1 - data.done)
        return self._padded(logged.mean(0)), self._padded(now.mean(0)), self._padded(following.mean(0))

    def _weighted_estimate(self, name: str) -> Estimate:
        weighted, episodes = self._weighted, len(self.data.lengths)
        kind, normalised = name.removeprefix("w"), name.startswith("w")
        left_out = ["rare episodes of great weight that the log does not hold"]
        left_out += ["the bias of normalising"] if normalised else []
        if kind == "dr":
            values = weighted.doubly_robust(*self._model_values, normalised)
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
            warnings.append(
                f"The episodes' weights average {mean_weight:.2g}, not 1: the log does not cover the policy."
            )
        return Estimate(
            *interval(values, self.seed),
            warnings=[*warnings, *self._outside],
            leaves_out="; ".join(left_out),
            effective_episodes=effective,
            behaviour="fitted" if fitted else "logged",
        )
