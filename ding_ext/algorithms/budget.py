"""Keeps a bandit policy within its limits: each action's expected use of the limited columns is charged at a price."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ding.utils import squeeze
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn

from ding_ext.algorithms.prices import Plan, Trial, best_prices
from ding_ext.algorithms.settings import Setting
from ding_ext.data.dataset.views import Batch
from ding_ext.models.tabular import FEWEST_ROWS, MOST_ARMS
from ding_ext.spec.objective import LIMITED
from ding_ext.spec.spec import MASK, from_json

MARGIN = {"learn.limit_margin": Setting(3.0, "standard errors to stay under each limit of a bandit log", at_least=0)}
_HINGES, _PENALTIES = 64, np.logspace(-3, 7, 11)
#: In standardised rewards. Actions that are this close count as tied, and the features then split the rows among them.
_TIE, _TIE_FREQUENCY = 1e-3, 30.0
#: No fitted propensity is less than this share of an even one.
_LEAST_CHANCE = 0.01
#: In the logger's standard deviations: how near a logged action must be to speak for the policy's.
_BANDWIDTH = 0.5


class Budget(nn.Module):
    """Inside, a use is in standard deviations of its column, and is 0 at the limit."""

    def __init__(self, most: list[float], *shape: int) -> None:
        super().__init__()
        self.most, self.unit = nn.Buffer(torch.tensor(most)), nn.Buffer(torch.ones(len(most)))
        #: (limits,) each. `planned` is the greedy policy's mean use, in the log's units.
        self.prices, self.planned = nn.Buffer(torch.zeros(len(most))), nn.Buffer(torch.zeros(len(most)))
        self.coefficients = nn.Buffer(torch.zeros(*shape, len(most)))

    def fit(self, algorithm: Any, rows: Batch) -> Trial:
        """To the algorithm's present weights. `rows` are logged ones, as the policy sees them."""
        weights = rows.get("weight", torch.ones_like(rows["reward"])).reshape(-1)
        spread = rows[LIMITED].std(0, correction=0)
        self.unit.copy_(spread.where(spread > 0, 1))
        self.prices.zero_()
        plan_at, residuals = self._planner(algorithm, rows, (rows[LIMITED] - self.most) / self.unit, weights)
        found = best_prices(plan_at, residuals, weights, algorithm.cfg.learn.limit_margin)
        self.prices.copy_(found.prices)
        self.planned.copy_(self.most + self.unit * self.unit.new_tensor(found.use))
        return found

    def _planner(
        self, algorithm: Any, rows: Batch, used: Tensor, weights: Tensor
    ) -> tuple[Callable[[Tensor], Plan], Tensor]:
        """Fit the expected use. Return the policy's plan as a function of the prices, and the fit's residuals."""
        raise NotImplementedError


class DiscreteBudget(Budget):
    """Each action's use is a ridge regression on the features, and on random hinges of them where those help.

    The algorithm takes `charges` off its `action_values`, and has `logging_logits(obs)`.
    """

    def __init__(self, most: list[float], size: int, actions: int) -> None:
        super().__init__(most, 1 + size + _HINGES, actions)
        noise = torch.Generator().manual_seed(0)
        self.hinges = nn.Buffer(torch.randn(1 + size, _HINGES, generator=noise))
        self.hinges[1:] /= math.sqrt(size)
        self.ties = nn.Buffer(_TIE_FREQUENCY * torch.randn(size, actions, generator=noise) / math.sqrt(size))

    def use(self, obs: Tensor) -> Tensor:
        """(B, actions, limits) the expected use of each action, in the log's units."""
        return self.most + self.unit * self._uses(obs)

    def charges(self, obs: Tensor) -> Tensor:
        """(B, actions)"""
        return _charges(self._uses(obs), self._tie_breaks(obs), self.prices)

    def _features(self, obs: Tensor) -> Tensor:
        inputs = _with_ones(obs)
        return torch.cat([inputs, (inputs @ self.hinges).relu()], 1)

    def _uses(self, obs: Tensor) -> Tensor:
        return (self._features(obs) @ self.coefficients.flatten(1)).reshape(-1, *self.coefficients.shape[1:])

    def _tie_breaks(self, obs: Tensor) -> Tensor:
        return _TIE * (obs @ self.ties).sin()

    def _planner(
        self, algorithm: Any, rows: Batch, used: Tensor, weights: Tensor
    ) -> tuple[Callable[[Tensor], Plan], Tensor]:
        obs, logged, places = rows["obs"], rows["action"].reshape(-1), torch.arange(len(used))
        features, counts = self._features(obs), logged.bincount(minlength=self.ties.shape[1])
        self.coefficients.zero_()
        self.coefficients[0] = used.amax(0)  # for an action that is never logged
        for rank, action in enumerate(counts.argsort(descending=True, stable=True)[: counts.count_nonzero()]):
            own = logged == action
            widths = [1 + obs.shape[1], features.shape[1]] if rank < MOST_ARMS and own.sum() >= FEWEST_ROWS else []
            self.coefficients[:, action] = _regression(features[own], used[own], weights[own], widths)

        allowed = torch.ones(len(obs), len(counts), dtype=torch.bool, device=obs.device)
        if MASK in rows:
            allowed = (rows[MASK] != 0).scatter(1, logged[:, None], True)
        values = algorithm.action_values(obs, allowed).masked_fill(~allowed, -math.inf)
        chances = algorithm.logging_logits(obs).masked_fill(~allowed, -math.inf).softmax(1)[places, logged]
        chances = rows["action_logp"].exp() if "action_logp" in rows else chances.clamp(min=_LEAST_CHANCE / len(counts))
        uses, tie_breaks = self._uses(obs), self._tie_breaks(obs)

        def plan_at(prices: Tensor) -> Plan:
            chosen = (values - _charges(uses, tie_breaks, prices)).argmax(1)
            return Plan(values[places, chosen], (chosen == logged) / chances, uses[places, chosen])

        return plan_at, used - uses[places, logged]


class ContinuousBudget(Budget):
    """The use is a parabola in each number of the action, whose height and slope are linear in the features.

    The algorithm has `parabola(obs)` and `best_departure(slope, curvature, mean, std)`.
    """

    def __init__(self, most: list[float], size: int, numbers: int) -> None:
        super().__init__(most, (1 + size) * (1 + numbers) + numbers)
        self._numbers = numbers

    def priced(self, obs: Tensor, parabola: tuple[Tensor, ...], prices: Tensor | None = None) -> tuple[Tensor, ...]:
        """The reward's parabola, less the price of the use."""
        slope, curvature, mean, std = parabola
        prices = self.prices if prices is None else prices
        products, squares = (self.coefficients @ prices).split([len(self.coefficients) - self._numbers, self._numbers])
        charged = (_with_ones(obs) @ products.reshape(-1, 1 + self._numbers))[:, 1:] + 2 * squares * mean
        # With no curvature, all rows would jump from one end of their reach to the other at the same price.
        curvature = (curvature + squares * std.square()).maximum(_TIE * prices.sum().sign())
        return slope - std * charged, curvature, mean, std

    def _features(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.cat([(_with_ones(obs)[:, :, None] * _with_ones(action)[:, None]).flatten(1), action.square()], 1)

    def _planner(
        self, algorithm: Any, rows: Batch, used: Tensor, weights: Tensor
    ) -> tuple[Callable[[Tensor], Plan], Tensor]:
        obs, logged = rows["obs"], rows["action"].flatten(1)
        features = self._features(obs, logged)
        self.coefficients.copy_(_regression(features, used, weights, [features.shape[1]]))
        parabola = slope, curvature, mean, std = algorithm.parabola(obs)
        taken = (logged - mean) / std

        def plan_at(prices: Tensor) -> Plan:
            departure = algorithm.best_departure(*self.priced(obs, parabola, prices))
            log_ratios = (taken.square() - ((taken - departure) / _BANDWIDTH).square()).sum(1) / 2
            uses = self._features(obs, mean + std * departure) @ self.coefficients
            values = (slope * departure - curvature * departure.square()).sum(1)
            return Plan(values, log_ratios.softmax(0), uses)

        return plan_at, used - features @ self.coefficients


def budget_for(cfg: Any, kind: Callable[[list[float], int, int], Budget], device: torch.device) -> Any:
    """None unless the policy is for a bandit log with limits."""
    if not cfg.get("schema") or not (objective := from_json(cfg.schema).objective).limits or not objective.bandit:
        return None
    most = [each.most for each in objective.limits]
    return kind(most, squeeze(cfg.model.obs_shape), squeeze(cfg.model.action_shape)).to(device)


def budget_of(algorithm: Any) -> Budget | None:
    """A user's algorithm may mean something else by that name."""
    return budget if isinstance(budget := getattr(algorithm, "budget", None), Budget) else None


def prices_in(algorithm: Any) -> dict[str, float]:
    """By the limited column. It is empty for a policy with no budget."""
    if (budget := budget_of(algorithm)) is None:
        return {}
    return dict(zip(from_json(algorithm.cfg.schema).objective.bounds, budget.prices.tolist(), strict=True))


def _charges(uses: Tensor, tie_breaks: Tensor, prices: Tensor) -> Tensor:
    return uses @ prices + tie_breaks * prices.sum().sign()


def _with_ones(values: Tensor) -> Tensor:
    return torch.cat([torch.ones_like(values[:, :1]), values], 1)


def _regression(features: Tensor, targets: Tensor, weights: Tensor, widths: list[int]) -> Tensor:
    """(features, targets) coefficients. The first feature is 1, and only the first so many are used, for whichever of
    the `widths` has the least leave-one-out error.
    """
    inputs, given = features.double().cpu().numpy(), weights.double().cpu().numpy()
    found = np.zeros((inputs.shape[1], targets.shape[1]))
    for place, values in enumerate(targets.double().cpu().numpy().T):
        found[0, place] = np.average(values, weights=given)
        if widths and np.ptp(values):
            fits = (RidgeCV(_PENALTIES).fit(inputs[:, 1:width], values, given / given.mean()) for width in widths)
            best = max(fits, key=lambda fit: fit.best_score_)
            found[: 1 + len(best.coef_), place] = best.intercept_, *best.coef_
    return features.new_tensor(found)
