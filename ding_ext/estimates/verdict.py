"""How estimates and their diagnostics become one interval for a policy's improvement over the log."""

import math

import numpy as np

from ding_ext.estimates.results import Diagnostic, Estimate

#: An ensemble's members share errors that their spread does not show. This share of a figure is allowed for those.
SHARED_ERROR = 0.25
MORE_VARIETY = "A log with more varied actions would help, or a policy that keeps nearer to this one."


def corrected(by_member: np.ndarray, noise: float, diagnostic: Diagnostic, misses: str) -> Estimate:
    """The improvement, from each member's estimate of it. `noise` is the half-width of their sampling error.

    The diagnostic's bias may lie in the estimator, and then cancels. Or it lies in our model of the logging policy, and
    then belongs to the improvement. So half of it is added, and the interval holds both cases.
    """
    value = float(by_member.mean())
    spread = max(2 * float(by_member.std(ddof=1)), noise)
    margin = abs(diagnostic.bias) / 2 + math.hypot(spread, diagnostic.noise, SHARED_ERROR * value)
    found = Estimate().with_margins(value + diagnostic.bias / 2, margin, margin)
    if diagnostic.passed:
        return found
    return found.with_warnings(
        f"Given the log's own policy, {misses} the log's return by {abs(diagnostic.bias):.4g}. The observations may "
        "lack something that matters, such as the recent past. Logging more features would help."
    )


def combined(main: Estimate, second: Estimate | None = None) -> Estimate:
    """A second estimate of the improvement, if trusted, widens the main interval towards itself, or contradicts it."""
    if second is None or not second.trusted:
        return main
    value, below, above = main.margins
    other, other_below, other_above = second.margins
    if main.trusted and (value - below > 0 > other + other_above or value + above < 0 < other - other_below):
        main = main.with_warnings(f"The learned models and FQE disagree on which is better. {MORE_VARIETY}")
    gap_below, gap_above = value - (other + other_above), (other - other_below) - value
    return main.with_margins(value, max(below, (below + gap_below) / 2), max(above, (above + gap_above) / 2))
