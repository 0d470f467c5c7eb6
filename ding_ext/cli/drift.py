"""What `ding-ext inspect --against` adds: the features that have drifted, and whether the verdict has come true."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.acting.actor import Actor
from ding_ext.cli.bars import stages
from ding_ext.cli.console import EXPECTED, aligned, message_of
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import require_fit
from ding_ext.errors import DataError, RunError
from ding_ext.estimates.comparison import fresh_in, in_episodes
from ding_ext.estimates.results import Estimate
from ding_ext.explain.drift import drift_between
from ding_ext.explain.promise import decided_by, promise_in
from ding_ext.explain.variables import percent
from ding_ext.models.ranges import sample_of
from ding_ext.report.wording import number
from ding_ext.run.assessment import Assessor
from ding_ext.run.logs import RunLogs
from ding_ext.run.trained import load_policy
from ding_ext.spec.spec import NO_REWARDS

_MOST_ROWS, _MOST_VALUES, _MOST_SHOWN = 100_000, 5_000_000, 20
_HEADLINES = {
    "as promised": "is as promised",
    "better": "is better than promised",
    "worse": "is worse than promised",
    "unclear": "cannot be checked against the verdict",
}


def compared(log: OfflineDataset, run: Path, checkpoint: str, module: str, trust_pickle: bool) -> dict[str, Any]:
    """Plain data. A part that cannot be had is None, and `warnings` says why."""
    actor, logs = load_policy(run, checkpoint, module=module).actor, RunLogs(trust_pickle)
    log = in_episodes(log, actor.settings.horizon)
    new = _those(log, actor, trained=False)
    found: dict[str, Any] = {"run": str(run), "rows": len(new), "rows_left_out": len(log) - len(new), "warnings": []}
    parts = {
        "unfamiliar": ("Familiarity", lambda: _unfamiliar(new, actor)),
        "drift": ("Drift", lambda: _drift(new, actor, logs.whole(run, module))),
        "reward": ("The reward", lambda: _promise(new, actor, run, checkpoint, module, logs)),
    }
    for key, (name, work_out) in parts.items():
        try:
            found[key] = work_out()
        except EXPECTED as error:
            found[key] = None
            found["warnings"].append(f"{name} was not checked. {message_of(error).partition(' Name a log')[0]}")
    return found


def _those(log: OfflineDataset, actor: Actor, trained: bool) -> OfflineDataset:
    """The episodes that have trained the policy, or the others; or all, if there are none such or it is not known."""
    try:
        kept = [] if actor.trained_on is None else log.episode_numbers[fresh_in(log, actor.trained_on) != trained]
    except DataError:  # it does not fit the policy, as the findings will say
        return log
    return replace(log, episode_numbers=np.asarray(kept)) if len(kept) else log


def _unfamiliar(log: OfflineDataset, actor: Actor) -> dict[str, Any]:
    ranges, processor = actor.reference.ranges, actor.processor
    log = log.recoded(processor.spec if processor.has_spec else None)
    require_fit(processor, log.stack_frames(processor.frames))
    rows = sample_of(log, min(_MOST_ROWS, _MOST_VALUES // max(len(ranges.names), 1)))
    outside = ranges.outside(ranges.logged(log, rows))
    shares = {name: float(share) for name, share in zip(ranges.names, outside.mean(0), strict=True) if share}
    return {"share": float(outside.any(1).mean()), "features": dict(sorted(shares.items(), key=lambda each: -each[1]))}


def _drift(new: OfflineDataset, actor: Actor, old: OfflineDataset) -> list[dict[str, Any]]:
    old = _those(in_episodes(old, actor.settings.horizon), actor, trained=True)
    old = old.recoded(actor.processor.spec if actor.processor.has_spec else None)
    return [asdict(each) for each in drift_between(old, new)]


def _promise(new: OfflineDataset, actor: Actor, run: Path, name: str, module: str, logs: RunLogs) -> dict[str, Any]:
    if not new.log.spec.objective.rewarded:
        raise DataError(NO_REWARDS)
    if (is_own := decided_by(actor, new)) is not None and not is_own.any():
        raise RunError(
            f"This run made none of the log's decisions. To estimate it there: ding-ext evaluate {run} --data LOG"
        )
    if actor.trained_on is not None and not fresh_in(new, actor.trained_on).any():
        raise DataError("The policy was trained on every episode of this log.")
    with stages() as stage:
        verdict = Assessor(logs, {}, False, stage).assess(run, module, logs.of(run, module), name)[0]
        found = promise_in(new, actor, verdict.reward_estimate, verdict.result.objective, stage)

    def ends(estimate: Estimate, signed: bool = True) -> dict[str, Any]:
        estimate = estimate.as_cost() if verdict.cost and signed else estimate
        return {"value": estimate.value, "low": estimate.low, "high": estimate.high, "trusted": estimate.trusted}

    expected = {each.name: each.value for each in verdict.result.limits}
    return {
        "status": found.status,
        "objective": "cost" if verdict.cost else "reward",
        "counted": str(verdict.result.objective),
        "horizon": verdict.result.objective.horizon,
        "discount": verdict.result.objective.discount,
        "episodes": found.episodes,
        "served": found.is_served,
        "followed": found.followed,
        **{key: ends(getattr(found, key)) for key in ("promised", "earned", "now", "difference")},
        "limits": [
            {"name": each.name, "most": each.most, "status": each.status, "promised": expected.get(each.name)}
            | ends(each, signed=False)
            for each in found.limits
        ],
        "warnings": found.difference.warnings,
    }


def lines(found: dict[str, Any]) -> Iterator[str]:
    left_out = f", leaving out the {found['rows_left_out']:,} that trained it" * bool(found["rows_left_out"])
    yield from ["", f"Against {found['run']}, on {found['rows']:,} rows{left_out}"]
    if (drift := found["drift"]) is not None:
        count = len({each["feature"] for each in drift})
        yield f"{count} feature{'s have' if count > 1 else ' has'} drifted." if drift else "No feature has drifted."
        later = " Episodes start as before, so the actions may be the cause."
        rows = [[each["feature"], each["detail"] + later * (each["at_start"] is False)] for each in drift[:_MOST_SHOWN]]
        yield from (f"  {line}" for line in (aligned(rows) if rows else []))
        yield from [f"  and {len(drift) - _MOST_SHOWN} more findings, which --json lists"] * (len(drift) > _MOST_SHOWN)
    if (unfamiliar := found["unfamiliar"]) is not None:
        names = ", ".join(f"{name} {percent(share)}" for name, share in list(unfamiliar["features"].items())[:5])
        yield f"{percent(unfamiliar['share'])} of rows are unfamiliar to the policy{f': {names}' if names else ''}."
    if found["reward"] is not None:
        yield from _reward_lines(found["reward"])
    yield from found["warnings"]


def _reward_lines(found: dict[str, Any]) -> Iterator[str]:
    def figure(ends: dict[str, Any], sign: str = "") -> str:
        interval = f" ({number(ends['low'], sign)} to {number(ends['high'], sign)})" * (ends["low"] is not None)
        return (
            "none"
            if ends["value"] is None
            else number(ends["value"], sign) + interval + ", in doubt" * (not ends["trusted"])
        )

    unit = "rows" if found["horizon"] == 1 else "episodes"
    whose = (
        f"This run's {found['episodes']:,} {unit}" if found["served"] else f"This log's {found['episodes']:,} {unit}"
    )
    rows = [["The verdict's estimate", figure(found["promised"])], [whose, figure(found["earned"])]]
    if found["now"] != found["earned"]:
        rows[1][1] += f", with the policy's action in {percent(found['followed'])} of rows"
        rows.append(["The policy alone, estimated from those", figure(found["now"])])
    rows.append(["Difference from the verdict", figure(found["difference"], "+")])
    counted = f"{'Cost' if found['objective'] == 'cost' else 'Return'} {found['counted']}, with 95% intervals"
    yield from ["", f"The {found['objective']} {_HEADLINES[found['status']]}. {counted}:"]
    yield from (f"  {line}" for line in [*aligned(rows), *found["warnings"]])
    for each in found["limits"]:
        promised = f" The verdict's estimate was {number(each['promised'])}." * (each["promised"] is not None)
        limit = f"The limit of {number(each['most'])} on {each['name']}"
        yield f"{limit} is {each['status']}: the mean a step is {figure(each)}.{promised}"
