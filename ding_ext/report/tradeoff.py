"""What each limit costs: the return of other policies on the same log, against their use of the limited column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ding_ext.algorithms.budget import prices_in
from ding_ext.errors import OfflineError, warn
from ding_ext.estimates.results import Improvement, LimitEstimate
from ding_ext.modules import SOLE
from ding_ext.report import charts
from ding_ext.report.runs import Subject
from ding_ext.run import layout
from ding_ext.run.assessment import Assessment, Assessor
from ding_ext.run.trained import restored
from ding_ext.sweep.plan import Plan

#: A bandit policy is also judged with its price of a limit multiplied by each of these.
_FACTORS = (0.0, 0.5, 0.75, 1.0, 1.5, 3.0)


@dataclass(frozen=True)
class Tradeoff:
    limit: LimitEstimate
    chart: str
    #: Whether the chart has a line for the same policy at other prices.
    has_line: bool
    #: Of the policies with trusted estimates that go over the limit, the one that does best, if it beats this one.
    best_beyond: tuple[LimitEstimate, float] | None


def tradeoffs(subjects: Sequence[Subject], assessor: Assessor) -> Iterator[Tradeoff]:
    """`subjects` were scored on one log, and the first is the best."""
    first, best = subjects[0], subjects[0].best
    if not any(each.value is not None for each in best.result.limits):
        return
    others = [each for subject in subjects for each in subject.checkpoints]
    try:
        others += [each for each in _candidates_of(first, assessor) if each.log == best.log]
    except (OfflineError, OSError) as error:
        warn(f"The report leaves out the candidates that {first.path} was chosen from. {error}")
    for place, limit in enumerate(each for each in best.result.limits if each.value is not None):
        line = [each.result for each in _repriced(first, limit.name, assessor)]
        points = [each.result for each in others if each.result.limits[place:] and each is not best]
        sign = -1 if best.cost else 1
        beyond = [
            (each.limits[place], sign * ((each.policy.value or 0) - (best.result.policy.value or 0)))
            for each in (*line, *points)
            if each.policy.trusted and each.limits[place].trusted and each.limits[place].excess
        ]
        most = max((each for each in beyond if each[1] > 0), key=lambda each: each[1], default=None)
        yield Tradeoff(limit, _chart(best, place, line, points), bool(line), most)


def _candidates_of(subject: Subject, assessor: Assessor) -> Iterator[Assessment]:
    """Those that `train` chose the run from."""
    if (subject.path / layout.CANDIDATES / layout.SWEEP).exists():
        plan = Plan.at(subject.path / layout.CANDIDATES)
        for run in plan.begun():
            for name in plan.checkpoints(run):
                yield from assessor.assess(run, SOLE, assessor.logs.of(run, SOLE), name)


def _repriced(subject: Subject, name: str, assessor: Assessor) -> Iterator[Assessment]:
    run, module, checkpoint = subject.path, subject.module, subject.best.names[0]
    prices = prices_in(restored(layout.checkpoint_path(run, checkpoint), module, cuda=False)[1])
    for factor in _FACTORS if prices.get(name) else ():
        other = replace(assessor, repriced=(list(prices).index(name), factor), against=None)
        yield from other.assess(run, module, assessor.logs.of(run, module), checkpoint)


def _chart(best: Assessment, place: int, line: list[Improvement], points: list[Improvement]) -> str:
    chart, colour = charts.Chart(4.4, 2.8), charts.COLOURS[0]
    limit, earned = best.result.limits[place], best.result.policy
    with chart.axes("mean a step", counts=False) as axes:
        axes.axvline(limit.most, color=charts.COLOURS[1], linestyle="--", linewidth=1.2)
        axes.plot(limit.logged, best.result.logged, "x", color="black")
        axes.plot([each.limits[place].value for each in line], [each.policy.value for each in line], ".-", color=colour)
        for each in points:
            face = "grey" if each.policy.trusted and each.limits[place].trusted else "white"
            axes.plot(each.limits[place].value, each.policy.value, "o", color="grey", mfc=face, markersize=4)
        axes.hlines(earned.value, limit.low, limit.high, color=colour)
        axes.vlines(limit.value, earned.low, earned.high, color=colour)
        axes.plot(limit.value, earned.value, "o", color=colour)
        axes.set_ylabel("cost" if best.cost else "return")
    return chart.uri
