"""Spends a budget of real episodes on the candidates that may be the best, starting from their offline estimates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ding_ext.evaluation.estimates import Estimate

#: Standard errors of optimism, as in Unifloral (Jackson and others, 2025).
_OPTIMISM = 2.0


def beliefs(priors: Sequence[Estimate], played: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate's mean return and its standard error, from a Gaussian prior and the episodes so far.

    The episodes also test the estimates. They are shifted by their mean miss, and count less the more they scatter.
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
        widths[:] = 1e6 * scale
    # Until episodes repeat, their noise is taken from the spread of the candidates.
    squares = sum(float(np.square(np.subtract(each, np.mean(each))).sum()) for each in played if each)
    noise = (squares + (scale / 4) ** 2) / (counts.sum() - seen.sum() + 1)
    misses = (means - centres)[seen]
    shift = misses.sum() / (len(misses) + bool(known)) if len(misses) else 0.0
    scatter = max(np.mean(np.square(misses - shift) - noise / counts[seen]), 0) if len(misses) else 0
    variances = np.maximum(widths**2, max(scatter, (scale / 20) ** 2))
    precisions = 1 / variances + counts / noise
    return ((centres + shift) / variances + counts * means / noise) / precisions, precisions**-0.5


def next_to_play(priors: Sequence[Estimate], played: Sequence[Sequence[float]]) -> int:
    """Of the leader and the rival with the highest upper bound, the one that is less certain."""
    means, errors = beliefs(priors, played)
    leader, bounds = int(means.argmax()), means + _OPTIMISM * errors
    bounds[leader] = -math.inf
    return max((leader, int(bounds.argmax())), key=lambda each: errors[each])
