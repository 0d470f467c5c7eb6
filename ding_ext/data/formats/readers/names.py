"""Works out which of a table's columns is which, from the usual names and the user's mapping."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ding_ext.data.episodes.pieces import EPISODE, RESERVED, STEP, Piece
from ding_ext.data.formats.readers.base import Options
from ding_ext.data.tree import Tree
from ding_ext.errors import DataError, SettingError, suggestion

USUAL = {
    "obs": ("obs", "observation", "observations", "state", "states"),
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "next_obs": (
        "next_obs",
        "next_observation",
        "next_observations",
        "new_obs",
        "obs_next",
        "next_state",
        "next_states",
    ),
    "terminated": ("terminated", "terminateds", "terminal", "terminals", "termination", "terminations", "is_terminal"),
    "truncated": ("truncated", "truncateds", "timeout", "timeouts", "truncation", "truncations", "time_limit"),
    "done": ("done", "dones", "is_done"),
    "episode": ("episode", "episode_id", "eps_id", "episode_index", "trajectory_id", "traj_id", "trajectory"),
    "step": ("step", "t", "timestep", "step_id", "step_index", "frame_index"),
    "action_logp": ("action_logp", "action_log_prob", "action_log_probs", "log_prob", "logp", "infos_action_log_probs"),
    "action_prob": ("action_prob", "action_probability", "propensity"),
}
_VECTORS = ("obs", "next_obs", "action")
_NEEDED = ("obs", "action", "reward")


def tidy(name: str) -> str:
    """`Next Obs[0]`, `nextObs.0` and `next_obs_0` are one name."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


@dataclass(frozen=True)
class Plan:
    #: For each of our names, one source column, or a list of them to put side by side.
    sources: dict[str, str | list[str]]
    #: The source columns that are none of ours.
    further: list[str]

    @property
    def used(self) -> list[str]:
        return [name for each in self.sources.values() for name in ([each] if isinstance(each, str) else each)]

    def piece(self, column: Callable[[str], Tree]) -> Piece:
        """A piece of the columns that `column` gives by their source names."""
        piece = {
            role: column(source) if isinstance(source, str) else _side_by_side(source, column)
            for role, source in self.sources.items()
        }
        if "episode" in piece:
            piece[EPISODE] = piece.pop("episode")
        if "step" in piece and (counter := _counter(piece.pop("step"))) is not None:
            piece[STEP] = counter
        if (done := piece.pop("done", None)) is not None:
            _add_done(piece, np.asarray(done))
        if (probability := piece.pop("action_prob", None)) is not None and "action_logp" not in piece:
            probability = np.asarray(probability, np.float64)
            if (impossible := ~(probability > 0)).any():
                raise DataError(f"The logged action has probability {probability[impossible][0]}; it must be above 0.")
            piece["action_logp"] = np.log(probability)
        return piece


def plan_for(names: Sequence[str], options: Options) -> Plan:
    sources = {role: _mapped(role, wanted, names) for role, wanted in options.columns.items()}
    free = [name for name in names if name not in Plan(sources, []).used]
    for role, aliases in USUAL.items():
        if role not in sources and (found := _recognised(role, aliases, free)):
            sources[role] = found
    if missing := [role for role in _NEEDED if role not in sources]:
        listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
        raise DataError(
            f"No column is recognised as {' or '.join(missing)}. It has: {listed}. "
            f"Say which it is: columns={{'{missing[0]}': 'NAME'}} (--column {missing[0]}=NAME)."
        )
    used = Plan(sources, []).used
    return Plan(sources, [name for name in names if name not in used and tidy(name) not in {"", *USUAL, *RESERVED}])


def recognises(names: Iterable[str], columns: Mapping[str, str | Sequence[str]]) -> int:
    """How many of these names are usual or mapped, which tells a header from a title."""
    mapped = [each for wanted in columns.values() for each in ([wanted] if isinstance(wanted, str) else wanted)]
    known = {*map(tidy, mapped), *(alias for aliases in USUAL.values() for alias in aliases)}
    return sum(tidy(name) in known or re.sub(r"_?\d+$", "", tidy(name)) in known for name in names)


def _recognised(role: str, aliases: Sequence[str], names: Sequence[str]) -> str | list[str] | None:
    matches: list[str | list[str]] = [name for name in names if tidy(name) in aliases]
    if role in _VECTORS:
        matches += [parts for alias in aliases if (parts := _parts(alias, names))]
    if len(matches) > 1 and role != "step":
        first, second = (each if isinstance(each, str) else f"{each[0]}..." for each in matches[:2])
        raise DataError(f"Both {first!r} and {second!r} could be the {role}. Say which: --column {role}=NAME.")
    return matches[0] if matches else None


def _parts(stem: str, names: Sequence[str]) -> list[str]:
    """The columns stem_0, stem_1, ... in the order of their numbers."""
    found = sorted((int(m[1]), name) for name in names if (m := re.fullmatch(rf"{re.escape(stem)}_?(\d+)", tidy(name))))
    numbers = [number for number, _ in found]
    if numbers and numbers != list(range(min(numbers[0], 1), min(numbers[0], 1) + len(numbers))):
        raise DataError(
            f"The columns {stem}_N are numbered {numbers}, with a gap or a repeat. List them with --column."
        )
    return [name for _, name in found]


def _mapped(role: str, wanted: str | Sequence[str], names: Sequence[str]) -> str | list[str]:
    if role not in USUAL:
        raise SettingError(f"A column cannot be mapped to {role!r}.{suggestion(role, USUAL)} Use: {', '.join(USUAL)}.")
    found: list[str] = []
    for each in [wanted] if isinstance(wanted, str) else wanted:
        exact = [name for name in names if name == each] or [name for name in names if tidy(name) == tidy(each)]
        if len(exact) > 1:
            raise DataError(f"It has {len(exact)} columns named like {each!r}.")
        if not (matches := exact or _parts(tidy(each), names)):
            raise DataError(f"It has no column {each!r} for the {role}.{suggestion(each, names)}")
        found += matches
    return found[0] if len(found) == 1 and (isinstance(wanted, str) or role not in _VECTORS) else found


def _side_by_side(names: list[str], column: Callable[[str], Tree]) -> np.ndarray:
    parts = [np.asarray(column(name)) for name in names]
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"The columns {', '.join(names)} differ in length.")
    return np.concatenate([part[:, None] if part.ndim == 1 else part for part in parts], axis=-1)


def _counter(values: Tree) -> np.ndarray | None:
    """A column named `t` may as well hold seconds or a temperature."""
    values = np.asarray(values)
    numbers = values.dtype.kind in "iuf" and values.ndim > 0 and values.size == len(values)
    return (
        values.reshape(-1).astype(np.int64)
        if numbers and (np.abs(values) < 2**53).all() and (values % 1 == 0).all()
        else None
    )


def _add_done(piece: Piece, done: np.ndarray) -> None:
    """`done` marks any end. Beside a flag for one kind of end, it marks the other kind."""
    given = [flag for flag in ("terminated", "truncated") if flag in piece]
    if not given:
        piece["terminated"] = done
    elif len(given) == 1 and np.size(piece[given[0]]) == done.size:
        other = "truncated" if given == ["terminated"] else "terminated"
        piece[other] = np.where(np.reshape(piece[given[0]], done.shape) != 0, 0, done)
