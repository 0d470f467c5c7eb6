"""Gathers what runs have stored, and fills the template."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ding_ext.modules import SOLE
from ding_ext.report import charts
from ding_ext.run import layout
from ding_ext.run.assessment import Assessed
from ding_ext.run.choice import Ranking
from ding_ext.settings import ESTIMATORS, lookup

NAMES = {
    "fqe": "Fitted Q evaluation",
    "is": "Importance sampling",
    "wis": "Importance sampling, normalised",
    "pdis": "Per-decision sampling",
    "wpdis": "Per-decision sampling, normalised",
    "dr": "Doubly robust",
    "wdr": "Doubly robust, normalised",
}
_FIRST = ("episode_return", "total_loss", "critic_loss", "td_error", "action_error", "action_match", "initial_value")
_UNDRAWN = ("value", "episode_return_std", *(f"{name}_{end}" for name in ESTIMATORS for end in ("low", "high")))
#: Only a loss means the same in training as in evaluation. A policy's own td_error, for one, does not.
_OWN = ", in training"
_OPEN_CHARTS = 9


@dataclass(frozen=True)
class Subject:
    """A run, or one module of it."""

    path: Path
    module: str
    config: dict[str, Any]
    #: Oldest first.
    assessed: list[Assessed]
    #: Or the reason why its checkpoints could not be scored.
    choice: Ranking | str


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def render(subjects: Sequence[Subject]) -> str:
    names = [each.path.absolute().name for each in subjects]
    if len(set(names)) < len({each.path for each in subjects}):
        names = [str(each.path) for each in subjects]
    runs = [_run(each, name, index) for index, (each, name) in enumerate(zip(subjects, names, strict=True))]
    curves: dict[str, list[charts.Curve]] = {}
    for run in runs:
        for (name, held_out), points in run["series"].items():
            curves.setdefault(name, []).append((run["colour"], held_out, np.array(points).T))
    order = sorted(curves, key=lambda name: (name.endswith(_OWN), name not in _FIRST, (*_FIRST, name).index(name)))
    drawn = [(name, charts.curves(curves[name])) for name in order]
    estimated = {}
    for name in ESTIMATORS:
        found = [(run["colour"], run["assessed"]) for run in runs if run["assessed"]]
        shown = [each.estimates[name] for _, assessed in found for each in assessed]
        if any(each.trusted or (name == "fqe" and each.value is not None) for each in shown):
            estimated[name] = charts.estimates(found, name)
    returns = [(run["colour"], run["data"]["returns"]) for run in runs if run["data"].get("returns")]
    unit = "cost" if any(each.cost for subject in subjects for each in subject.assessed) else "return"
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ding_ext.report", ""), autoescape=True)
    environment.filters["number"] = lambda value: number(value).replace("-", "\N{MINUS SIGN}")
    return environment.get_template("page.html").render(
        runs=runs,
        unit=unit,
        names=NAMES,
        estimated=estimated,
        returns=returns and charts.returns(returns, unit),
        curves=drawn[:_OPEN_CHARTS],
        more_curves=drawn[_OPEN_CHARTS:],
    )


def _run(subject: Subject, name: str, index: int) -> dict[str, Any]:
    records, prefix = layout.records(subject.path), f"{subject.module}/" if subject.module else ""
    series: dict[tuple[str, bool], list[tuple[int, float]]] = {}
    for record in records:
        for key, value in record.items():
            section, _, figure = key.partition("/")
            if figure and figure.startswith(prefix) and value is not None and figure[len(prefix) :] not in _UNDRAWN:
                title = figure[len(prefix) :] + _OWN * (section == "train" and "loss" not in figure)
                series.setdefault((title, section == "eval"), []).append((record["train_iter"], value))
    doubts: dict[str, list[str]] = {}
    if isinstance(subject.choice, Ranking):
        for estimator, found in subject.choice.ranked[0][0].estimates.items():
            if not found.trusted:
                doubts.setdefault(" ".join(found.warnings), []).append(estimator)
    return {
        **vars(subject),
        "name": name if subject.module == SOLE else f"{name}: {subject.module}",
        "colour": charts.COLOURS[index % len(charts.COLOURS)],
        "policy": lookup(subject.config, "policy.type", default="a policy"),
        "updates": max((record["train_iter"] for record in records), default=0),
        "data": layout.described(subject.path).get("training", {}).get(subject.module, {}),
        # A training figure that never changes, such as a learning rate, makes a chart that says nothing.
        "series": {
            key: points for key, points in series.items() if key[1] or len(points) == 1 or np.ptp(points, axis=0)[1]
        },
        "doubts": doubts,
    }
