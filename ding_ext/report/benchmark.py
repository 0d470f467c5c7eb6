"""A benchmark's results as a page, and as tables for a spreadsheet."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ding_ext.data.formats.table_writer import as_text
from ding_ext.report import charts
from ding_ext.report.page import template
from ding_ext.report.runs import RANGE_STEPS, d4rl_range
from ding_ext.settings import settings_of
from ding_ext.sweep.results import STATISTICS, Results

_FIGURES = [f"{name}{end}" for name in STATISTICS for end in ("", "_low", "_high")]
#: The columns of each table, after `sweep` and `policy`.
_COLUMNS = {
    "results": ["seeds", *_FIGURES, *(f"score_{name}" for name in _FIGURES)],
    "curves": ["update", *_FIGURES],
    "returns": ["seed", "update", "return"],
}


def final_rows(results: Results) -> list[dict[str, Any]]:
    """With scores from 0 to 100, where their range is known."""
    plan = results.plan
    span = settings_of(plan.assignments(plan.trials[0])).score_range
    if span is None and plan.horizon == RANGE_STEPS:
        span = d4rl_range(str(plan.env))
    rows: list[dict[str, Any]] = [{"policy": each.name, **each.final} for each in results.experiments]
    if span is not None and span[0] != span[1]:
        for row in rows:
            row.update({f"score_{name}": 100 * (row[name] - span[0]) / (span[1] - span[0]) for name in _FIGURES})
    return [{name: value if pd.notna(value) else None for name, value in row.items()} for row in rows]


def render(benchmarks: Sequence[Results]) -> str:
    sections = []
    for results in benchmarks:
        plan = results.plan
        colours = [*charts.COLOURS, *[charts.PALE] * len(results.experiments)]
        curves = [(colour, each.curve) for colour, each in zip(colours, results.experiments, strict=False)]
        sections.append(
            {
                "name": plan.folder.absolute().name,
                "env": plan.env,
                "episodes": settings_of(plan.assignments(plan.trials[0])).eval_episodes,
                "rows": list(zip(colours, final_rows(results), strict=False)),
                "charts": {name: charts.bands(curves[::-1], name) for name in STATISTICS},  # the best on top
                "missing": results.missing,
            }
        )
    return template("benchmark.html").render(sections=sections)


def table_paths(page: Path) -> dict[str, Path]:
    return {kind: page.with_name(f"{page.stem}-{kind}.csv") for kind in _COLUMNS}


def is_table(path: Path, kind: str) -> bool:
    """Say whether the file is a table of ours, by its header."""
    header = _as_csv([], kind).encode()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(header)) == header


def tables(benchmarks: Sequence[Results]) -> dict[str, str]:
    """The text of each CSV file."""
    rows: dict[str, list[dict[str, Any]]] = {kind: [] for kind in _COLUMNS}
    for results in benchmarks:
        for experiment, final in zip(results.experiments, final_rows(results), strict=True):
            names = {"sweep": as_text(str(results.plan.folder)), "policy": as_text(experiment.name)}
            returns = experiment.returns.unstack().dropna().rename("return")
            rows["results"].append({**final, **names})
            for kind, table in (("curves", experiment.curve), ("returns", returns)):
                rows[kind] += table.reset_index().assign(**names).to_dict("records")
    return {kind: _as_csv(each, kind) for kind, each in rows.items()}


def _as_csv(rows: list[dict[str, Any]], kind: str) -> str:
    table = pd.DataFrame(rows, columns=["sweep", "policy", *_COLUMNS[kind]])
    return table.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
