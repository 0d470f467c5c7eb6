"""`ding-ext sweep`."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_ext.algorithms import grids
from ding_ext.algorithms.grids import Grid
from ding_ext.atomic import LOCK, lock_folder, remove_drafts
from ding_ext.cli.bars import stages
from ding_ext.cli.console import aligned, cores, import_di_engine, import_own, print_lines, say, uses_cuda
from ding_ext.cli.request import log_name, time_to_read
from ding_ext.config.files import assigned
from ding_ext.data.formats.paths import absolute
from ding_ext.errors import RunError, SettingError
from ding_ext.run import layout
from ding_ext.run.imports import require_trusted
from ding_ext.settings import Reading, Settings, merged, settings_of, source_of
from ding_ext.sweep.plan import Plan, trials_of
from ding_ext.sweep.running import OUTPUT, run_all

if TYPE_CHECKING:
    from ding_ext.run.assessment import Assessment

_OF_RANKING = {f"offline.{name}" for name in ("horizon", "discount", "eval_episodes", "score_range")}


def sweep(
    out: Path | None, resume: bool, jobs: int | None, as_json: bool, device: str, imports: Sequence[str], **flags: Any
) -> None:
    if not flags["data"] and not (resume and out):
        raise SettingError("Name the log to train on: --data PATH.")
    out = out or Path("runs", f"sweep-{log_name(flags['data'])}")
    require_sweep_folder(out)
    if flags["episodes"] and not flags["env"] and flags["data"]:
        raise SettingError("--episodes are played in an environment. Name it: --env ID.")
    settings = settings_of(assigned(flags["assignments"]))
    if flags["benchmark"] and flags["data"]:
        flags["assignments"] = _benchmark_assignments(settings, flags)
        flags["episodes"] = None
    if settings.until is None and (until := time_to_read(flags["data"], out)) is not None:
        flags["assignments"] = (*flags["assignments"], f"offline.until={until}")
    plan = None if flags["data"] else _resumed(out, imports, **flags)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not as_json:
        print_lines([f"Loading DI-engine and the log, for the sweep in {out}."])
    import_di_engine()
    import_own(imports)
    plan = plan or _planned(out, imports, **flags)
    lock = lock_folder(out, "sweep")
    try:
        plan = plan.following(Plan.at(out)) if (out / layout.SWEEP).exists() else plan
        plan.save()
        with leaving_on_sigterm():
            _carry_out(plan, jobs, device, as_json)
    finally:
        lock.release()


@contextmanager
def leaving_on_sigterm() -> Iterator[None]:
    """By an exception, so that the runs save before the command ends."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def require_sweep_folder(out: Path) -> None:
    remove_drafts(out)
    if (out / layout.SWEEP).exists():
        Plan.at(out)  # it refuses another program's file
    elif out.exists() and any(each.name != LOCK for each in out.iterdir()):
        raise SettingError(f"{out} exists, and holds no sweep. Name another folder.")


def _benchmark_assignments(settings: Settings, flags: dict[str, Any]) -> list[str]:
    """What --set gives every run. With nothing to estimate, no episode is held out unless the user asks."""
    if not flags["env"]:
        raise SettingError("A benchmark plays its runs in an environment. Name it: --env ID.")
    if flags["every"] or {flags["horizon"], flags["discount"], settings.horizon, settings.discount} != {None}:
        raise SettingError("A benchmark counts whole, undiscounted episodes. It takes no --all, horizon or discount.")
    own = {"env": flags["env"], "eval_episodes": flags["episodes"]}
    own = {name: value for name, value in own.items() if value is not None}
    if twice := own.keys() & settings.model_fields_set:
        raise SettingError(f"A flag already sets offline.{min(twice)}. Leave out that --set.")
    added = [f"offline.{name}={json.dumps(value)}" for name, value in own.items()]
    return ["offline.held_out=0", *flags["assignments"], *added]


def _resumed(out: Path, imports: Sequence[str], trust_pickle: bool, episodes: int | None, **others: Any) -> Plan:
    changes = {**others.pop("reading"), **{name: each for name, each in others.items() if each is not False}}
    if given := [name for name, value in changes.items() if value not in (None, (), {})]:
        raise SettingError(f"To change a sweep's {min(given)}, give its whole command again, with --data.")
    plan = stored_plan(out, imports, trust_pickle)
    if plan.chooses:
        raise SettingError(f"These are candidates of `train`. Go on by: ding-ext train --resume --out {out.parent}")
    if episodes and plan.benchmark:
        raise SettingError("A benchmark's runs all play the same episodes. For other --episodes, begin a new one.")
    if episodes and plan.env is None:
        raise SettingError("This sweep has no environment. Give its whole command again, with --env.")
    return plan.model_copy(update={"episodes": episodes or plan.episodes})


def stored_plan(out: Path, imports: Sequence[str], trust_pickle: bool) -> Plan:
    """It runs no code that the user has not allowed again."""
    plan = Plan.at(out)
    own = {"policy": {"import_names": plan.imports}, "offline": {"env": plan.env}}
    require_trusted([own, *map(plan.assignments, plan.trials)], imports, out / layout.SWEEP)
    if plan.trusts_pickles and not trust_pickle:
        raise SettingError(f"{out / layout.SWEEP} lets its log run code. If you trust that log, add: --trust-pickle")
    return plan


def _planned(out: Path, imports: Sequence[str], data: Sequence[str], reading: dict[str, Any], **flags: Any) -> Plan:
    from ding_ext.acting.environments import make_env
    from ding_ext.run.logs import reading_like

    settings = settings_of(merged(assigned(flags["assignments"]), {"offline": reading}))
    horizon = flags["horizon"]
    if flags["env"] is not None:
        with make_env(flags["env"]) as env:  # a mistake shows now, and not after the training
            horizon = horizon or settings.horizon or getattr(env.spec, "max_episode_steps", None)
    as_runs_read = settings.model_dump(include=set(Reading.model_fields), exclude_unset=True)
    if settings.init_from is not None:
        as_runs_read = reading_like(source_of(settings.init_from)[0], data, as_runs_read)
    names = [name.strip() for each in flags["policies"] for name in each.split(",") if name.strip()]
    grid = _grid(names, flags["grid"], data, {**as_runs_read, "trust_pickle": flags["trust_pickle"]})
    return Plan(
        folder=out,
        trials=trials_of(grid, flags["seeds"] or 1),
        flags=_train_flags(data, {**flags, **reading}),
        imports=list(imports),
        horizon=horizon,
        discount=flags["discount"],
        every_checkpoint=flags["every"],
        env=flags["env"],
        episodes=flags["episodes"],
        benchmark=flags["benchmark"],
    )


def _train_flags(data: Sequence[str], given: dict[str, Any]) -> list[str]:
    """Their order is stored: the same command must give the same list to go on with a sweep."""
    flags = [f"--data={path}" for path in absolute(data)]
    flags += [f"--set={each}" for each in given["assignments"]]
    for role, names in given.get("columns", {}).items():
        flags.append(f"--column={role}={names if isinstance(names, str) else ','.join(names)}")
    for name in ("steps", "time_limit", "subset", "query", "ends", "bandit", "trust_pickle"):
        if value := given.get(name):
            flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    for name in ("missing_reward", "limits"):
        if name in given:
            flags.append(f"--set=offline.{name}={json.dumps(given[name], ensure_ascii=False)}")
    if "discrete" in given:
        flags.append("--discrete" if given["discrete"] else "--continuous")
    if "lagged" in given:
        flags.append("--lagged" if given["lagged"] else "--not-lagged")
    return flags


def _grid(policies: list[str], axes: Sequence[str], data: Sequence[str], reading: dict[str, Any]) -> Grid:
    from ding_ext.algorithms.registry import entry_named
    from ding_ext.configure.build import full_name
    from ding_ext.data.dataset.fitting import action_kind
    from ding_ext.data.formats.load import load

    dataset = load(data, **reading).dataset
    actions = action_kind(dataset.log, reading.get("discrete"))
    if not dataset.log.spec.objective.rewarded:
        usual = grids.DEMONSTRATIONS if actions == "continuous" else grids.CLONING
    elif actions == "discrete":
        usual = grids.BANDIT if dataset.episode_lengths.max() == 1 else grids.DISCRETE
    else:
        usual = grids.MIXED if actions == "mixed" else grids.CONTINUOUS
    matches = []
    for axis in axes:
        if not (match := re.fullmatch(r"(?:(\w+):)?([\w.]+)=(.+)", axis.strip())):
            raise SettingError(f"--grid takes KEY=A,B or POLICY:KEY=A,B, not {axis!r}.")
        matches.append(match)
    if not policies and not axes:
        return usual
    named = [each[1] for each in matches if each[1]]
    grid: dict[str, dict[str, list[str]]] = {name: {} for name in [*policies, *named] or [name for name, _ in usual]}
    entries = {name: entry_named(name) for name in grid}
    for policy, key, values in (each.groups() for each in matches):
        owners = {name: full_name(key, entries[name], dataset) for name in ([policy] if policy else grid)}
        if shared := _OF_RANKING.intersection(owners.values()):
            raise SettingError(f"Runs are compared with one {min(shared)}. Give it by --set, and not by --grid.")
        if not any(owners.values()):
            raise SettingError(f"{key} is no setting of {' or '.join(owners)}. `ding-ext settings POLICY` lists them.")
        for name, setting in owners.items():
            if setting is not None:
                grid[name][setting] = [each.strip() for each in re.split(r",(?![^\[]*\])", values)]
    return list(grid.items())


def slots_for(jobs: int | None, cuda: bool) -> list[str | None]:
    import torch

    if not cuda:
        return [None] * (jobs or cores())
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))).split(",")
    return [gpus[index % len(gpus)] for index in range(jobs or len(gpus))]


def _carry_out(plan: Plan, jobs: int | None, device: str, as_json: bool) -> None:
    from ding_ext.cli import report
    from ding_ext.cli.evaluate import as_data
    from ding_ext.report import wording
    from ding_ext.report.page import render
    from ding_ext.run.assessment import Assessor, best_of
    from ding_ext.run.logs import RunLogs
    from ding_ext.sweep.candidates import chosen_first, play

    page = (plan.folder / report.REPORT).absolute()
    report.require_free(page)
    cuda = uses_cuda(device)
    failed = _train_and_score(plan, slots_for(jobs, cuda), device, quiet=as_json)
    if plan.benchmark:
        return _report_benchmark(plan, failed, page, as_json)
    with stages() as stage:
        assessor = Assessor(RunLogs(plan.trusts_pickles), plan.overrides, cuda, stage)
        subjects = [each for run in plan.begun() for each in report.subjects_of(run, plan, assessor)]
        for each in subjects:
            if isinstance(each.choice, str):
                failed.setdefault(each.path.name, each.choice)
        candidates = [found for each in subjects if each.path.name not in failed for found in each.checkpoints]
        if not candidates:
            raise RunError(f"Every run failed. The first: {next(iter(failed.values()))}")
        play(plan, candidates, stage)
        order, why = chosen_first(plan, candidates, assessor)
    order = best_of(order)
    plan.chosen = order[0].key
    plan.save()
    report.write(render(subjects, assessor), page)
    if as_json:
        rows = [{"run": str(each.run), "played": plan.played.get(each.key, []), **as_data(each)} for each in order]
        print(json.dumps({"chosen": rows[0], "why": why, "ranking": rows, "failed": failed, "report": str(page)}))
    else:
        chosen = f"Chosen: {order[0].run}, checkpoint {order[0].names[0]}. {why}"
        print_lines([*ranking_lines(plan, order, failed), chosen, *wording.verdict(order[0]), f"The report is {page}."])


def _report_benchmark(plan: Plan, failed: dict[str, str], page: Path, as_json: bool) -> None:
    from ding_ext.cli.report import write_benchmarks
    from ding_ext.report.benchmark import final_rows
    from ding_ext.sweep.results import STATISTICS, Results

    results = Results.of(plan)
    failed = {**dict.fromkeys(results.missing, "It has no final return."), **failed}
    if not results.experiments:
        raise RunError(f"Every run failed. The first: {next(iter(failed.values()))}")
    _, *tables = map(str, write_benchmarks([results], page))
    finals = final_rows(results)
    if as_json:
        print(json.dumps({"results": finals, "failed": failed, "report": str(page), "tables": tables}))
        return
    rows = [["Policy", "Seeds", "Mean", "Interquartile mean"]]
    for row in finals:
        rows.append([row["policy"], str(row["seeds"]), *(_figure(row, name) for name in STATISTICS)])
    print_lines(["", f"The final return in {plan.env}, with 95% intervals over seeds.", "", *aligned(rows)])
    print_lines([*(f"{name}  failed: {cause}" for name, cause in failed.items()), ""])
    print_lines([f"The report is {page}, with CSV files beside it."])


def _figure(row: dict[str, Any], name: str) -> str:
    from ding_ext.report.wording import number

    interval = f" ({number(row[f'{name}_low'])} to {number(row[f'{name}_high'])})"
    return number(row[name]) + (interval if row["seeds"] > 1 else "")


def _train_and_score(plan: Plan, slots: Sequence[str | None], device: str, quiet: bool) -> dict[str, str]:
    """Return the cause for each run that failed. The others' scores are then cached in their folders."""
    count, failed = len(plan.trials), {}
    if not quiet:
        print_lines([f"{count} runs, {min(len(slots), count)} at a time. Each writes its own {OUTPUT}."])
    with stages() as stage, closing(run_all(plan, slots, device)) as tasks:
        advance = stage("Training", count) if plan.benchmark else stage("Training and scoring", 2 * count)
        for task, cause in tasks:
            advance()
            if cause is not None:
                failed[task.trial.name] = cause
                say("warning", f"{task.trial.name} failed. {cause}")
            elif not quiet:
                print_lines([f"  {'trained' if task.command == 'train' else 'scored '}  {task.trial.name}"])
    return failed


def ranking_lines(plan: Plan, order: Sequence[Assessment], failed: dict[str, str]) -> Iterator[str]:
    from ding_ext.report import wording
    from ding_ext.report.limits import none_keeps

    limited = [each.name for each in order[0].result.limits]
    rows = [["Run", "Checkpoint", "Estimate", *limited, "Verdict", "Played" if plan.env else ""]]
    for each in order:
        returns = [-value if each.cost else value for value in plan.played.get(each.key, [])]
        played = f"{wording.number(sum(returns) / len(returns))} in {len(returns)}" if returns else ""
        estimates = [wording.for_choice(found, each.result) for found in (each.result.policy, *each.result.limits)]
        rows.append([each.run.name, each.names[0], *estimates, each.result.verdict, played])
    best = order[0]
    if best.result.policy.value is not None:
        yield from ["", f"{wording.basis(best)}. The log's own is {wording.number(best.result.logged)}."]
    yield from ["", *aligned(rows), *(f"{name}  failed: {cause}" for name, cause in failed.items()), ""]
    yield from filter(None, [none_keeps([each.result for each in order])])
