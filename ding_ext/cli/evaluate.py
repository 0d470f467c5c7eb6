"""`ding-ext evaluate` and `ding-ext report`."""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ding_ext.atomic import atomically, require_writable
from ding_ext.cli.console import EXPECTED, message_of, print_lines, printable, say
from ding_ext.cli.device import device_name
from ding_ext.config.files import Config, read_yaml
from ding_ext.data.formats.load import load_dataset
from ding_ext.errors import DataError, SettingError
from ding_ext.evaluation.estimates import Estimate
from ding_ext.modules import SOLE, config_for
from ding_ext.report.page import NAMES, Subject, number, render
from ding_ext.run import layout
from ding_ext.run.assessment import Assessed, Evidence, assess, distinct_checkpoints, held_out_of
from ding_ext.run.choice import Ranking, choose
from ding_ext.settings import lookup


def evaluate(
    run: Path,
    data: tuple[str, ...],
    checkpoint: str | None,
    by: str | None,
    module: str | None,
    overrides: Config,
    as_json: bool,
    reading: dict[str, Any],
    cuda: bool,
) -> None:
    """With no `checkpoint`, all are ranked."""
    asked = {name: value for name, value in reading.items() if value not in (None, {}) and name != "trust_pickle"}
    if asked and not data:
        raise SettingError("The options for reading a log go with --data.")
    evidence = (
        _read(run, data, asked, reading["trust_pickle"]) if data else held_out_of(run, module, reading["trust_pickle"])
    )
    checkpoints = [[checkpoint]] if checkpoint else distinct_checkpoints(run)
    assessed = _assessed(run, checkpoints, evidence, overrides, module, cuda)
    choice = None if checkpoint else choose(run, assessed, by or _best_by(run), module)
    if as_json:
        ranked = [_as_json(each) for each, _ in choice.ranked] if choice else [_as_json(assessed[0].shown())]
        more = {"ranked_by": choice.metric, "why": choice.why, "checkpoints": ranked} if choice else {}
        print(json.dumps({**ranked[0], **more}))
        return
    count = len(evidence.data.episode_lengths)
    episodes = f"{count:,} {'' if data else 'held-out '}episode{'s' * (count != 1)}"
    episodes += f", worked out on {device_name(cuda)}" if cuda else ""
    lines = [*_ranking_lines(choice), ""] if choice else []
    print_lines([*lines, *_lines(choice.ranked[0][0] if choice else assessed[0].shown(), episodes)])


def report(runs: tuple[Path, ...], data: tuple[str, ...], target: Path | None, trust_pickle: bool, cuda: bool) -> None:
    target = (target or runs[0] / "report.html").absolute()
    require_writable(target.parent)
    given = _read(runs[0], data, {}, trust_pickle) if data else None
    subjects = []
    for run in runs:
        config = read_yaml(run / layout.CONFIG)
        for module in layout.described(run).get("modules", [SOLE]):
            assessed: list[Assessed] = []
            try:
                evidence = given or held_out_of(run, module, trust_pickle)
                assessed = _assessed(run, distinct_checkpoints(run), evidence, {}, module, cuda)
                choice: Ranking | str = choose(run, assessed, _best_by(run), module)
            except EXPECTED as error:  # its curves are worth a page all the same
                say("warning", choice := message_of(error))
            subjects.append(
                Subject(run, module, dict(config_for(config, module)), [each.shown() for each in assessed], choice)
            )
    with atomically(target) as draft:
        draft.write_text(render(subjects), encoding="utf-8", errors="backslashreplace")
    print(printable(f"Wrote {target}."))


def _read(run: Path, data: tuple[str, ...], asked: dict[str, Any], trust_pickle: bool) -> Evidence:
    """With no options of its own, another log is read as the run's own was, or else by its usual names."""
    offline = read_yaml(run / layout.CONFIG).get("offline") or {}
    as_before = {name: offline[name] for name in ("columns", "bandit") if offline.get(name)}
    if as_before and not asked:
        with contextlib.suppress(DataError, SettingError):
            return Evidence(load_dataset(data, **as_before, trust_pickle=trust_pickle))
    return Evidence(load_dataset(data, **asked, trust_pickle=trust_pickle))


def _best_by(run: Path) -> str | None:
    best_by = lookup(read_yaml(run / layout.CONFIG), "offline.best_by")
    return best_by and best_by[: best_by.startswith(("+", "-"))] + best_by.lstrip("+-").rpartition("/")[2]


def _assessed(
    run: Path, checkpoints: list[list[str]], evidence: Evidence, overrides: Config, module: str | None, cuda: bool
) -> list[Assessed]:
    found, results = [], assess(run, checkpoints, evidence, overrides, module, cuda)
    for index in range(len(checkpoints)):
        if sys.stderr.isatty():
            print(f"Scoring checkpoint {index + 1} of {len(checkpoints)}", end="\r", file=sys.stderr, flush=True)
        found += itertools.islice(results, 1)
    print("\x1b[K" if sys.stderr.isatty() else "", end="", file=sys.stderr)
    return found


def _as_json(assessed: Assessed) -> dict[str, Any]:
    return {
        "checkpoint": assessed.names[0],
        "train_iter": assessed.train_iter,
        "discount": assessed.gamma,
        "objective": "cost" if assessed.cost else "reward",
        "metrics": assessed.metrics,
        "estimates": {name: {**asdict(each), "trusted": each.trusted} for name, each in assessed.estimates.items()},
        "logged_return": {end: getattr(assessed.logged, end) for end in ("value", "low", "high")},
    }


def _shown(found: Estimate) -> str:
    span = "no interval from one episode" if found.low is None else f"{number(found.low)} to {number(found.high)}"
    return f"{number(found.value)} ({span})" if found.trusted else "not supported"


def _ranking_lines(choice: Ranking) -> Iterator[str]:
    columns = list(dict.fromkeys([choice.metric, *({"fqe"} & set(choice.ranked[0][0].estimates))]))
    rows = [["Checkpoint", "Update", *columns]]
    for each, metrics in choice.ranked:
        cells = [
            _shown(each.estimates[name]) if name in each.estimates else number(metrics.get(name)) for name in columns
        ]
        rows.append([", ".join(each.names), f"{each.train_iter:,}", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield ""
    yield f"Chosen: {choice.ranked[0][0].names[0]}. {choice.why}"


def _lines(assessed: Assessed, episodes: str) -> Iterator[str]:
    yield f"Checkpoint {assessed.names[0]} (update {assessed.train_iter:,}) on {episodes}"
    yield ""
    yield f"{'Cost' if assessed.cost else 'Return'}, discounted by {assessed.gamma:g}, with 95% intervals"
    yield f"  {'The log itself':<35}{_shown(assessed.logged)}"
    doubts: dict[str, list[str]] = {}
    for name, found in assessed.estimates.items():
        if not found.trusted:
            doubts.setdefault(" ".join(found.warnings), []).append(name)
            continue
        weighted = f", {found.effective_episodes or 0:,.0f} effective episodes, {found.behaviour} probabilities"
        yield f"  {NAMES[name]:<35}{_shown(found)}{weighted if found.behaviour else ''}"
        yield f"      leaves out {found.leaves_out}"
    yield from (f"  Not supported ({', '.join(names)}): {reason}" for reason, names in doubts.items())
    yield ""
    yield "Metrics"
    yield from (f"  {name:<35}{number(value)}" for name, value in assessed.metrics.items())
