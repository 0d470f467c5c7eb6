"""The prices of limited columns at which a bandit policy earns the most, and keeps each limit with a margin."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: In standard deviations of the reward, for each one of a column.
_HIGHEST, _PRECISION = 1000.0, 1e-7
_ROUNDING = 1e-6


class Plan(NamedTuple):
    """What a policy does at some prices, in each of N logged rows. Uses are standardised, with 0 at the limit."""

    #: (N,) the value of its action, and the importance weight of the logged one.
    values: Tensor
    ratios: Tensor
    #: (N, limits) the expected use of its action.
    uses: Tensor


class Trial(NamedTuple):
    prices: Tensor
    value: float
    #: (limits,) each: the doubly robust estimate of the mean use, its standard error, and its upper bound.
    use: np.ndarray
    error: np.ndarray
    bound: np.ndarray


def best_prices(plan_at: Callable[[Tensor], Plan], residuals: Tensor, weights: Tensor, margin: float) -> Trial:
    """`residuals` are the (N, limits) errors of the expected use of the logged actions.

    If no prices keep every limit, it takes the best reward within a standard error of the nearest that they come.
    """
    shares = weights / weights.sum()

    def tried(prices: np.ndarray) -> Trial:
        given = residuals.new_tensor(prices)
        values, ratios, uses = plan_at(given)
        ratios = ratios / (shares @ ratios).clamp(min=1e-12)
        direct, correction = shares @ uses, (shares * ratios) @ residuals
        influence = uses - direct + ratios[:, None] * (residuals - correction)
        error = (shares.square() @ influence.square()).sqrt()
        # The policy has been fitted to these residuals, so they may only raise the bound.
        found = direct + correction, error, direct + correction.clamp(min=0) + margin * error
        return Trial(given, float(shares @ values), *(each.cpu().numpy() for each in found))

    best = _search(tried, np.zeros(residuals.shape[1]))
    if (best.bound > _ROUNDING).any():
        return _search(tried, np.where(best.bound > _ROUNDING, best.bound + best.error, 0))
    return best


@torch.no_grad()
def _search(tried: Callable[[np.ndarray], Trial], allowed: np.ndarray) -> Trial:
    """The ellipsoid method on the Lagrangian dual. For one limit it is bisection.

    Bisecting one price after another would stall where two limited actions tie, and outbid each other in tiny steps.
    """
    count = len(allowed)
    best = tried(np.zeros(count))
    if (best.bound <= allowed + _ROUNDING).all():
        return best

    def rank(trial: Trial) -> tuple[float, float]:
        return float((trial.bound - allowed - _ROUNDING).clip(0).sum()), -trial.value

    centre, axes = np.zeros(count), _HIGHEST * np.eye(count)
    growth = count / math.sqrt(max(count**2 - 1, 1))
    for _ in range(int(2 * count * (count + 1) * math.log(_HIGHEST / _PRECISION))):
        if centre.min() < 0:
            slope = -np.eye(count)[centre.argmin()]
        else:
            trial = tried(centre)
            best, slope = min(best, trial, key=rank), allowed + _ROUNDING - trial.bound
        if not (length := np.linalg.norm(slope @ axes)) or np.abs(axes).max() < _PRECISION:
            break
        direction = slope @ axes / length
        step = axes @ direction
        centre = centre - step / (count + 1)
        axes = growth * axes + (count / (count + 1) - growth) * np.outer(step, direction)
    return best
