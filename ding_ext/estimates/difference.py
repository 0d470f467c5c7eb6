"""How two policies' rollouts and their corrections become one interval for the difference in their returns."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from ding_ext.estimates.correction import Correction
from ding_ext.estimates.results import Diagnostic, Estimate, sampling_error
from ding_ext.models.dynamics import MEMBERS
from ding_ext.models.world import Rollouts

#: An ensemble's members share errors that their spread does not show. This share of a figure is allowed for those.
_SHARED_ERROR = 0.25


@dataclass(frozen=True)
class Valued:
    """A policy in the learned models."""

    played: Rollouts
    correction: Correction


def difference(own: Valued, other: Valued, most: float) -> Estimate:
    """The improvement of one policy over another, from the same start states and random numbers.

    The rewards allow a difference of at `most` this. Far from the log, the correction alone may say more.
    """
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
    value = in_models + min(max(share * correction, -most), most)
    unmatched = float(np.linalg.norm(own.correction.unmatched - other.correction.unmatched))
    margin = math.hypot(spread, min(math.hypot(math.sqrt(share) * sampling, 1.96 * unmatched), 2 * most))
    # Where the correction is large, the policy may have been fitted to these very rows. So both figures are held.
    low, high = min(value - margin, in_models - spread), max(value + margin, in_models + spread)
    bonus = own.played.bonus - other.played.bonus
    return Estimate(value, low + min(bonus, 0) - other.played.forgone, high + max(bonus, 0) + own.played.forgone)


def over_the_log(gain: Estimate, diagnostic: Diagnostic) -> Estimate:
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
