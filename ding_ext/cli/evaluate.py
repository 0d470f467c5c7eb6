"""`ding-ext evaluate`."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ding_ext.cli.bars import stages
from ding_ext.cli.console import aligned, device_name, print_lines
from ding_ext.estimates.results import Estimate
from ding_ext.evaluation.ranking import ESTIMATE, LOW_END
from ding_ext.report import wording
from ding_ext.report.limits import limit_lines, none_keeps
from ding_ext.report.wording import NAMES, number, with_interval
from ding_ext.run import layout
from ding_ext.run.assessment import Assessment, Assessor, best_by_of, best_of
from ding_ext.run.choice import Choice, choose
from ding_ext.run.migration import stored_config
from ding_ext.run.trained import module_in
from ding_ext.settings import ESTIMATORS


def evaluate(
    run: Path,
    assessor: Assessor,
    checkpoint: str,
    every: bool,
    by: str | None,
    module: str | None,
    as_json: bool,
    verbose: bool,
) -> None:
    module = module_in(layout.described(run).modules, module)
    data = assessor.logs.of(run, module)
    ranks, singly = bool(every or by), as_json or verbose or (by or "").lstrip("+-") in ESTIMATORS
    with stages() as stage:
        assessor = replace(assessor, stages=stage, single_estimates=singly)
        assessments = assessor.assess(run, module, data, None if ranks else checkpoint)
    choice = choose(best_of(assessments), by or best_by_of(stored_config(run))) if ranks else None
    best = choice.ranked[0] if choice else assessments[0]
    if as_json:
        content = as_data(best)
        if choice:
            content.update(ranked_by=choice.metric, why=choice.why, checkpoints=list(map(as_data, choice.ranked)))
        print(json.dumps(content))
        return
    print_lines(_verdict_lines(best))
    if choice:
        print_lines(_ranking_lines(choice))
    if verbose or best.result.policy.value is None:
        print_lines(_details(best))
    if assessor.cuda:
        print_lines([f"Worked out on {device_name(cuda=True)}."])
    if best.result.verdict == "better":
        chosen = "" if "final" in best.names else f" --checkpoint {best.names[0]}"
        print_lines(["", f"To deploy it: ding-ext export {shlex.quote(str(run))} policy.pt2{chosen}"])
    elif best.result.verdict == "worse":
        print_lines(["", f"Keep to {best.result.against or 'the policy that wrote the log'}, or train another policy."])


def _ends(found: Estimate) -> dict[str, float | None]:
    return {end: getattr(found, end) for end in ("value", "low", "high")}


def as_data(shown: Assessment) -> dict[str, Any]:
    result, constant = shown.result, shown.result.best_constant
    return {
        "improvement": {
            **_ends(result),
            "verdict": result.verdict,
            "trusted": result.trusted,
            "warnings": [*result.advice, *([] if result.verdict == "better" else limit_lines(result))],
            "against": result.against or "the log",
            "baseline": result.logged if result.baseline is None else result.baseline,
            "assumes": wording.assumption(result) or None,
            "hidden_bias": result.hidden_bias and asdict(result.hidden_bias),
            "candidates": result.candidates,
        },
        "limits": {
            each.name: {
                "most": each.most,
                **_ends(each),
                "status": each.status,
                "kept": each.status == "kept",
                "trusted": each.trusted,
                "warnings": each.warnings,
                "log": each.logged,
                "baseline": each.baseline,
            }
            for each in result.limits
        },
        "best_constant": constant
        and {
            "action": constant.name,
            "value": constant.value,
            "improvement": {**_ends(constant.improvement), "verdict": constant.improvement.sign},
        },
        "estimate": {
            **_ends(result.policy),
            "trusted": result.policy.trusted,
            "log": result.logged,
            "episodes": result.episodes,
            "episodes_left_out": result.left_out,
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


def _verdict_lines(shown: Assessment) -> Iterator[str]:
    result = shown.result
    yield from wording.verdict(shown)
    if result.policy.value is None:
        return
    yield ""
    yield f"Checkpoint {shown.names[0]} (update {shown.train_iter:,}). {wording.basis(shown)}:"
    yield from (f"  {name:<34} {number(value)}" for name, value in wording.rivals(result))
    yield f"  {'The policy':<35}{number(result.policy.value)} ({wording.span(result.policy)})"


def _ranking_lines(choice: Choice) -> Iterator[str]:
    columns = [ESTIMATE] if choice.metric in (ESTIMATE, LOW_END) else [choice.metric, ESTIMATE]
    rows = [["Checkpoint", "Update", *columns, "Verdict"]]
    for each in choice.ranked:
        found = each.every_estimate
        cells = [with_interval(found[name]) if name in found else number(each.scores.get(name)) for name in columns]
        rows.append([", ".join(each.names), f"{each.train_iter:,}", *cells, each.result.verdict])
    yield from ["", *aligned(rows), "", f"Chosen: {choice.ranked[0].names[0]}. {choice.why}"]
    yield from filter(None, [none_keeps([each.result for each in choice.ranked])])


def _details(shown: Assessment) -> Iterator[str]:
    episodes = f"{shown.episodes:,} episode{'s' * (shown.episodes != 1)}"
    for name, value in shown.result.checks.items():
        yield f"  {NAMES[name]} put the log's own policy at {number(value)}."
    if any(each.warnings != shown.result.advice[:1] for each in shown.estimates.values()):
        yield from ["", f"Single estimates, on {episodes}", f"  {'The log itself':<35}{with_interval(shown.logged)}"]
        for name, found in shown.estimates.items():
            if found.trusted:
                weighted = f", {found.effective_episodes or 0:,.0f} effective episodes, {found.behaviour} probabilities"
                yield f"  {NAMES[name]:<35}{with_interval(found)}{weighted if found.behaviour else ''}"
                yield f"      leaves out {found.leaves_out}"
        yield from (f"  Not supported ({names}): {reason}" for names, reason in wording.doubts(shown))
    yield from ["", f"Metrics, on {episodes}"]
    yield from (f"  {name:<35}{number(value)}" for name, value in shown.metrics.items())
