"""Spends a budget of real episodes on the candidates that may be the best, starting from their offline estimates."""

import math
from collections.abc import Sequence

import numpy as np

from ding_ext.estimates import Estimate

#: Standard errors of optimism, as in Unifloral (Jackson and others, 2025).
_OPTIMISM = 2.0


def beliefs(priors: Sequence[Estimate], played: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate's mean return and its standard error, from a Gaussian prior and the episodes so far.

    The episodes also test the estimates, which may all be off by one amount, and by one factor that may be negative.
    """
    known = [each.value for each in priors if each.value is not None]
    centres = np.array([np.mean(known or [0]) if each.value is None else each.value for each in priors], float)
    counts, means = (
        np.array([len(each) for each in played]),
        np.array([np.mean(each) if each else 0 for each in played]),
    )
    seen = counts > 0
    scale = max(np.ptp([*centres, *means[seen]]), 0.05 * np.abs(centres).max(), 1e-9)
    widths = np.array([((each.high or 0) - (each.low or 0)) / 4 if each.trusted else scale for each in priors])
    if not known:
        widths[:] = 100 * scale
    # Until episodes repeat, their noise is taken from the spread of the candidates.
    squares = sum(float(np.square(np.subtract(each, np.mean(each))).sum()) for each in played if each)
    noise = (squares + (scale / 4) ** 2) / (counts.sum() - seen.sum() + 1)
    offsets = centres - centres.mean()
    prior = np.diag(np.maximum(widths, scale / 10) ** 2) + scale**2 + np.outer(offsets, offsets)
    gains = np.linalg.solve(prior[np.ix_(seen, seen)] + np.diag(noise / counts[seen]), prior[seen])
    return centres + (means - centres)[seen] @ gains, np.sqrt(prior.diagonal() - (gains * prior[seen]).sum(0))


def next_to_play(priors: Sequence[Estimate], played: Sequence[Sequence[float]]) -> int:
    """Of the leader and the rival with the highest upper bound, the one that is less certain."""
    means, errors = beliefs(priors, played)
    leader, bounds = int(means.argmax()), means + _OPTIMISM * errors
    bounds[leader] = -math.inf
    return max((leader, int(bounds.argmax())), key=lambda each: errors[each])
