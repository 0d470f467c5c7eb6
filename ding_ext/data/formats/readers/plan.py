"""Which of a table's columns has which role, and the piece that they make."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ding_ext.data.episodes.pieces import END, EPISODE, FIRST, NO_DISCOUNT, OPEN, PADDED, STEP, Piece, rows_of_actions
from ding_ext.data.formats.readers.base import Options
from ding_ext.errors import DataError
from ding_ext.spec.objective import LIMITED
from ding_ext.spec.parts import flattened
from ding_ext.tree import Tree, slice_rows

#: For each role, one source column, or a list of them to put side by side.
Sources = dict[str, str | list[str]]


@dataclass(frozen=True)
class Plan:
    sources: Sources
    #: The columns that go on into batches, if they hold numbers.
    further: list[str]
    #: For each column of the observation, its feature's name: the first file's name for that column.
    features: dict[str, str] = field(default_factory=dict)
    #: The roles that were given by a name alone, and lapse if the values do not fit.
    tentative: tuple[str, ...] = ()

    @cached_property
    def used(self) -> list[str]:
        return list(dict.fromkeys(name for role in self.sources for name in self.names(role)))

    @property
    def payoff(self) -> str | None:
        """The column of rewards or of costs, if there is one."""
        source = self.sources.get("cost") or self.sources.get("reward")
        return None if source is None else str(source)

    def can_be_cut(self, shapes: Mapping[str, Sequence[tuple[int, ...]]]) -> bool:
        """Say whether arrays of these shapes may be read in blocks. Final observations and n-step rows may not."""
        lengths = {shape[:1] for name in self.used for shape in shapes[name]}
        return len(lengths) == 1 and all(shape[1:] in ((), (1,)) for shape in shapes.get(self.payoff or "", ()))

    def for_arrays(self, shape_of: Callable[[str], tuple[int, ...]]) -> "Plan":
        """Without the tentative roles whose arrays have no value for each row, such as the time of saving."""
        rows = shape_of(self.names("action")[0])[:1]
        misfits = [role for role in self.tentative if shape_of(self.names(role)[0]) not in (rows, (*rows, 1))]
        return replace(self, sources={role: names for role, names in self.sources.items() if role not in misfits})

    def names(self, role: str) -> list[str]:
        source = self.sources.get(role, [])
        return [source] if isinstance(source, str) else source

    def feature_of(self, name: str, role: str) -> str:
        """A column of the next observation shares its categories with its twin."""
        name = self._twins.get(name, name) if role == "next_obs" else name
        return self.features.get(name, name)

    @cached_property
    def _twins(self) -> dict[str, str]:
        now, following = self.names("obs"), self.names("next_obs")
        return dict(zip(following, now, strict=True)) if len(now) == len(following) else {}

    def piece(self, column: Callable[[str], Tree], options: Options) -> Piece:
        """A piece of the columns that `column` gives by their source names."""

        def by_role(name: str, role: str) -> Tree:
            if role == "episode" and len(self.names(role)) > 1:
                parts = zip(*(np.reshape(column(each), -1).tolist() for each in self.names(role)), strict=True)
                return np.array(list(map(str, parts)), object)
            return column(name)

        return self.piece_by_role(by_role, options)

    def piece_by_role(self, column: Callable[[str, str], Tree], options: Options) -> Piece:
        """`column` is asked once for an id or a step of several columns."""
        piece, found = {}, options.findings
        for role, source in self.sources.items():
            if role in ("step", "discount", LIMITED):
                continue
            parts = {name: column(name, role) for name in self.names(role)[: 1 if role == "episode" else None]}
            together = isinstance(source, list) and role != "episode"
            piece[role] = _side_by_side(parts) if together else next(iter(parts.values()))
            if role == "action" and together:
                found.action_columns = found.action_columns or [*flattened(slice_rows(parts, slice(1)))]
            if role == "obs" and isinstance(piece[role], np.ndarray):
                found.shapes = found.shapes or {name: np.shape(part)[1:] for name, part in parts.items()}
        if LIMITED in self.sources:
            piece[LIMITED] = np.column_stack([_limited(name, column, piece) for name in self.names(LIMITED)])
        found.sources = {**self.sources, **found.sources}
        for role, mark, convert in (("step", STEP, _steps), ("discount", NO_DISCOUNT, _zeros_of_a_discount)):
            if role in self.sources and role not in found.lapsed:
                name = self.names(role)[0]
                try:
                    piece[mark] = convert(_one_a_row(name, column(name, role), rows_of_actions(piece)), options)
                except DataError as error:
                    if role not in self.tentative:
                        raise
                    found.lapsed.add(role)
                    if role == "step" and not options.bandit:
                        options.notes.append(f"{error} So it orders nothing, and the rows are taken as they stand.")
        return _in_our_terms(piece, options)


def _in_our_terms(piece: Piece, options: Options) -> Piece:
    rows = rows_of_actions(piece) if options.bandit else 0
    if "obs" not in piece:
        piece["obs"] = np.zeros(rows, np.float32)
    if "cost" in piece:
        piece["reward"] = -np.asarray(piece.pop("cost"), np.float64)
    if "weight" in piece:
        piece["weight"] = _one_a_row("weight", piece["weight"], rows_of_actions(piece)).astype(np.float32)
    if "episode" in piece:
        piece[EPISODE] = piece.pop("episode")
    if "not_terminal" in piece:
        piece["terminated"] = np.asarray(piece.pop("not_terminal")) == 0
    if (done := piece.pop("done", None)) is not None:
        _add_done(piece, np.asarray(done))
    if "is_first" in piece:
        piece[FIRST] = piece.pop("is_first")
    if "is_last" in piece:
        piece[END] = last = np.asarray(piece.pop("is_last"))
        piece.setdefault("truncated", last)
        if "next_obs" not in piece:  # in RLDS an episode's last row holds only its final observation
            piece[PADDED] = last.reshape(-1) != 0
    if (probability := piece.pop("action_prob", None)) is not None and "action_logp" not in piece:
        probability = np.asarray(probability, np.float64)
        if PADDED in piece:
            probability = np.where(piece[PADDED] & ~(probability.T > 0), 1, probability.T).T
        if (impossible := ~(probability > 0)).any():
            raise DataError(f"The logged action has probability {probability[impossible][0]}; it must be above 0.")
        piece["action_logp"] = np.log(probability)
    if options.bandit:
        piece["terminated"], piece["truncated"] = np.full((2, rows), [[True], [False]])
    return piece


def _limited(name: str, column: Callable[[str, str], Tree], piece: Piece) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            values = _one_a_row(name, column(name, LIMITED), len(piece["action"])).astype(np.float32)
        if (wrong := ~np.isfinite(values)).any():
            raise DataError(f"Column {name} has {values[wrong][0]}.")
    except DataError as error:
        raise DataError(f"{error} It has a limit, so each step needs a number or a flag: 0 for none.") from None
    return values


def _side_by_side(columns: dict[str, Tree]) -> np.ndarray:
    if nested := [name for name, values in columns.items() if isinstance(values, dict)]:
        raise DataError(f"Column {nested[0]} has parts of its own, and cannot lie beside others. Name those.")
    parts = [np.asarray(values) for values in columns.values()]
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"The columns {', '.join(columns)} differ in length.")
    if all(part.ndim == 1 for part in parts):
        return np.stack(parts).T  # writing each column into its rows would take several times as long
    return np.concatenate([part[:, None] if part.ndim == 1 else part for part in parts], axis=-1)


def _one_a_row(name: str, values: Tree, rows: int) -> np.ndarray:
    with suppress(ValueError):
        array = np.asarray(values)
        if array.dtype.kind in "biufmM" and array.shape[:1] == (array.size,) == (rows,):
            return array.reshape(-1)
    raise DataError(f"Column {name} must hold one number in every row.")


def _steps(values: np.ndarray, options: Options) -> np.ndarray:
    """Step numbers or times, as float64."""
    if values.dtype.kind in "mM":
        options.findings.timed = True
        return values.astype(f"{values.dtype.kind}8[us]").view(np.int64) / 1e6
    return np.where(np.isfinite(values), values, np.nan).astype(np.float64, copy=False)


def _zeros_of_a_discount(values: np.ndarray, _: Options) -> np.ndarray:
    others = values[values != 0]
    if len(others) and not 0.9 <= others.min() == others.max() <= 1:
        raise DataError("A discount is 0 at a terminal state, and one number near 1 elsewhere.")
    return values == 0


def _add_done(piece: Piece, done: np.ndarray) -> None:
    """`done` marks any end. Beside a flag for one kind of end, it marks the other kind."""
    given = [flag for flag in ("terminated", "truncated") if flag in piece]
    if not given:
        piece["terminated"] = piece[OPEN] = done
    elif len(given) == 1 and np.size(piece[given[0]]) == done.size:
        other = "truncated" if given == ["terminated"] else "terminated"
        piece[other] = np.where(np.reshape(piece[given[0]], done.shape) != 0, 0, done)
