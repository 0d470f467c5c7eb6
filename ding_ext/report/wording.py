"""Figures and verdicts in words, the same for the terminal and the page."""

import re

from ding_ext.estimates.results import Estimate, Improvement
from ding_ext.report.limits import limit_lines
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


def for_choice(found: Estimate, result: Improvement, sign: str = "") -> str:
    """A figure of that result, as a choice among policies sees it. It may go by one that is in doubt."""
    if found.trusted or found.value is None or not result.can_be_chosen:
        return with_interval(found, sign)
    return f"{number(found.value, sign)}, in doubt"


def verdict(shown: Assessment) -> list[str]:
    """The verdict with its figure, what it assumes, and then its reasons."""
    headline = f"Verdict: {shown.result.verdict}. {improvement(shown)} {assumption(shown.result)}".rstrip()
    return [headline, *(f"  {each}" for each in remarks(shown))]


def improvement(shown: Assessment) -> str:
    """One sentence, or none if there is no figure."""
    gain = shown.result
    if gain.value is None:
        return ""
    # A share means nothing of a return that is near 0 only because its rewards cancel.
    size = abs(gain.logged if gain.baseline is None else gain.baseline)
    share = f", or {gain.value / size:+.0%}" if abs(gain.value) < 10 * size else ""
    what = f"{'Saving' if shown.cost else 'Improvement'} over {gain.against or 'the log'}"
    doubt = "" if gain.trusted else " This figure is in doubt."
    return f"{what}: {number(gain.value, '+')}{share} (95% interval {span(gain, '+')}).{doubt}"


def assumption(result: Improvement) -> str:
    if (bias := result.hidden_bias) is None:
        return ""
    said = "It assumes that the logged decisions used only the log's own columns."
    if result.sign == "unclear":
        return said
    if bias.overturns is None:
        return f"{said} Only a hidden cause that all but settled them could overturn it."
    said += f" A hidden bias that changes their odds by a factor of {bias.overturns:.3g} would overturn it"
    if bias.feature is None:
        return f"{said}."
    return f"{said}; the strongest logged feature, {bias.feature}, changes them by {bias.feature_odds:.3g}."


def remarks(shown: Assessment) -> list[str]:
    """The reasons for an unclear verdict, and what to read beside any."""
    result = shown.result
    lines = [*result.advice, *limit_lines(result)]
    if (constant := result.best_constant) is not None:
        gain = constant.improvement
        found = {"better": "beats", "worse": "does worse than", "unclear": "is not shown to differ from"}[gain.sign]
        lines.append(
            f"The policy {found} the best constant action, always {constant.name}: "
            f"{number(gain.value, '+')} ({span(gain, '+')})."
        )
    if result.candidates > 1:
        lines.append(f"The interval allows for having chosen the best of {result.candidates}.")
    return lines


def rivals(result: Improvement) -> list[tuple[str, float]]:
    """What the policy is compared with, each with its mean return."""
    found = [("The log", result.logged)]
    if result.against is not None and result.baseline is not None:
        found.append((re.sub("^(the|always) ", lambda word: word[0].capitalize(), result.against), result.baseline))
    if result.best_constant is not None and result.against != f"always {result.best_constant.name}":
        found.append((f"Always {result.best_constant.name}", result.best_constant.value))
    return found


def doubts(shown: Assessment) -> list[tuple[str, str]]:
    """Each reason not to trust a single estimate, after the estimators that it applies to."""
    names: dict[str, list[str]] = {}
    for name, found in shown.estimates.items():
        if not found.trusted:
            names.setdefault(" ".join(found.warnings), []).append(name)
    return [(", ".join(each), reason) for reason, each in names.items()]


def basis(shown: Assessment) -> str:
    result = shown.result
    unit = ("row" if result.objective.horizon == 1 else "episode") + "s" * (result.episodes != 1)
    unit = unit.replace("episodes", "stretches of time") if shown.endless else unit
    trained = "a policy" if result.against else "the policy"
    left_out = f", leaving out the {result.left_out:,} that trained {trained}" if result.left_out else ""
    return f"{'Cost' if shown.cost else 'Return'} {result.objective}, scored on {result.episodes:,} {unit}{left_out}"
