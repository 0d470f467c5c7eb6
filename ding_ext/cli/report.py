"""`ding-ext report`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ding_ext.atomic import atomically, require_writable
from ding_ext.cli.bars import stages
from ding_ext.cli.console import EXPECTED, message_of, print_lines, say
from ding_ext.errors import SettingError
from ding_ext.modules import config_for
from ding_ext.report import benchmark
from ding_ext.report.page import is_report, render
from ding_ext.report.runs import Subject
from ding_ext.run import layout
from ding_ext.run.assessment import Assessor, best_by_of
from ding_ext.run.choice import Choice, choose
from ding_ext.run.migration import stored_config
from ding_ext.settings import merged
from ding_ext.sweep.plan import Plan
from ding_ext.sweep.results import Results

REPORT = "report.html"


def report(folders: Sequence[Path], target: Path | None, assessor: Assessor) -> None:
    """A sweep's folder stands for its runs, with the checkpoints that it has scored."""
    target = (target or folders[0] / REPORT).absolute()
    require_free(target)
    plans = {folder: Plan.at(folder) for folder in folders if (folder / layout.SWEEP).exists()}
    if any(plan.benchmark for plan in plans.values()):
        if not all(folder in plans and plans[folder].benchmark for folder in folders):
            raise SettingError("A benchmark shares a report only with other benchmarks. Or name its runs' folders.")
        if any(assessor.overrides.values()) or assessor.logs.paths:
            raise SettingError(
                "A benchmark's report estimates nothing, so it takes no --data, --horizon or --discount."
            )
        print_lines(f"Wrote {path}." for path in write_benchmarks(list(map(Results.of, plans.values())), target))
        return
    overrides = merged(*(plan.overrides for plan in plans.values()), assessor.overrides)
    subjects: list[Subject] = []
    with stages() as stage:
        assessor = replace(assessor, overrides=overrides, stages=stage)
        for folder in folders:
            for run in plans[folder].begun() if folder in plans else [folder]:
                subjects += subjects_of(run, plans.get(folder), assessor)
        if not subjects:
            raise SettingError(f"{folders[0]} has no runs yet.")
        write(render(subjects, assessor), target)
    print_lines([f"Wrote {target}."])


def subjects_of(run: Path, plan: Plan | None, assessor: Assessor) -> Iterator[Subject]:
    """Score each module of a run."""
    config = stored_config(run)
    names = plan.checkpoints(run) if plan else [None]
    for module in layout.described(run).modules:
        try:
            data = assessor.logs.of(run, module)
            assessments = [each for name in names for each in assessor.assess(run, module, data, name)]
            choice: Choice | str = choose(assessments, None if plan else best_by_of(config))
        except EXPECTED as error:  # its curves are worth a page all the same
            choice = message_of(error)
            say("warning", choice)
        yield Subject(run, module, dict(config_for(config, module)), choice, plan)


def require_free(target: Path, is_ours: Callable[[Path], bool] = is_report) -> None:
    """Only an earlier report may be replaced."""
    if (target.exists() or target.is_symlink()) and not is_ours(target):
        raise SettingError(f"{target} exists, and is not a ding_ext report. Move it, or give another --out.")
    require_writable(target.parent)


def write(text: str, target: Path, is_ours: Callable[[Path], bool] = is_report) -> None:
    with atomically(target) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        require_free(target, is_ours)  # scoring takes minutes, in which a file may have come


def write_benchmarks(benchmarks: Sequence[Results], target: Path) -> list[Path]:
    """Return the paths of the page and of the tables beside it."""
    if empty := [each.plan.folder for each in benchmarks if not each.experiments]:
        raise SettingError(f"{empty[0]} has no finished runs yet.")
    write(benchmark.render(benchmarks), target)
    paths = benchmark.table_paths(target)
    for kind, text in benchmark.tables(benchmarks).items():
        write(text, paths[kind], partial(benchmark.is_table, kind=kind))
    return [target, *paths.values()]
