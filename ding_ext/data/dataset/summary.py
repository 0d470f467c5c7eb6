"""What a dataset holds, and what looks wrong in it."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ding_ext.data.dataset import outliers, suspicions
from ding_ext.data.dataset.fitting import (
    action_counts,
    action_kind,
    has_choices,
    mask_column,
    with_features,
    with_labels,
)
from ding_ext.data.dataset.offline import OfflineDataset, weighted_moments
from ding_ext.data.dataset.scaling import is_measured
from ding_ext.data.episodes.columns import Column, blocks
from ding_ext.data.episodes.log import Log
from ding_ext.errors import DataError
from ding_ext.spec.images import is_grid
from ding_ext.spec.parts import columns_of, stored_values
from ding_ext.spec.spec import NEXT_MASK
from ding_ext.tree import Tree, leaves, map_tree

_BINS, _SHOWN_FEATURES = 10, 8
_MOST_COUNTED_ACTIONS = 10_000


def summarise(dataset: OfflineDataset) -> dict[str, Any]:
    """Plain data, for a whole dataset as it was loaded."""
    log, lengths, cost = dataset.log, dataset.episode_lengths, dataset.log.spec.objective.cost
    returns = -dataset.episode_returns if cost else dataset.episode_returns
    columns = {
        name: column
        for name, column in leaves(log.columns).items()
        if not name.startswith(("next_obs", "done", NEXT_MASK))
    }
    ranges = {name: _range(column) for name, column in columns.items()}
    varied = returns.max() - returns.min() > 1e-6 * np.abs(returns).max()
    counts, edges = np.histogram(returns, _BINS) if varied else ([len(returns)], [returns.min(), returns.max()])
    terminated = int(dataset.episode_terminated.sum())
    actions, spec = _actions(log, *ranges["action"]), with_features(log, find_levels=True)
    with contextlib.suppress(DataError):  # too many to count
        spec = with_labels(spec, log, None) if action_kind(log) != "discrete" or spec.action.by_name else spec
    return {
        "episodes": len(returns),
        "objective": "cost" if cost else "reward" if log.spec.objective.rewarded else None,
        "schema": json.loads(spec.to_json()),
        "transitions": len(dataset),
        "rows": int(log.starts[-1]),
        "terminated": terminated,
        "truncated": len(returns) - terminated,
        **dict(zip(("return_mean", "return_std"), weighted_moments(returns, dataset.episode_weights), strict=True)),
        "return_min": float(returns.min()),
        "return_max": float(returns.max()),
        "return_histogram": {"counts": [int(count) for count in counts], "edges": [float(edge) for edge in edges]},
        **{f"length_{name}": getattr(lengths, name)().item() for name in ("mean", "min", "max")},
        "columns": {
            name: {
                "shape": list(column.shape[1:]),
                "dtype": str(column.dtype),
                "min": ranges[name][0].min().item(),
                "max": ranges[name][1].max().item(),
            }
            for name, column in columns.items()
        },
        "actions": actions,
        "roles": log.roles,
        "reward_used": log.reward_share,
        "example": _example(dataset),
        "bytes": log.nbytes,
        "warnings": _doubts(dataset, columns, ranges, actions),
    }


def _example(dataset: OfflineDataset) -> list[dict[str, Any]]:
    """The first and the last transition of the first episode, in the log's own terms."""
    spec, length = (
        with_features(dataset.log, find_levels=False),
        int(dataset.episode_lengths[dataset.episode_lengths > 0][0]),
    )
    batch = map_tree(np.asarray, dataset[sorted({0, length - 1})])

    def features(obs: Tree, row: int) -> dict[str, str]:
        pairs = (pair for name, part in leaves(obs, "obs").items() for pair in spec.values_of(name, part))
        return {
            each.name: _text(each.cells_of(values)[row])
            for each, values in islice(pairs, 0 if spec.is_featureless else _SHOWN_FEATURES)
        }

    def action_text(action: np.ndarray) -> str:
        if spec.action.by_name and not spec.action.choices:
            return ", ".join(_text(cells[0]) for cells in columns_of(spec.action, action[None]).values())
        return _text(spec.action.choices[action] if spec.action.choices else action)

    return [
        {
            "obs": features(batch["obs"], row),
            "action": action_text(action),
            "reward": float(batch["reward"][row]),
            "next_obs": None if batch["done"][row] else features(batch["next_obs"], row),
        }
        for row, action in enumerate(batch["action"])
    ]


def _text(value: Any) -> str:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        return str(value if array.ndim == 0 else array.tolist()).removesuffix(".000")[:24] or "(empty)"
    numbers = ["(gap)" if np.isnan(each) else f"{each:.{3 if array.ndim else 6}g}" for each in array.reshape(-1)[:3]]
    return numbers[0] if array.size == 1 else f"[{', '.join(numbers)}{', ...' * (array.size > 3)}]"


def _range(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Of a video, that of its first frame."""
    low = high = column.span(slice(0, 1))[0]
    for rows in (
        [] if column.on_disk and is_grid(column.shape[1:], column.dtype) else blocks(len(column), column.row_bytes)
    ):
        block = column.span(rows)
        low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
    return np.reshape(low, -1), np.reshape(high, -1)


def _actions(log: Log, low: np.ndarray, high: np.ndarray) -> dict[str, Any]:
    column = log.columns["action"]
    found = {"discrete": column.dtype.kind != "f", "low": low.tolist(), "high": high.tolist()}
    if found["discrete"] and len(column.shape) == 1 and 0 <= low[0] <= high[0] < _MOST_COUNTED_ACTIONS:
        found["counts"] = np.bincount(column.span(slice(None))).tolist()
    with contextlib.suppress(DataError):  # too many to count
        if log.spec.action.is_mixed and log.spec.action.by_name:
            stored = column.span(slice(None))
            found["parts"] = {
                name: dict(Counter(map(str, cells.tolist())).most_common()) if labels else None
                for (name, cells), labels in zip(
                    columns_of(log.spec.action, stored).items(), log.spec.action.labels, strict=True
                )
            }
        elif has_choices(log, "both", None):
            counts = action_counts(log)
            found.update(labels=list(counts), label_counts=list(counts.values()))
    return found


def doubts_for_training(dataset: OfflineDataset, uses_rewards: bool) -> list[str]:
    log = dataset.log
    columns = leaves({name: log.columns[name] for name in ("obs", "action", *["reward"] * uses_rewards)})
    ranges = {name: _range(column) for name, column in columns.items()}
    doubts = _of_values(dataset, columns, ranges, _actions(log, *ranges["action"]))
    if (sample := suspicions.Sample.of(dataset)) is not None:
        doubts += [*suspicions.copied_actions(sample), *suspicions.leaks(sample)]
    return doubts


def _of_values(dataset: OfflineDataset, columns: dict[str, Column], ranges: dict[str, Any], actions: Any) -> list[str]:
    doubts, log = [], dataset.log
    for name, (low, high) in ranges.items() if len(dataset) >= 10 else ():
        constant = np.flatnonzero(low == high)
        if (
            name == "reward"
            and log.spec.objective.rewarded
            and len(constant)
            and not (low[0] and len(log.terminal_rows))
        ):
            value = abs(low[0]) if log.spec.objective.cost else low[0]
            kind = "cost" if log.spec.objective.cost else "reward"
            doubts.append(f"Every {kind} is {value:g}, so only behaviour cloning can learn from this log.")
        elif name == "obs" and len(constant) and len(log.spec.features) == len(low) > 1:
            if names := [log.spec.features[place].name for place in constant if not log.spec.features[place].gaps]:
                doubts.append(f"Column {_listed(names)} never changes.")
        elif name.startswith(("obs", "action/")) or name == "action":
            if (
                len(constant) == len(low)
                and not columns[name].on_disk
                and not (name == "obs" and log.spec.is_featureless)
            ):
                doubts.append(f"{name} never changes.")
            elif len(constant) and len(columns[name].shape) == 2:
                doubts.append(f"{name} never changes at index {_listed(constant)}.")
    doubts += _outliers(dataset, columns)
    counts = dict(zip(actions.get("labels", []), actions.get("label_counts", []), strict=True))
    if rare := [label for label, count in counts.items() if count < 10 and 50 * count * len(counts) <= len(dataset)]:
        doubts.append(f"Action {_listed(rare)} is taken fewer than 10 times, and may be a mistake in the log.")
    if (mask := mask_column(log)) is not None:
        taken, space = log.columns["action"].span(slice(None)), log.spec.action
        if space.masked is not None:
            taken = stored_values(space.mask_labels).searchsorted(taken[:, space.masked])
        fits = 0 <= taken.min() <= taken.max() < mask.shape[1]
        if illegal := fits and int((mask.span(slice(None))[np.arange(len(taken)), taken] == 0).sum()):
            doubts.append(f"In {illegal:,} rows the logged action is not allowed by the row's own mask.")
    return doubts


def _outliers(dataset: OfflineDataset, columns: dict[str, Column]) -> Iterator[str]:
    spec, kept = dataset.log.spec, "They are too many to leave out. If they mark missing values, remove those rows."

    def named(found: outliers.Statistics, flags: np.ndarray, name: str, parts: Sequence[str], effect: str) -> list[str]:
        names = parts if len(parts) == flags.size else [f"{name}[{place}]" for place in range(flags.size)]
        is_cost = name == "reward" and spec.objective.cost
        places = [place for place in np.flatnonzero(flags) if names[place]][:8]
        return [f"Column {names[place]} has {found.describe(place, is_cost)}. {effect}" for place in places]

    for name, column in columns.items():
        if name.split("/")[0] == "obs" and is_measured(name, column) and not is_grid(column.shape[1:], column.dtype):
            found = outliers.of_features(column, dataset)
            parts = [each.name * each.standardised for each in spec.features if spec.table and not each.shape]
            yield from named(found, found.has_outliers, name, parts, "Any scaling goes by the rest.")
        elif name == "action" and column.dtype.kind == "f":
            found, parts = outliers.of_actions(dataset), list(spec.action.parts or [spec.action.name])
            cut = "The policy keeps to that range. If they are real, train on the action's logarithm."
            yield from named(found, found.has_outliers, name, parts, cut)
            yield from named(found, found.are_many, name, parts, kept)
        elif name == "reward":
            found = outliers.of_rewards(dataset)
            yield from named(found, found.are_many, name, [spec.objective.name], kept)


def _doubts(dataset: OfflineDataset, columns: dict[str, Column], ranges: dict[str, Any], actions: Any) -> list[str]:
    doubts = _of_values(dataset, columns, ranges, actions)
    if (rows := suspicions.Sample.of(dataset)) is not None:
        doubts += [*suspicions.copies(rows), *suspicions.leaks(rows)]
        doubts += [*suspicions.copied_actions(rows)] or suspicions.lack_of_exploration(rows, "labels" in actions)
    if (rewards := outliers.of_rewards(dataset)).has_outliers:
        doubts.append(outliers.cut_rewards(rewards, dataset.log.spec.objective))
    if len(dataset.episode_returns) == 1 and not dataset.log.spec.timed:
        doubts.insert(0, "There is one episode. Are the end flags or episode ids missing?")
    counts = actions.get("counts", [0])
    if counts[0] and 0 < 2 * len(unused := [action for action, count in enumerate(counts) if not count]) < len(counts):
        doubts.append(f"Action {_listed(unused)} is never taken.")
    sample = columns["action"].span(slice(0, 10_000))
    if not actions["discrete"] and len(sample) >= 10 and sample[0].size == 1 and (sample == sample.round()).all():
        doubts.append("The actions are whole numbers stored as floats. If they are discrete, pass --discrete.")
    if (largest := max(abs(float(bound[0])) for bound in ranges["reward"])) > 1000:
        doubts.append(f"Rewards reach {largest:.3g}. With a config of your own, consider offline.reward_scale.")
    if actions["discrete"] and "action_logp" in ranges and ranges["action_logp"][1][0] > 1e-6:
        doubts.append("action_logp is above 0 in places. Is it a probability? Then map it: --column action_prob=NAME.")
    return doubts


def _listed(numbers: Any) -> str:
    return ", ".join(map(str, numbers[:8])) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")
