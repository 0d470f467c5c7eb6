"""A policy's limits in words."""

from collections.abc import Sequence

from ding_ext.estimates.results import Improvement, LimitEstimate

_STATUS = {"kept": "is kept", "broken": "is broken", "unclear": "is not shown to be kept"}


def limit_lines(result: Improvement) -> list[str]:
    lines = [_line(each, result) for each in result.limits]
    if result.verdict_on_return == "worse" and result.verdict == "unclear":
        names = ", ".join(each.name for each in result.broken_by_baseline)
        lines.append(f"It does worse than {result.against or 'the log'}, but that breaks the limit on {names}.")
    return lines


def none_keeps(results: Sequence[Improvement]) -> str:
    """How near the best of these candidates comes. It is empty if one keeps every limit."""
    if not results or (nearest := min(results, key=lambda each: each.limit_rank)).keeps_limits:
        return ""
    missed = [each for each in nearest.limits if each.status != "kept"]
    limits = " and ".join(f"{each.name} at or under {each.most:g}" for each in missed)
    if not all(each.trusted for each in missed):
        return f"The log cannot show that any candidate keeps {limits}."
    return f"No candidate credibly keeps {limits}. The nearest comes to {' and '.join(map(_figure, missed))}."


def _line(limit: LimitEstimate, result: Improvement) -> str:
    subject = f"The limit of {limit.most:g} on {limit.name}"
    if not limit.trusted:
        reasons = " ".join(each for each in limit.warnings if each not in result.warnings)
        guess = "" if limit.value is None or limit.only_zeros else f" An estimate in doubt is {_figure(limit)}."
        return f"{subject} cannot be judged{f'. {reasons}' if reasons else ', for the same reason.'}{guess}"
    if limit.only_zeros:
        leaves = (
            f"leaves what it has seen on {limit.high:.1%} of steps" if limit.high else "stays within what it has seen"
        )
        return f"{subject} {_STATUS[limit.status]}: the log has only zeros there, and the policy {leaves}."
    baseline = "" if limit.baseline is None else f", and {limit.baseline:.4g} for {result.against}"
    return f"{subject} {_STATUS[limit.status]}: {_figure(limit)}, against {limit.logged:.4g} in the log{baseline}."


def _figure(limit: LimitEstimate) -> str:
    if limit.only_zeros:
        return f"{limit.high:.1%} of steps beyond what the log has seen"
    return f"{limit.value:.4g} a step (95% interval {limit.low:.4g} to {limit.high:.4g})"
