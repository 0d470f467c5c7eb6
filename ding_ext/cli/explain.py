"""`ding-ext explain`."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ding_ext.acting.deciding.decider import Decider
from ding_ext.cli.console import aligned, print_lines
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.formats.batches import batches_of
from ding_ext.errors import DataError, SettingError, warn
from ding_ext.explain.attribution import Attribution
from ding_ext.explain.cases import Cases
from ding_ext.explain.probe import Probe
from ding_ext.explain.values import Values
from ding_ext.explain.variables import percent, shown
from ding_ext.run import layout
from ding_ext.run.logs import RunLogs
from ding_ext.run.trained import load_policy, module_in
from ding_ext.spec.records import RowReader

_MOST_ROWS = 1000
#: What is printed. `--json` has all.
_ACTIONS, _FEATURES, _PARTS = 12, 6, 8
#: An effect of less than this share of all is not printed.
_NEGLIGIBLE = 0.01


def explain(
    run: Path, source: str, logs: RunLogs, chosen: Sequence[int], checkpoint: str, module: str | None, as_json: bool
) -> None:
    module = module_in(layout.described(run).modules, module)
    actor = load_policy(run, checkpoint, module=module).actor
    if actor.greedy.window or actor.greedy.memory or actor.processor.frames > 1:
        warn("This policy keeps a memory of its own, so each row is explained as the first of an episode.")
    probe = Probe(actor, logs.whole(run, module))
    numbers, rows, errors = _read(
        source, list(dict.fromkeys(chosen)), probe, lambda: RunLogs(logs.trust_pickle, [source]).whole(run, module)
    )
    explained = _explanations(probe, rows[[error is None for error in errors]])
    found = [
        {"row": row, "error": error, **({} if error else next(explained))}
        for row, error in zip(numbers, errors, strict=True)
    ]
    if all(each["error"] for each in found):
        raise DataError(f"Row {found[0]['row']} of {source} cannot be read. {found[0]['error']}")
    cost = actor.processor.spec.objective.cost
    if as_json:
        print(json.dumps({"objective": "cost" if cost else "reward", "rows": found}))
    else:
        print_lines([line for each in found for line in (*_lines(each, cost), "", "")][:-2])


def _read(
    source: str, chosen: list[int], probe: Probe, load: Callable[[], OfflineDataset]
) -> tuple[list[int], np.ndarray, list[str | None]]:
    """The rows' numbers, their values, and why any cannot be read. What is no table is read as a log."""
    actor, features = probe.actor, probe.actor.processor.spec.features
    numbers = [each.name for each in features if each.holds == "numbers"] + list(actor.processor.spec.action.parts)
    batches = batches_of([source], [each.name for each in features], numbers)
    try:
        first = next(batches)
    except (DataError, StopIteration):
        log = Probe(actor, load()).log
        chosen = _among(len(log), chosen, source)
        return chosen, probe.logged(np.array(chosen), log), [None] * len(chosen)
    # Any row of the table may be among another's earlier steps.
    kept, count, is_whole = [], 0, bool(actor.processor.history or not chosen)
    for batch in itertools.chain([first], batches):
        here = np.array(sorted(row - count for row in chosen if 0 <= row - count < len(batch)), int)
        kept.append(batch if is_whole else batch.take(here))
        count += len(batch)
        if count > max(chosen, default=_MOST_ROWS) and not (chosen and is_whole):
            break
    chosen, table = _among(count, chosen, source), pa.concat_tables(kept, promote_options="permissive")
    if actor.processor.history:
        decided = Decider(actor).decide(table, history=table)
        observation, errors = decided.observation, decided.errors
    else:
        observation, errors = RowReader(actor.processor, actor.labels)(table)
    places = chosen if is_whole else np.searchsorted(sorted(chosen), chosen).tolist()
    if observation.axes:
        raise DataError("explain takes one step in each row, and these rows have several.")
    return chosen, probe.rows(observation)[places], list(map(errors.get, places))


def _among(count: int, chosen: list[int], source: str) -> list[int]:
    if not count or max(chosen, default=0) >= count:
        raise DataError(f"{source} has {count:,} rows, counted from 0. There is no row {max(chosen, default=0)}.")
    if (len(chosen) or count) > _MOST_ROWS:
        raise SettingError(f"explain takes at most {_MOST_ROWS:,} rows. Choose some of {source} with --row N.")
    return chosen or list(range(count))


def _explanations(probe: Probe, rows: np.ndarray) -> Iterator[dict[str, Any]]:
    ranges, values, attribution = probe.actor.reference.ranges, Values(probe), Attribution(probe)
    outside = ranges.outside(ranges.values(probe.state(rows).obs))
    for row, action, flags, cases in zip(rows, probe.actions(rows), outside, Cases(probe).of(rows), strict=True):
        yield {
            "action": probe.named(action[None])[0],
            "familiar": not flags.any(),
            "unfamiliar": list(itertools.compress(ranges.names, flags)),
            "values": values.of(row, action),
            "reasons": attribution.of(row, action),
            **cases,
        }


def _lines(found: dict[str, Any], cost: bool) -> Iterator[str]:
    if found["error"]:
        yield f"Row {found['row']} cannot be read. {found['error']}"
        return
    yield f"Row {found['row']}: {shown(found['action'])}"
    if not found["familiar"]:
        names = ", ".join(found["unfamiliar"][:_FEATURES])
        yield f"It is unfamiliar in {names}, so `decide` would use its fallback instead."
    yield from _value_lines(found["values"], cost)
    for reason in found["reasons"][:_PARTS]:
        yield from _reason_lines(reason)
    yield from _case_lines(found, cost)


def _table(title: str, rows: list[list[str]]) -> list[str]:
    return ["", title, *(f"  {line}" for line in (aligned(rows) if rows else []))]


def _value_lines(values: list[dict[str, Any]], cost: bool) -> list[str]:
    titles = {"value": "expected cost" if cost else "expected return", "score": "with caution", "probability": "chance"}
    keys = [key for key in titles if values and key in values[0]]
    if not keys:
        return ["", "The policy has no critic, so its actions have no values."]
    if {"value", "score"} <= {*keys} and all(shown(each["value"]) == shown(each["score"]) for each in values):
        keys.remove("score")
    sign = 1 if cost and keys[-1] != "probability" else -1
    values = sorted(values, key=lambda each: (not each["allowed"], sign * (each[keys[-1]] or 0)))
    rows = [["", *(titles[key] for key in keys), ""]]
    for each in (each for place, each in enumerate(values) if place < _ACTIONS or each["chosen"]):
        cells = ["" if each[key] is None else (percent if key == "probability" else shown)(each[key]) for key in keys]
        rows.append(
            [shown(each["action"]), *cells, "chosen" if each["chosen"] else "not allowed" * (not each["allowed"])]
        )
    return _table("Each action's value", rows)


def _reason_lines(reason: dict[str, Any]) -> list[str]:
    is_label, total = reason["kind"] == "label", sum(abs(each["effect"]) for each in reason["features"])
    features = [each for each in reason["features"][:_FEATURES] if abs(each["effect"]) > _NEGLIGIBLE * total]
    effects = [(each["name"], shown(each["value"]), each["effect"], each.get("switch")) for each in features]
    if abs(rest := sum(each["effect"] for each in reason["features"][len(features) :])) > _NEGLIGIBLE * total:
        effects.append(("the others", "", rest, None))
    rows = []
    for name, value, effect, switch in effects:
        size = f"{100 * effect:+.0f} percentage points" if is_label else "+" * (effect > 0) + shown(effect)
        rows.append([name, value, size, f"at {shown(switch['at'])} it would be {switch['to']}" if switch else ""])
    usual = f"in {percent(reason['usual'])} of logged rows" if is_label else f"{shown(reason['usual'])} on average"
    usual = f"the policy chooses it {usual}" if is_label else f"over the log the policy chooses {usual}"
    return _table(
        f"Why {reason['part']} is {shown(reason['chosen'])}: {usual}{'' if rows else ', and no feature moves it'}", rows
    )


def _case_lines(found: dict[str, Any], cost: bool) -> Iterator[str]:
    """The features that are shown are those that moved the choice most."""
    cases, ranked = found["similar"], zip(*(reason["features"] for reason in found["reasons"]), strict=True)
    own = {each["name"]: each["value"] for rank in ranked for each in rank if each["name"] in cases[0]["features"]}
    titles = {"reward": "cost" if cost else "reward", "return": f"{'cost' if cost else 'return'} from there"}
    names, outcomes = list(own)[:_FEATURES], [key for key in titles if key in cases[0]]
    place = "episode" + " number" * (cases[0]["id"] is None) + ":step" * ("return" in outcomes)
    rows = [[place, *names, "action", *(titles[key] for key in outcomes)]]
    rows.append(["(this row)", *(shown(own[name]) for name in names), "", *[""] * len(outcomes)])
    for case in cases:
        place = shown(case["id"] or case["episode"]) + f":{case['step']}" * ("return" in outcomes)
        cells = [*map(case["features"].get, names), case["action"], *map(case.get, outcomes)]
        rows.append([place, *map(shown, cells)])
    yield from _table("The most similar logged cases", rows)
    if nearby := found["nearby"]:
        rows = [["", "rows", *(f"mean {titles[key]}" for key in outcomes)]]
        rows += [[shown(each[key]) for key in ("action", "rows", *outcomes)] for each in nearby[:_ACTIONS]]
        yield from _table(f"What the log did in the {sum(each['rows'] for each in nearby)} most similar", rows)
