"""Figures and verdicts in words, the same for the terminal and the page."""

from ding_ext.estimates.results import Estimate
from ding_ext.run.assessment import Assessment

NAMES = {
    "model": "Rollouts in learned models",
    "fqe": "Fitted Q evaluation",
    "is": "Importance sampling",
    "wis": "Importance sampling, normalised",
    "pdis": "Per-decision sampling",
    "wpdis": "Per-decision sampling, normalised",
    "dr": "Doubly robust",
    "wdr": "Doubly robust, normalised",
}


def number(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:{sign}.4g}"


def span(found: Estimate, sign: str = "") -> str:
    if found.low is None:
        return "no interval from one episode"
    return f"{number(found.low, sign)} to {number(found.high, sign)}"


def with_interval(found: Estimate, sign: str = "") -> str:
    return f"{number(found.value, sign)} ({span(found, sign)})" if found.trusted else "not supported"


def verdict(shown: Assessment) -> list[str]:
    """The verdict with its figure, and then a line for each piece of advice."""
    headline = f"Verdict: {shown.result.verdict}. {improvement(shown)}".rstrip()
    return [headline, *(f"  {each}" for each in shown.result.advice)]


def improvement(shown: Assessment) -> str:
    """One sentence, or none if there is no figure."""
    gain = shown.result
    if gain.value is None:
        return ""
    # A share means nothing of a return that is near 0 only because its rewards cancel.
    share = f", or {gain.value / abs(gain.logged):+.0%}" if abs(gain.value) < 10 * abs(gain.logged) else ""
    what = "Saving" if shown.cost else "Improvement"
    doubt = "" if gain.trusted else " This figure is in doubt."
    return f"{what} over the log: {number(gain.value, '+')}{share} (95% interval {span(gain, '+')}).{doubt}"


def doubts(shown: Assessment) -> list[tuple[str, str]]:
    """Each reason not to trust a single estimate, after the estimators that it applies to."""
    names: dict[str, list[str]] = {}
    for name, found in shown.estimates.items():
        if not found.trusted:
            names.setdefault(" ".join(found.warnings), []).append(name)
    return [(", ".join(each), reason) for reason, each in names.items()]


def basis(shown: Assessment) -> str:
    result = shown.result
    unit = "rows" if result.objective.horizon == 1 else "start" if result.episodes == 1 else "starts"
    return f"{'Cost' if shown.cost else 'Return'} {result.objective}, from the log's {result.episodes:,} {unit}"
