"""How much hidden confounding would overturn a verdict, in the marginal sensitivity model (Tan, 2006).

An unlogged cause may change the odds of an action by a factor of up to Γ. Where the logger did not take the policy's
action, the outcome is then known only up to a likelihood ratio between 1/Γ and Γ. At worst its mean moves by
(1 - 1/Γ) times the mean of the residuals' last 1/(1 + Γ) (Dorn, Guo and Kallus, 2021).
"""

import numpy as np
from scipy.optimize import brentq

from ding_ext.estimates.results import Estimate

_LARGEST = 1e3


def hidden_bias(
    gain: Estimate, residuals: np.ndarray, departures: float, weights: np.ndarray | None = None
) -> float | None:
    """The smallest Γ at which the interval would reach 0. None if it holds 0 already, or if no Γ takes it there.

    `residuals` are outcomes less their predictions, in the rows that stand in for what the policy would earn.
    `departures` is how many of an episode's decisions, on average, differ from the logged ones. Pooling the residuals
    of all states can only make the factor smaller.
    """
    if gain.low is None or gain.high is None or gain.low <= 0 <= gain.high:
        return None
    weights = np.ones(len(residuals)) if weights is None else weights
    if not weights.sum() > 0:
        return None
    margin = min(abs(gain.low), abs(gain.high))
    harms = (residuals - np.average(residuals, weights=weights)) * (-1 if gain.low > 0 else 1)
    order = np.argsort(-harms)
    shares = np.append(0, weights[order].cumsum()) / weights.sum()
    sums = np.append(0, (weights * harms)[order].cumsum()) / weights.sum()

    def margin_left(odds: float) -> float:
        tail_mean = float(np.interp(1 / (1 + odds), shares, sums)) * (1 + odds)
        return margin - departures * (1 - 1 / odds) * tail_mean

    if margin_left(_LARGEST) > 0:
        return None
    return float(brentq(margin_left, 1, _LARGEST))
