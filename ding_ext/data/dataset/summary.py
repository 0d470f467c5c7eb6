"""What a dataset holds, and what looks wrong in it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.columns import Column, blocks
from ding_ext.data.tree import leaves

_BINS = 10
_MOST_COUNTED_ACTIONS = 10_000


def summarise(dataset: OfflineDataset) -> dict[str, Any]:
    """Plain data, for a whole dataset as it was loaded."""
    log, returns, lengths = dataset._log, dataset.episode_returns, dataset.episode_lengths
    columns = {
        name: column for name, column in leaves(log.columns).items() if not name.startswith(("next_obs", "done"))
    }
    ranges = {name: _range(column) for name, column in columns.items()}
    varied = returns.max() - returns.min() > 1e-6 * np.abs(returns).max()
    counts, edges = np.histogram(returns, _BINS) if varied else ([len(returns)], [returns.min(), returns.max()])
    terminated = int(dataset.episode_terminated.sum())
    actions = _actions(columns["action"], *ranges["action"])
    return {
        "episodes": len(returns),
        "transitions": len(dataset),
        "rows": int(log.starts[-1]),
        "terminated": terminated,
        "truncated": len(returns) - terminated,
        **{f"return_{name}": float(getattr(returns, name)()) for name in ("mean", "std", "min", "max")},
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
        "bytes": log.nbytes,
        "warnings": _doubts(dataset, columns, ranges, actions),
    }


def _range(column: Column) -> tuple[np.ndarray, np.ndarray]:
    low = high = column.span(slice(0, 1))[0]
    for rows in blocks(len(column), column.row_bytes):
        block = column.span(rows)
        low, high = np.minimum(low, block.min(0)), np.maximum(high, block.max(0))
    return np.reshape(low, -1), np.reshape(high, -1)


def _actions(column: Column, low: np.ndarray, high: np.ndarray) -> dict[str, Any]:
    found = {"discrete": column.dtype.kind != "f", "low": low.tolist(), "high": high.tolist()}
    if found["discrete"] and len(column.shape) == 1 and high[0] < _MOST_COUNTED_ACTIONS:
        found["counts"] = np.bincount(column.span(slice(None))).tolist()
    return found


def _doubts(dataset: OfflineDataset, columns: dict[str, Column], ranges: dict[str, Any], actions: Any) -> list[str]:
    doubts = []
    if len(dataset.episode_returns) == 1:
        doubts.append("There is one episode, so none can be held out. Are the end flags or episode ids missing?")
    if len(dataset) >= 10:
        for name, (low, high) in ranges.items():
            constant = np.flatnonzero(low == high)
            if name == "reward" and len(constant) and not low[0]:
                doubts.append("Every reward is 0, so only behaviour cloning can learn from this log.")
            elif name.startswith(("obs", "action/")) or name == "action":
                if len(constant) == len(low):
                    doubts.append(f"{name} never changes.")
                elif len(constant) and len(columns[name].shape) == 2:
                    doubts.append(f"{name} never changes at index {_listed(constant)}.")
    if unused := [action for action, count in enumerate(actions.get("counts", [])) if not count]:
        doubts.append(f"Action {_listed(unused)} is never taken.")
    sample = columns["action"].span(slice(0, 10_000))
    if not actions["discrete"] and len(sample) >= 10 and sample[0].size == 1 and (sample == sample.round()).all():
        doubts.append("The actions are whole numbers stored as floats. If they are discrete, pass --discrete.")
    if (largest := max(abs(float(bound[0])) for bound in ranges["reward"])) > 1000:
        doubts.append(f"Rewards reach {largest:.3g}, which can make values diverge. Consider offline.reward_scale.")
    if actions["discrete"] and "action_logp" in ranges and ranges["action_logp"][1][0] > 1e-6:
        doubts.append("action_logp is above 0 in places. Is it a probability? Then map it: --column action_prob=NAME.")
    return doubts


def _listed(numbers: Any) -> str:
    return ", ".join(map(str, numbers[:8])) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")
