"""`ding-ext report`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ding_ext.atomic import atomically, require_writable
from ding_ext.cli.bars import stages
from ding_ext.cli.console import EXPECTED, message_of, print_lines, say
from ding_ext.errors import SettingError
from ding_ext.modules import config_for
from ding_ext.report.page import is_report, render
from ding_ext.report.runs import Subject
from ding_ext.run import layout
from ding_ext.run.assessment import Assessor
from ding_ext.run.choice import Choice, best_by_of, choose
from ding_ext.run.migration import stored_config
from ding_ext.settings import merged
from ding_ext.sweep.plan import Plan

REPORT = "report.html"


def report(folders: Sequence[Path], target: Path | None, assessor: Assessor) -> None:
    """A sweep's folder stands for its runs, with the checkpoints that it has scored."""
    target = (target or folders[0] / REPORT).absolute()
    require_free(target)
    plans = {folder: Plan.at(folder) for folder in folders if (folder / layout.SWEEP).exists()}
    overrides = merged(*(plan.overrides for plan in plans.values()), assessor.overrides)
    subjects: list[Subject] = []
    with stages() as stage:
        assessor = replace(assessor, overrides=overrides, stages=stage)
        for folder in folders:
            for run in plans[folder].begun() if folder in plans else [folder]:
                subjects += subjects_of(run, plans.get(folder), assessor)
    if not subjects:
        raise SettingError(f"{folders[0]} has no runs yet.")
    write(subjects, target)
    print_lines([f"Wrote {target}."])


def subjects_of(run: Path, plan: Plan | None, assessor: Assessor) -> Iterator[Subject]:
    """Score each module of a run."""
    config = stored_config(run)
    checkpoint = "final" if plan and not plan.every_checkpoint else None
    for module in layout.described(run).modules:
        try:
            assessments = assessor.assess(run, module, assessor.logs.of(run, module), checkpoint)
            choice: Choice | str = choose(assessments, None if plan else best_by_of(config))
        except EXPECTED as error:  # its curves are worth a page all the same
            choice = message_of(error)
            say("warning", choice)
        yield Subject(run, module, dict(config_for(config, module)), choice, plan)


def require_free(target: Path) -> None:
    """Only an earlier report may be replaced."""
    if (target.exists() or target.is_symlink()) and not is_report(target):
        raise SettingError(f"{target} exists, and is not a ding_ext report. Move it, or give another --out.")
    require_writable(target.parent)


def write(subjects: Sequence[Subject], target: Path) -> None:
    with atomically(target) as draft:
        draft.write_text(render(subjects), encoding="utf-8", errors="backslashreplace")
        require_free(target)  # scoring takes minutes, in which a file may have come
