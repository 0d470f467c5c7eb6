"""`ding-ext evaluate` and `ding-ext report`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ding_ext.atomic import atomically, require_writable
from ding_ext.cli.bars import stages
from ding_ext.cli.console import EXPECTED, aligned, message_of, print_lines, say
from ding_ext.cli.device import device_name
from ding_ext.config.files import Config, read_yaml
from ding_ext.data.formats.load import load_dataset
from ding_ext.errors import DataError, SettingError
from ding_ext.estimates import Estimate
from ding_ext.modules import SOLE, config_for
from ding_ext.report import wording
from ding_ext.report.page import render
from ding_ext.report.runs import Subject
from ding_ext.report.wording import NAMES, number, with_interval
from ding_ext.run import layout
from ding_ext.run.assessment import Assessed, Assessor
from ding_ext.run.choice import ESTIMATE, Ranking, choose, estimates_of
from ding_ext.run.evidence import Evidence, HeldOutSets
from ding_ext.settings import lookup, merged
from ding_ext.sweep.plan import Plan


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
    trust_pickle = reading["trust_pickle"]
    evidence = _read(run, data, asked, trust_pickle) if data else HeldOutSets(trust_pickle).of(run, module)
    with stages() as shown:
        assessor, choice = Assessor(overrides, cuda, shown), None
        if checkpoint:
            ranked = [assessor.one(run, checkpoint, evidence, module).shown()]
        else:
            choice = choose(run, assessor.every(run, evidence, module), by or _best_by(run), module)
            ranked = [each for each, _ in choice.ranked]
    if as_json:
        more = (
            {"ranked_by": choice.metric, "why": choice.why, "checkpoints": list(map(as_data, ranked))} if choice else {}
        )
        print(json.dumps({**as_data(ranked[0]), **more}))
        return
    count = len(evidence.data.episode_lengths)
    episodes = "the same episodes" if evidence.fit_on is None else f"{count:,} held-out episode{'s' * (count != 1)}"
    device = [f"Worked out on {device_name(cuda)}."] if cuda else []
    print_lines(
        [
            *verdict_lines(ranked[0]),
            *(_ranking_lines(choice) if choice else []),
            *_details(ranked[0], episodes),
            *device,
        ]
    )


def report(
    runs: Sequence[Path], data: tuple[str, ...], target: Path | None, overrides: Config, trust_pickle: bool, cuda: bool
) -> Path:
    """A sweep's folder stands for its runs, with the checkpoints that it has scored."""
    target = (target or runs[0] / "report.html").absolute()
    require_writable(target.parent)
    plans = {run: Plan.at(run) for run in runs if (run / layout.SWEEP).exists()}
    listed = [(each, plans.get(run)) for run in runs for each in (plans[run].begun() if run in plans else [run])]
    if not listed:
        raise SettingError(f"{runs[0]} has no runs yet.")
    overrides = merged(*(plan.overrides for plan in plans.values()), overrides)
    given, held_out, subjects = (
        _read(listed[0][0], data, {}, trust_pickle) if data else None,
        HeldOutSets(trust_pickle),
        [],
    )
    with stages() as shown:
        assessor = Assessor(overrides, cuda, shown)
        for run, plan in listed:
            config = read_yaml(run / layout.CONFIG)
            for module in layout.described(run).get("modules") or [SOLE]:
                assessed: list[Assessed] = []
                try:
                    evidence = given or held_out.of(run, module)
                    every = plan is None or plan.every_checkpoint
                    assessed = (
                        assessor.every(run, evidence, module)
                        if every
                        else [assessor.one(run, "final", evidence, module)]
                    )
                    choice: Ranking | str = choose(run, assessed, None if plan else _best_by(run), module)
                except EXPECTED as error:  # its curves are worth a page all the same
                    say("warning", choice := message_of(error))
                own = dict(config_for(config, module))
                subjects.append(Subject(run, module, own, [each.shown() for each in assessed], choice, plan))
    with atomically(target) as draft:
        draft.write_text(render(subjects), encoding="utf-8", errors="backslashreplace")
    return target


def _read(run: Path, data: tuple[str, ...], asked: dict[str, Any], trust_pickle: bool) -> Evidence:
    """With no options of its own, another log is read as the run's own was, or else by its usual names."""
    config = read_yaml(run / layout.CONFIG)
    as_before = {name: value for name in ("columns", "bandit") if (value := lookup(config, f"offline.{name}"))}
    if as_before and not asked:
        with contextlib.suppress(DataError, SettingError):
            return Evidence(load_dataset(data, **as_before, trust_pickle=trust_pickle))
    return Evidence(load_dataset(data, **asked, trust_pickle=trust_pickle))


def _best_by(run: Path) -> str | None:
    best_by = lookup(read_yaml(run / layout.CONFIG), "offline.best_by")
    return best_by and best_by[: best_by.startswith(("+", "-"))] + best_by.lstrip("+-").rpartition("/")[2]


def _ends(found: Estimate) -> dict[str, float | None]:
    return {end: getattr(found, end) for end in ("value", "low", "high")}


def as_data(shown: Assessed) -> dict[str, Any]:
    result = shown.result
    return {
        "improvement": {**_ends(result.improvement), "verdict": result.verdict, "warnings": result.advice},
        "estimate": {
            **_ends(result.policy),
            "trusted": result.policy.trusted,
            "log": result.logged,
            "episodes": result.episodes,
            "by_estimator": {
                name: {**_ends(each), "trusted": each.trusted} for name, each in result.by_estimator.items()
            },
            "checks": result.checks,
            "share_outside": result.share_outside,
        },
        "checkpoint": shown.names[0],
        "train_iter": shown.train_iter,
        "horizon": result.objective.horizon,
        "discount": result.objective.discount,
        "objective": "cost" if shown.cost else "reward",
        "metrics": shown.metrics,
        "estimates": {name: {**asdict(each), "trusted": each.trusted} for name, each in shown.estimates.items()},
        "logged_return": _ends(shown.logged),
    }


def verdict_lines(shown: Assessed) -> Iterator[str]:
    result = shown.result
    yield f"Verdict: {result.verdict}. {wording.improvement(shown)}".rstrip()
    yield from (f"  {each}" for each in result.advice)
    if result.policy.value is None:
        return
    yield ""
    yield f"{wording.basis(shown)}, for checkpoint {shown.names[0]} (update {shown.train_iter:,})"
    yield f"  {'The log':<35}{number(result.logged)}"
    yield f"  {'The policy':<35}{number(result.policy.value)} ({wording.span(result.policy)})"
    for name, found in result.by_estimator.items():
        check = f"; it puts the log at {number(result.checks[name])}" if name in result.checks else ""
        yield f"    {NAMES[name]:<33}{with_interval(found)}{check}"


def _ranking_lines(choice: Ranking) -> Iterator[str]:
    columns = list(dict.fromkeys([choice.metric, ESTIMATE]))
    rows = [["Checkpoint", "Update", *columns, "Verdict"]]
    for each, metrics in choice.ranked:
        found = estimates_of(each)
        cells = [with_interval(found[name]) if name in found else number(metrics.get(name)) for name in columns]
        rows.append([", ".join(each.names), f"{each.train_iter:,}", *cells, each.result.verdict])
    yield from ["", *aligned(rows), "", f"Chosen: {choice.ranked[0][0].names[0]}. {choice.why}"]


def _details(shown: Assessed, episodes: str) -> Iterator[str]:
    doubts: dict[str, list[str]] = {}
    if (
        shown.result.advice[:1] != next(iter(shown.estimates.values())).warnings
        or shown.result.policy.value is not None
    ):
        yield from ["", f"Single estimates, on {episodes}", f"  {'The log itself':<35}{with_interval(shown.logged)}"]
        for name, found in shown.estimates.items():
            if not found.trusted:
                doubts.setdefault(" ".join(found.warnings), []).append(name)
                continue
            weighted = f", {found.effective_episodes or 0:,.0f} effective episodes, {found.behaviour} probabilities"
            yield f"  {NAMES[name]:<35}{with_interval(found)}{weighted if found.behaviour else ''}"
            yield f"      leaves out {found.leaves_out}"
    yield from (f"  Not supported ({', '.join(names)}): {reason}" for reason, names in doubts.items())
    yield from ["", f"Metrics, on {episodes}"]
    yield from (f"  {name:<35}{number(value)}" for name, value in shown.metrics.items())
