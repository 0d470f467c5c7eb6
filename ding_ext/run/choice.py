"""Which of a run's checkpoints to ship, and why."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ding_ext.errors import SettingError
from ding_ext.estimates import Estimate
from ding_ext.evaluation.ranking import ranking
from ding_ext.modules import prefixed
from ding_ext.run import layout
from ding_ext.run.assessment import Assessed
from ding_ext.settings import ESTIMATORS

PLAYED, ESTIMATE = "episode_return", "estimate"


@dataclass(frozen=True)
class Ranking:
    #: Best first, each with all its metrics: those of training too, but no estimate that is in doubt.
    #: Each is as it is shown, with costs as costs.
    ranked: list[tuple[Assessed, dict[str, float]]]
    metric: str
    why: str


def estimates_of(assessed: Assessed) -> dict[str, Estimate]:
    return {ESTIMATE: assessed.result.policy, **assessed.estimates}


def choose(run: Path, assessed: list[Assessed], by: str | None, module: str | None) -> Ranking:
    """By `by`; or else by the first there is of played return, the verdict's estimate, FQE and likeness to the log."""
    (prefix,) = prefixed(module or "", {"": None})
    logged = {
        record["train_iter"]: {
            key.removeprefix(f"eval/{prefix}"): value for key, value in record.items() if value is not None
        }
        for record in layout.records(run)
        if "eval/value" in record
    }
    rows = []
    for each in assessed:
        trained = {name: value for name, value in logged.get(each.train_iter, {}).items() if name not in ESTIMATORS}
        trusted = {name: found.value for name, found in estimates_of(each).items() if found.trusted}
        rows.append((each, {**trained, **each.metrics, **trusted}))
    known, note = list({name: None for _, metrics in rows for name in metrics}), ""
    if by is not None and by.lstrip("+-") in (*ESTIMATORS, ESTIMATE) and by.lstrip("+-") not in known:
        by, note = None, f" The log supports no {by} estimate for any checkpoint."
    if by is None and PLAYED not in known:
        by = next((name for name in (ESTIMATE, "fqe") if name in known), None)
    metric, sign = ranking(by, [name for name in known if name not in ("train_iter", "value")])
    scored = [row for row in rows if metric in row[1]]
    if not scored:
        raise SettingError(f"No checkpoint has the metric {metric}.")
    ranked = sorted(scored, key=lambda row: (-sign * row[1][metric], -row[0].train_iter))
    why = _why(ranked, metric, sign) + note
    if unscored := [row for row in rows if metric not in row[1]]:
        why += f" {len(unscored)} with no {metric} to go by come last."
    return Ranking([(each.shown(), metrics) for each, metrics in (*ranked, *unscored)], metric, why)


def _why(ranked: list[tuple[Assessed, dict[str, float]]], metric: str, sign: int) -> str:
    (best, metrics), others = ranked[0], ranked[1:]
    most = "highest" if sign > 0 else "lowest"
    if metric == PLAYED:
        return f"It earned the {most} return in the environment, {metrics[metric]:.4g}."
    if metric not in estimates_of(best):
        imitates = (
            " That favours imitation of the log, and says little of return."
            if metric.startswith(("action_", "energy_"))
            else ""
        )
        return f"It has the {most} {metric}, {metrics[metric]:.4g}.{imitates}"
    own, kind = estimates_of(best)[metric], "cost" if best.cost else "return"
    most, name = "highest" if (sign > 0) != best.cost else "lowest", "" if metric == ESTIMATE else f"{metric.upper()} "
    why = f"It has the {most} {name}estimate of {kind}, {estimates_of(best.shown())[metric].value:.4g}."
    spans = [(estimates_of(each)[metric].low or 0, estimates_of(each)[metric].high or 0) for each, _ in others]
    if close := sum(high >= (own.low or 0) and low <= (own.high or 0) for low, high in spans):
        why += f" Its interval overlaps those of {close} of the other {len(others)}, so the lead is not certain."
    return why
