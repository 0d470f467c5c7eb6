"""Gathers what runs have stored, and fills the template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ding_ext.modules import SOLE
from ding_ext.report import charts, wording
from ding_ext.report.runs import Subject, by_log, pooled
from ding_ext.run import layout
from ding_ext.settings import ESTIMATORS, lookup

_FIRST = ("episode_return", "total_loss", "critic_loss", "td_error", "action_error", "action_match", "initial_value")
_UNDRAWN = ("value", "episode_return_std", *(f"{name}_{end}" for name in ESTIMATORS for end in ("low", "high")))
#: Only a loss means the same in training as in evaluation. A policy's own td_error, for one, does not.
_OWN = ", in training"
_OPEN_CHARTS = 6


def is_report(path: Path) -> bool:
    """Say whether the file is a page of ours, by the end of its title."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1 << 16)
    return head.startswith(b"<!doctype html>") and " \N{MIDDLE DOT} ding_ext</title>".encode() in head


def render(subjects: Sequence[Subject]) -> str:
    names = [each.path.absolute().name for each in subjects]
    if len(set(names)) < len({each.path for each in subjects}):
        names = [str(each.path) for each in subjects]
    runs = {each: _run(each, name) for each, name in zip(subjects, names, strict=True)}
    logs: list[dict[str, Any]] = [
        {"best": runs[ordered[0]], "pools": pooled(ordered), "count": len(ordered)} for ordered in by_log(subjects)
    ]
    unscored = [each for each in subjects if not each.checkpoints]
    alike = [*(pool.runs for log in logs for pool in log["pools"]), *([each] for each in unscored)]
    for colour, group in zip(charts.COLOURS, alike, strict=False):
        for each in group:
            runs[each]["colour"] = colour
    ordered = [runs[each] for group in alike for each in group]
    curves: dict[str, list[charts.Curve]] = {}
    for run in reversed(ordered):  # the best are drawn on top
        for (name, held_out), points in run["series"].items():
            curves.setdefault(name, []).append((run["colour"], held_out, np.array(points).T))
    order = sorted(
        curves, key=lambda name: (name.endswith(_OWN), name not in _FIRST, (*_FIRST, name).index(name), name)
    )
    online = [(run["colour"], run["online"]) for run in reversed(ordered) if run["online"]]
    drawn = [(name, charts.curves(curves[name], {each.switch for _, each in online})) for name in order]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ding_ext.report", ""), autoescape=True)
    environment.filters["number"] = lambda value, sign="": wording.number(value, sign).replace("-", "\N{MINUS SIGN}")
    environment.globals.update(wording=wording, draw=charts, run_of=runs.get)
    return environment.get_template("page.html").render(
        runs=ordered,
        logs=logs,
        online=online and charts.online_returns(online),
        curves=drawn[:_OPEN_CHARTS],
        more_curves=drawn[_OPEN_CHARTS:],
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
        "series": _series(records, subject.module),
        "online": _online(records),
    }


def _series(records: Sequence[dict[str, Any]], module: str) -> dict[tuple[str, bool], list[tuple[int, float]]]:
    """The points of each curve, by its title and whether it is from evaluation."""
    series: dict[tuple[str, bool], list[tuple[int, float]]] = {}
    for section in ("train", "eval"):
        prefix = f"{section}/{module}/" if module else f"{section}/"
        for record in records:
            for key, value in record.items():
                name = key.removeprefix(prefix)
                if name != key and name not in _UNDRAWN and value is not None:
                    title = name + _OWN if section == "train" and "loss" not in name else name
                    series.setdefault((title, section == "eval"), []).append((record["train_iter"], value))
    # A training figure that never changes, such as a learning rate, makes a chart that says nothing.
    return {key: points for key, points in series.items() if key[1] or len(points) == 1 or np.ptp(points, axis=0)[1]}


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
