"""Gathers what runs have stored, and fills the template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ding_ext.errors import OfflineError, warn
from ding_ext.explain.summary import summary_of
from ding_ext.modules import SOLE
from ding_ext.report import charts, wording
from ding_ext.report.curves import SHOWN_FIRST, in_order, series_of
from ding_ext.report.runs import Subject, allowing_for_choice, by_log, pooled
from ding_ext.report.tradeoff import tradeoffs
from ding_ext.run import layout
from ding_ext.run.assessment import Assessor
from ding_ext.settings import lookup


def is_report(path: Path) -> bool:
    """Say whether the file is a page of ours, by the end of its title."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1 << 16)
    return head.startswith(b"<!doctype html>") and " \N{MIDDLE DOT} ding_ext</title>".encode() in head


def template(name: str, **functions: Any) -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ding_ext.report", ""), autoescape=True)
    environment.filters["number"] = lambda value, sign="": wording.number(value, sign).replace("-", "\N{MINUS SIGN}")
    environment.globals.update(functions, wording=wording, draw=charts)
    return environment.get_template(name)


def render(subjects: Sequence[Subject], assessor: Assessor) -> str:
    subjects = allowing_for_choice(subjects)
    names = [each.path.absolute().name for each in subjects]
    if len(set(names)) < len({each.path for each in subjects}):
        names = [str(each.path) for each in subjects]
    runs = {each: _run(each, name) for each, name in zip(subjects, names, strict=True)}
    logs: list[dict[str, Any]] = [
        {"best": runs[ordered[0]], "pools": pooled(ordered), "count": len(ordered)} for ordered in by_log(subjects)
    ]
    for log, of_log in zip(logs, by_log(subjects), strict=True):
        log["tradeoffs"] = list(tradeoffs(of_log, assessor))
        best = log["best"]["subject"]
        try:
            log["tree"] = summary_of(best.path, best.module, best.best, assessor)
        except (OfflineError, OSError) as error:  # a run that goes on may have removed the checkpoint
            warn(f"The report has no decision tree. {error}")
    unscored = [each for each in subjects if not each.checkpoints]
    alike = [*(pool.runs for log in logs for pool in log["pools"]), *([each] for each in unscored)]
    for colour, group in zip(charts.COLOURS, alike, strict=False):
        for each in group:
            runs[each]["colour"] = colour
    ordered = [runs[each] for group in alike for each in group]
    curves: dict[str, list[charts.Curve]] = {}
    for run in reversed(ordered):  # the best are drawn on top
        for (name, held_out), points in run["series"].items():
            curves.setdefault(name, []).append((run["colour"], held_out, points))
    online = [(run["colour"], run["online"]) for run in reversed(ordered) if run["online"]]
    drawn = [(name, charts.curves(curves[name], {each.switch for _, each in online})) for name in in_order(curves)]
    return template("page.html", run_of=runs.get).render(
        runs=ordered,
        logs=logs,
        online=online and charts.online_returns(online),
        curves=drawn[:SHOWN_FIRST],
        more_curves=drawn[SHOWN_FIRST:],
    )


def _run(subject: Subject, name: str) -> dict[str, Any]:
    records = layout.records(subject.path)
    return {
        "subject": subject,
        "name": name if subject.module == SOLE else f"{name}: {subject.module}",
        "colour": charts.PALE,
        "policy": lookup(subject.config, "policy.type", default="a policy"),
        "updates": max((record["train_iter"] for record in records), default=0),
        "data": layout.described(subject.path).training.get(subject.module, layout.TrainingSummary()),
        "series": series_of(records, subject.module),
        "online": _online(records),
    }


def _online(records: Sequence[dict[str, Any]]) -> charts.Online | None:
    def points(first: str, second: str) -> np.ndarray:
        found = [(each[first], each[second]) for each in records if None not in (each.get(first), each.get(second))]
        return np.array(found, float).reshape(-1, 2).T

    if not (steps := points("train_iter", "online/env_steps")).size:
        return None
    played, switch = points("train_iter", "eval/episode_return"), int(steps[0, 0]) - 1
    before, after = played[:, played[0] <= switch], played[:, played[0] > switch]
    after[0] = np.interp(after[0], *steps)
    if before.size and before[0, -1] == switch:
        after = np.column_stack([(0, before[1, -1]), after])
    return charts.Online(switch, before, after, points("online/env_steps", "online/episode_return"))
