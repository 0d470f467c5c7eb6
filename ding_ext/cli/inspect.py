"""What `ding-ext inspect` prints."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from ding_ext.cli.columns import share_text, spec_lines
from ding_ext.cli.console import import_di_engine, print_lines
from ding_ext.data.dataset.summary import summarise
from ding_ext.data.formats.load import load
from ding_ext.errors import SettingError
from ding_ext.protocols import Config
from ding_ext.run import layout
from ding_ext.spec.spec import Spec, from_json

_BAR_WIDTH = 40
_MOST_SHOWN = 8


def inspect(
    paths: Sequence[str],
    against: Path | None,
    checkpoint: str,
    module: str | None,
    as_json: bool,
    reading: Config,
    trust_pickle: bool,
) -> None:
    """With `against`, the log is read as that run read its own."""
    if against is None and (module is not None or checkpoint != "final"):
        raise SettingError("--checkpoint and --module go with --against.")
    if against is not None:
        modules = layout.described(against).modules
        layout.locate(against, checkpoint)
        import_di_engine()
        from ding_ext.cli import drift
        from ding_ext.run.logs import reading_like
        from ding_ext.run.trained import module_in

        module = module_in(modules, module)
        reading = reading_like(against, paths, reading, module)
    loaded = load(paths, **reading, trust_pickle=trust_pickle)
    summary = {"format": loaded.format, **summarise(loaded.dataset)}
    summary["warnings"] = [*loaded.notes, *summary["warnings"]]
    if not as_json:
        print_lines(_lines(summary))
    if against is not None and module is not None:
        summary["against"] = drift.compared(loaded.dataset, against, checkpoint, module, trust_pickle)
    if as_json:
        print(json.dumps(summary))
    elif against is not None:
        print_lines(drift.lines(summary["against"]))


def _lines(s: dict[str, Any]) -> Iterator[str]:
    dropped = s["rows"] - s["transitions"]
    yield f"Format       {s['format']}"
    yield f"Transitions  {s['transitions']:,}" + (f" (and {dropped:,} with no next observation)" if dropped else "")
    yield f"Episodes     {s['episodes']:,}: {s['terminated']:,} terminated, {s['truncated']:,} truncated"
    yield f"Length       mean {s['length_mean']:,.1f}, from {s['length_min']:,} to {s['length_max']:,}"
    yield f"Actions      {_actions(s['actions'])}"
    if s["objective"]:
        yield f"{s['objective'].capitalize():<12} {share_text(s['reward_used'])} of what is logged reaches a transition"
    yield f"Memory       {decimal(s['bytes'])}"
    yield ""
    yield "Schema"
    spec, actions = from_json(json.dumps(s["schema"])), s["actions"]
    labels = actions.get("labels", [])
    choices = () if labels == list(range(len(labels))) else tuple(labels)
    yield from spec_lines(spec.with_choices(choices), actions["discrete"] or bool(labels), s["roles"])
    yield ""
    yield from _example(s["example"], spec)
    yield ""
    yield "Columns" + (", with costs as negative rewards" if spec.objective.cost else "")
    width = max(map(len, s["columns"]))
    for name, column in s["columns"].items():
        kind = f"{column['dtype']} {column['shape'] or ''}"
        yield f"  {name:<{width}}  {kind:<20} {column['min']:.4g} to {column['max']:.4g}"
    if spec.objective.rewarded:
        yield from _returns(s, spec.objective.cost)
    yield ""
    yield "Warnings" if s["warnings"] else "Nothing looks wrong."
    yield from (f"  - {warning}" for warning in s["warnings"])


def _example(transitions: list[dict[str, Any]], spec: Spec) -> Iterator[str]:
    """A column for each transition."""
    sign = -1 if spec.objective.cost else 1
    columns = [["", *transitions[0]["obs"], spec.action.name, spec.objective.name, "then"]]
    for title, each in zip(("first", "last"), transitions, strict=False):
        following = each["next_obs"] or {}
        features = [f"{value} -> {following[name]}" if following else value for name, value in each["obs"].items()]
        end = "terminal" if each["next_obs"] is None else "cut off" if each is transitions[-1] else "goes on"
        columns.append([title, *features, each["action"], f"{sign * each['reward'] + 0.0:.6g}", end])
    widths = [max(map(len, column)) for column in columns]
    yield "The first episode's transitions, as they are learned"
    for row in zip(*columns, strict=True):
        yield "  " + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _returns(s: dict[str, Any], cost: bool) -> Iterator[str]:
    yield ""
    yield f"{'Costs  ' if cost else 'Returns'}      mean {s['return_mean']:,.2f}, sd {s['return_std']:,.2f}"
    counts, edges = s["return_histogram"]["counts"], s["return_histogram"]["edges"]
    digits = 1 if edges[-1] - edges[0] >= 10 else 3
    labels = [f"{edge:,.{digits}f}" for edge in edges]
    width, mark = max(map(len, labels)), "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    for count, low, high in zip(counts, labels, labels[1:], strict=False):
        yield f"  {low:>{width}} to {high:>{width}}  {mark * -(-count * _BAR_WIDTH // max(counts))} {count:,}"


def _actions(actions: dict[str, Any]) -> str:
    if "parts" in actions:
        described = []
        for (name, counts), low, high in zip(actions["parts"].items(), actions["low"], actions["high"], strict=True):
            shares = [f"{label}: {count / sum(counts.values()):.1%}" for label, count in (counts or {}).items()]
            described.append(f"{name} {', '.join(shares[:_MOST_SHOWN]) or f'{low:.4g} to {high:.4g}'}")
        return f"mixed; {'; '.join(described[:_MOST_SHOWN])}"
    if "labels" in actions:
        counts = actions["label_counts"]
        parts = [f"{label}: {count / sum(counts):.1%}" for label, count in zip(actions["labels"], counts, strict=True)]
    else:
        parts = [f"{low:.4g} to {high:.4g}" for low, high in zip(actions["low"], actions["high"], strict=True)]
    more = f", and {len(parts) - _MOST_SHOWN} more" if len(parts) > _MOST_SHOWN else ""
    return f"{'discrete' if actions['discrete'] else 'continuous'}; {', '.join(parts[:_MOST_SHOWN])}{more}"
