"""`ding-ext sweep`."""

from __future__ import annotations

import fcntl
import json
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_ext.algorithms import grids
from ding_ext.algorithms.grids import Grid
from ding_ext.cli.bars import stages
from ding_ext.cli.console import EXPECTED, aligned, cores, import_di_engine, import_own, message_of, print_lines, say
from ding_ext.config.files import assigned
from ding_ext.data.formats.paths import absolute
from ding_ext.errors import RunError, SettingError
from ding_ext.run import layout
from ding_ext.settings import settings_of
from ding_ext.sweep import plan as plans
from ding_ext.sweep.plan import Plan
from ding_ext.sweep.running import OUTPUT, run_all

if TYPE_CHECKING:
    from ding_ext.sweep.ranking import Entrant

_OF_READING = ("columns", "time_limit", "discrete", "subset", "bandit", "trust_pickle")


def sweep(out: Path | None, resume: bool, jobs: int | None, as_json: bool, device: str, **flags: Any) -> None:
    if not flags["data"] and not (resume and out):
        raise SettingError("Name the log to train on: --data PATH.")
    out = out or Path("runs", f"sweep-{Path(absolute(flags['data'])[0]).name.partition('.')[0].strip('*') or 'data'}")
    if out.exists() and not (out / layout.SWEEP).exists() and any(each.name != ".lock" for each in out.iterdir()):
        raise SettingError(f"{out} exists, and holds no sweep. Name another folder.")
    if flags["episodes"] and not flags["env"] and flags["data"]:
        raise SettingError("--episodes are played in an environment. Name it: --env ID.")
    settings_of(assigned(flags["assignments"]))
    plan = None if flags["data"] else _resumed(out, flags)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not as_json:
        print_lines([f"Loading DI-engine and the log, for the sweep in {out}."])
    import_di_engine()
    import_own(flags["imports"] if plan is None else plan.imports)
    plan = plan or _planned(out, **flags)
    out.mkdir(parents=True, exist_ok=True)
    with (out / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"Another sweep is running in {out}.") from None
        plan = plan.following(Plan.at(out)) if (out / layout.SWEEP).exists() else plan
        plan.save()
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the runs save
        try:
            _carry_out(plan, jobs, device, as_json)
        finally:
            signal.signal(signal.SIGTERM, before)


def _resumed(out: Path, flags: dict[str, Any]) -> Plan:
    given = {
        name: value
        for name, value in flags.items()
        if value or (name in ("discrete", "discount") and value is not None)
    }
    if others := sorted(set(given) - {"episodes"}):
        raise SettingError(f"To change a sweep's {others[0]}, give its whole command again, with --data.")
    plan = Plan.at(out)
    if given and plan.env is None:
        raise SettingError("This sweep has no environment. Give its whole command again, with --env.")
    return plan.model_copy(update=given)


def _planned(out: Path, data: Sequence[str], policies: Sequence[str], grid: Sequence[str], **flags: Any) -> Plan:
    from ding_ext.acting.environments import make_env

    reading = {name: flags[name] for name in _OF_READING}
    shared = [f"--data={path}" for path in absolute(data)] + [f"--set={each}" for each in flags["assignments"]]
    shared += [
        f"--column={role}={each if isinstance(each, str) else ','.join(each)}"
        for role, each in reading["columns"].items()
    ]
    shared += [f"--{name.replace('_', '-')}={flags[name]}" for name in ("steps", "time_limit", "subset") if flags[name]]
    shared += [f"--{name.replace('_', '-')}" for name in ("bandit", "trust_pickle") if flags[name]]
    shared += [] if flags["discrete"] is None else ["--discrete" if flags["discrete"] else "--continuous"]
    horizon = flags["horizon"]
    if flags["env"] is not None:
        with make_env(flags["env"]) as env:  # a mistake shows now, and not after the training
            horizon = horizon or getattr(env.spec, "max_episode_steps", None)
    names = [name.strip() for each in policies for name in each.split(",") if name.strip()]
    return Plan(
        folder=out,
        trials=plans.trials_of(_grid(names, grid, data, reading), flags["seeds"] or 1),
        flags=shared,
        imports=list(flags["imports"]),
        horizon=horizon,
        every_checkpoint=flags["every"],
        **{name: flags[name] for name in ("discount", "env", "episodes")},
    )


def _grid(policies: list[str], axes: Sequence[str], data: Sequence[str], reading: dict[str, Any]) -> Grid:
    from ding_ext.algorithms.registry import entry_named
    from ding_ext.config.build import full_name
    from ding_ext.data.dataset.fitting import has_choices
    from ding_ext.data.formats.load import load

    dataset = load(data, **reading).dataset
    discrete = has_choices(dataset.log, "both", reading["discrete"])
    if not dataset.log.schema.rewarded:
        usual = grids.CLONING if discrete else grids.DEMONSTRATIONS
    elif discrete:
        usual = grids.BANDIT if dataset.episode_lengths.max() == 1 else grids.DISCRETE
    else:
        usual = grids.CONTINUOUS
    parsed = [re.fullmatch(r"(?:(\w+):)?([\w.]+)=(.+)", axis.strip()) or axis for axis in axes]
    matches = [each for each in parsed if not isinstance(each, str)]
    if len(matches) < len(parsed):
        wrong = next(each for each in parsed if isinstance(each, str))
        raise SettingError(f"--grid takes KEY=A,B or POLICY:KEY=A,B, not {wrong!r}.")
    if not policies and not axes:
        return usual
    named = [each[1] for each in matches if each[1]]
    grid: dict[str, dict[str, list[str]]] = {name: {} for name in [*policies, *named] or [name for name, _ in usual]}
    entries = {name: entry_named(name) for name in grid}
    for policy, key, values in (each.groups() for each in matches):
        owners = {name: full_name(key, entries[name], dataset) for name in ([policy] if policy else grid)}
        if not any(owners.values()):
            raise SettingError(f"{key} is no setting of {' or '.join(owners)}. `ding-ext settings POLICY` lists them.")
        for name, setting in owners.items():
            if setting is not None:
                grid[name][setting] = [each.strip() for each in re.split(r",(?![^\[]*\])", values)]
    return list(grid.items())


def _slots(jobs: int | None, cuda: bool) -> list[str | None]:
    import torch

    if not cuda:
        return [None] * (jobs or cores())
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))).split(",")
    return [gpus[index % len(gpus)] for index in range(jobs or len(gpus))]


def _carry_out(plan: Plan, jobs: int | None, device: str, as_json: bool) -> None:
    from ding_ext.cli.device import uses_cuda
    from ding_ext.cli.evaluate import as_data, report
    from ding_ext.run.assessment import Assessor
    from ding_ext.run.evidence import HeldOutSets
    from ding_ext.sweep.ranking import Entrant, budget_of, play_budget, ranked

    cuda, trust_pickle, failed = uses_cuda(device), "--trust-pickle" in plan.flags, dict[str, str]()
    slots, entrants, tell = _slots(jobs, cuda), list[Entrant](), (lambda lines: None) if as_json else print_lines
    tell([f"{len(plan.trials)} runs, {min(len(slots), len(plan.trials))} at a time. Each writes its own {OUTPUT}."])
    with stages() as stage, closing(run_all(plan, slots, device)) as tasks:
        advance = stage("Training and scoring", 2 * len(plan.trials))
        for task, cause in tasks:
            advance()
            if cause is not None:
                failed[task.trial.name] = cause
                say("warning", f"{task.trial.name} failed. {cause}")
            else:
                tell([f"  {'trained' if task.command == 'train' else 'scored '}  {task.trial.name}"])
        assessor, held_out = Assessor(plan.overrides, cuda, stage), HeldOutSets(trust_pickle)
        for run in (plan.folder / trial.name for trial in plan.trials if trial.name not in failed):
            try:
                evidence = held_out.of(run, None)
                found = (
                    assessor.every(run, evidence, None)
                    if plan.every_checkpoint
                    else [assessor.one(run, "final", evidence, None)]
                )
                entrants += [Entrant(run, each.shown()) for each in found]
            except EXPECTED as error:
                failed[run.name] = message_of(error)
        if not entrants:
            raise RunError(f"Every run failed. The first: {next(iter(failed.values()))}")
        advance = stage("Playing", budget_of(plan, entrants))
        for _ in play_budget(plan, entrants) if plan.env else ():
            advance()
    order = ranked(entrants, plan.played)
    plan.chosen = order[0].key
    plan.save()
    page = report([plan.folder], (), None, {}, trust_pickle, cuda)
    if as_json:
        rows = [
            {"run": str(each.run), "played": plan.played.get(each.key, []), **as_data(each.shown)} for each in order
        ]
        print(json.dumps({"chosen": rows[0], "ranking": rows, "failed": failed, "report": str(page)}))
    else:
        print_lines([*_lines(plan, order, failed), f"The report is {page}."])


def _lines(plan: Plan, order: Sequence[Entrant], failed: dict[str, str]) -> Iterator[str]:
    from ding_ext.report import wording

    best, rows = order[0], [["Run", "Checkpoint", "Estimate", "Verdict", "Played" if plan.env else ""]]
    for each in order:
        returns = plan.played.get(each.key, [])
        mean = sum(returns) / max(len(returns), 1) * (-1 if each.shown.cost else 1)
        played = f"{wording.number(mean)} in {len(returns)}" if returns else ""
        result = each.shown.result
        rows.append([each.run.name, each.shown.names[0], wording.with_interval(result.policy), result.verdict, played])
    if best.estimate.value is not None:
        yield from ["", f"{wording.basis(best.shown)}. The log's own is {wording.number(best.shown.result.logged)}."]
    yield from ["", *aligned(rows), *(f"{name}  failed: {cause}" for name, cause in failed.items()), ""]
    yield f"Chosen: {best.run}, checkpoint {best.shown.names[0]}."
    yield f"Verdict: {best.shown.result.verdict}. {wording.improvement(best.shown)}".rstrip()
    yield from (f"  {each}" for each in best.shown.result.advice)
