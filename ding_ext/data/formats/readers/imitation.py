"""The `imitation` library's trajectories, which it has stored in npz, in pickles and in Arrow."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ding_ext.data.episodes.pieces import Piece, whole_episode
from ding_ext.data.formats.readers.base import Options

_TIME_LIMIT = "TimeLimit.truncated"


def has_trajectories(names: Collection[str]) -> bool:
    return {"obs", "acts", "terminal"} <= set(names) <= {"obs", "acts", "terminal", "rews", "infos"}


def piece_of(trajectory: Mapping[str, Any], options: Options) -> Piece:
    """`terminal` is set at a time limit too. The last step's info tells the two apart, if it was kept."""
    piece = {"obs": trajectory["obs"], "action": trajectory["acts"], "reward": trajectory.get("rews")}
    if piece["reward"] is None:
        options.notes.append("There are no rewards, so the log serves for cloning alone.")
    infos = trajectory.get("infos")
    info = infos[-1] if infos is not None and len(infos) else {}
    info = json.loads(info) if isinstance(info, str) else info
    timed_out = info.get(_TIME_LIMIT) if isinstance(info, Mapping) else None
    return whole_episode(piece, bool(trajectory["terminal"]) and not timed_out, knows_limits=timed_out is not None)
