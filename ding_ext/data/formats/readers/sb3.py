"""Stable-Baselines3's replay buffers: rings of (size, environments, ...) arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ding_ext.data.episodes.pieces import EPISODE, OPEN, Piece
from ding_ext.data.formats.readers.base import Options
from ding_ext.errors import SettingError
from ding_ext.tree import slice_rows


def is_buffer(content: Any) -> bool:
    names = content if isinstance(content, Mapping) else getattr(content, "__dict__", ())
    return all(name in names for name in ("pos", "full", "observations", "actions", "rewards", "dones"))


def pieces_of(buffer: Mapping[str, Any], options: Options) -> Iterator[Piece]:
    if options.columns:
        raise SettingError("A Stable-Baselines3 buffer says itself what its columns are.")
    size, position, lean = len(buffer["rewards"]), int(buffer["pos"]), bool(buffer.get("optimize_memory_usage"))
    # A lean buffer keeps each next observation in the following place, so its oldest step has lost its own.
    rows = (np.arange(lean, size) + position) % size if buffer["full"] else np.arange(size)[:position]
    actions = _unscaled(np.asarray(buffer["actions"])[rows], buffer.get("action_space") or {}, options.notes)
    for env in range(buffer["rewards"].shape[1]):
        done = buffer["dones"][rows, env] != 0
        following = ("observations", (rows + 1) % size) if lean else ("next_observations", rows)
        piece = {
            "obs": _observations(buffer, "observations", rows, env),
            "next_obs": _observations(buffer, *following, env),
            "action": actions[:, env],
            "reward": buffer["rewards"][rows, env],
            "terminated": done,
            EPISODE: np.full(len(rows), env),
        }
        if buffer.get("handle_timeout_termination"):
            piece["truncated"] = done & (buffer["timeouts"][rows, env] != 0)
            piece["terminated"] = done & ~piece["truncated"]
        else:
            piece[OPEN] = done
        yield piece


def _observations(buffer: Mapping[str, Any], name: str, rows: np.ndarray, env: int) -> Any:
    values = slice_rows(buffer[name], (rows, env))
    return values[:, 0] if "n" in (buffer.get("observation_space") or {}) and values.shape[1:] == (1,) else values


def _unscaled(actions: np.ndarray, space: Mapping[str, Any], notes: list[str]) -> np.ndarray:
    """Its algorithms store a box's actions as from -1 to 1. A buffer that was filled by hand may have them raw."""
    if "low" not in space:
        return actions.astype(np.int64) if {"n", "nvec"} & set(space) else actions
    low, high = (np.asarray(space[name], np.float32).reshape(-1) for name in ("low", "high"))
    if np.abs(actions).max(initial=0) > 1 or not np.isfinite([low, high]).all() or ((low == -1) & (high == 1)).all():
        return actions
    notes.append("Stable-Baselines3 stores actions as from -1 to 1. They are scaled back to the environment's range.")
    return low + (actions + 1) / 2 * (high - low)
