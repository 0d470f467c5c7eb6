"""What reading the blocks of a table finds out about its columns, and the spec that follows at the end."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ding_ext.cells.times import Dates
from ding_ext.data.episodes.columns import Column, Mapped, Stored
from ding_ext.data.episodes.log import Log
from ding_ext.data.episodes.pieces import EPISODE, NO_DISCOUNT, STEP
from ding_ext.data.episodes.rows import TIME, Rows
from ding_ext.data.formats.paths import natural
from ding_ext.data.formats.readers import masks
from ding_ext.data.formats.readers.vocabulary import Vocabulary
from ding_ext.errors import DataError, suggestion
from ding_ext.spec.features import Category, Constant, Feature, Flag
from ding_ext.spec.history import HistorySpec
from ding_ext.spec.labels import listed, tidy
from ding_ext.spec.objective import LIMITED, Objective
from ding_ext.spec.spec import MASK, ActionSpace, Spec

#: Names that a table may use for something else than the role that they usually have.
_EVERYDAY_NAMES = {"obs": ("state", "states", "context"), "cost": ("cost", "costs")}
_LIKE_AN_ID = r"(?!row|event|record|log|sample|transition)\w+_id|env|patient|user|customer|session|site"
#: The words in the names of columns that are neither features nor rewards.
_BOOKKEEPING = {"id", "userid", "index", "unnamed", "row", "step", "t", "at", "time", "timestamp", "date", "seed"}


@dataclass
class Findings:
    """Texts are numbered as they come. `finish` sorts them, so that their codes do not follow the order of rows."""

    # What holds for the whole log. If a block changes it after others were read, they are `stale` and are read again.
    #: By column name: number, flag, text or the kind that has claimed it.
    kinds: dict[str, str] = field(default_factory=dict)
    #: The columns that a kind of feature has recognised, and reads itself.
    claimed: dict[str, Feature] = field(default_factory=dict)
    #: For each column whose cells have shown it, whether its decimal mark is a comma.
    decimal_commas: dict[str, bool] = field(default_factory=dict)
    #: For each nested column that is taken apart, the paths of its fields.
    fields: dict[str, set[str]] = field(default_factory=dict)
    #: For each column, a cell to stand in where a whole block has none.
    stand_ins: dict[str, pa.Array] = field(default_factory=dict)
    attempt: int = -1
    stale: bool = False

    #: For each role, the source column or columns, as the first file had them; and so before any was taken apart.
    sources: dict[str, str | list[str]] = field(default_factory=dict)
    first_sources: dict[str, str | list[str]] = field(default_factory=dict)
    #: For each column of numbers in text, the signs of currencies in it.
    currencies: dict[str, set[str]] = field(default_factory=dict)
    #: The latest names, and their plan.
    planned: tuple[tuple[str, ...] | None, Any] = (None, None)
    #: The tentative roles whose values did not fit.
    lapsed: set[str] = field(default_factory=set)
    #: The columns with no sure role, and those of them that do not hold a number in every row.
    others: dict[str, None] = field(default_factory=dict)
    not_numbers: set[str] = field(default_factory=set)
    #: The values that the folders of the current file give.
    partition: dict[str, str] = field(default_factory=dict)
    #: The shape of each feature's cell, if they are arrays that lie side by side.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: The paths of a nested observation that keeps its structure.
    trees: dict[str, set[str]] = field(default_factory=dict)
    texts: dict[str, Vocabulary] = field(default_factory=dict)
    precise: bool = False
    gaps: set[str] = field(default_factory=set)
    ids: Vocabulary = field(default_factory=Vocabulary)
    #: For each of the action's columns, the cells that are spelled in digits; and the columns that have a fraction.
    action_digits: dict[str, set[str]] = field(default_factory=dict)
    fractions: set[str] = field(default_factory=set)
    #: A name for each value of an action of several columns, whose cells may be lists.
    action_columns: list[str] = field(default_factory=list)
    mask_cells: Vocabulary = field(default_factory=Vocabulary)
    #: The type of a mask that was not mapped and is an array of numbers, which it keeps.
    mask_type: np.dtype | None = None
    dates: Dates = field(default_factory=Dates)
    timed: bool = False
    step_origin: int = 0
    #: For each column that has not shown its decimal mark, the first row and cell such as 1.250 or 1,250.
    doubts: dict[str, tuple[int, str]] = field(default_factory=dict)
    semicolons: bool = False
    whole_numbers: set[str] = field(default_factory=set)
    # What a served log says of itself.
    #: Whether a program has recorded the rows, so that none is a copy or padding, and no role is in doubt.
    is_recorded: bool = False
    #: For each action, as text, the place of its flag in the mask.
    mask_places: dict[str, int] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)

    def again(self) -> "Findings":
        """For reading the log from its start, with what is known of it by now."""
        return Findings(self.kinds, self.claimed, self.decimal_commas, self.fields, self.stand_ins, self.attempt + 1)

    def name(self, role: str) -> str:
        source = self.sources.get(role, role)
        return source if isinstance(source, str) else ",".join(source)

    def finish(self, rows: Rows, notes: list[str]) -> None:
        """Give the rows their spec, and their texts the final codes."""
        self._require_plain_marks()
        for role, mark in (("step", STEP), ("discount", NO_DISCOUNT)):
            if role in self.lapsed:
                rows.marks.pop(mark, None)
        columns = rows.columns
        features = self._features(columns, notes)
        is_cost = "cost" in self.sources
        rows.spec = Spec(
            tuple(features),
            self._action_space(rows, notes),
            Objective(self.name("cost" if is_cost else "reward"), is_cost, rows.spec.objective.rewarded),
            table=bool(features),
            precise=bool(features) and columns["obs"].dtype == np.float64,
            timed=self.timed and STEP in rows.marks,
        )
        if MASK in self.sources:
            with_mask = masks.with_masked_part if rows.spec.action.by_name else masks.with_mask
            rows.spec = with_mask(
                rows.spec, rows, self.sources[MASK], self.mask_cells, self.mask_type, self.mask_places, notes
            )
        if labels := list(self.ids.codes):
            rows.ids = [labels[code] for code in rows.ids]
        if (alike := self.alike_ids()) is not None:
            notes.append(alike)
        rows.rank_ids = lambda: _natural_ranks(list(map(str, rows.ids)))

    def alike_ids(self) -> str | None:
        """A warning, if two ids differ only as a category's spellings may."""
        groups = [] if "".join(self.ids.codes).isdecimal() else self.ids.spellings()
        pair = next((each for each in groups if each[1:]), None)
        return f"The episode ids {pair[0]!r} and {pair[1]!r} are spelled alike, but count as two." if pair else None

    def _action_space(self, rows: Rows, notes: list[str]) -> ActionSpace:
        name, source, column = self.name("action"), self.sources.get("action"), rows.columns["action"]
        if name in self.texts:
            choices, places = self.texts[name].labels(name, notes)
            rows.columns["action"] = Stored(places[column.span(slice(None)).reshape(-1).astype(np.int64)])
            return ActionSpace(name, choices=choices)
        if not isinstance(source, list) or not (self.texts.keys() & source or (MASK in self.sources and source[1:])):
            return replace(rows.spec.action, name=name)
        source = self.action_columns
        stored, labels = column.span(slice(None)).astype(np.float32), [tuple[Any, ...]()] * len(source)
        for place, part in enumerate(source):
            if part in self.texts:
                texts, places = self.texts[part].labels(part, notes)
                are_numbers = all(re.fullmatch(r"0|-?[1-9]\d{0,6}", text, re.ASCII) for text in texts)
                labels[place] = tuple(sorted(map(int, texts))) if are_numbers else texts
                stored[:, place] = (np.array(texts, int)[places] if are_numbers else places)[
                    stored[:, place].astype(int)
                ]
        rows.columns["action"], rows.untyped = Stored(stored), False
        return ActionSpace(name, tuple(source), labels=tuple(labels), by_name=True)

    def _features(self, columns: dict[str, Any], notes: list[str]) -> list[Feature]:
        if self.sources and "obs" not in self.sources:
            return [Constant("constant")]
        features, lookups, place = list[Feature](), {}, 0
        for name, shape in self.shapes.items():
            if name in self.texts:
                labels, lookups[place] = self.texts[name].labels(name, notes)
                features.append(Category(name, shape, labels))
            else:
                plain = (Flag if self.kinds.get(name) == "flag" else Feature)(name, shape)
                features.append(replace(self.claimed.get(name, plain), gaps=name in self.gaps))
            place += features[-1].size
            if name in self.gaps and name not in self.kinds:
                raise DataError(f"Column {name} has no value in any row.{suggestion(name, list(self.others))}")
        for name in {"obs", "next_obs"} & set(columns) if lookups else ():
            columns[name] = _changed(columns[name], lambda block: _sorted_codes(block, lookups))
        return features

    def _require_plain_marks(self) -> None:
        """Other columns settle a doubt only where they agree with the way that the file's separator points."""
        shown = set(self.decimal_commas.values())
        for name, (row, cell) in self.doubts.items():
            if "," in cell:
                is_settled = self.semicolons and True in shown
            elif self.currencies.get(name):  # money seldom has three decimals
                is_settled = False
            else:
                is_settled = True not in shown and not (self.semicolons and (name in self.whole_numbers or not shown))
            if not is_settled and name not in self.others:
                raise DataError(
                    f"Column {name}, at row {row}, has {cell!r}, whose {'comma' if ',' in cell else 'point'} may mark "
                    "decimals or thousands, and no other cell of it shows which. Save it with no thousands separators, "
                    "and with commas between the cells."
                )

    def require_no_rivals(self, mapped: Collection[str], bandit: bool, notes: list[str]) -> None:
        """`state` may be California, and `cost` a part of the profit. Each counts only if no other column could."""
        own = {self.name("step"), self.name("discount")}
        ids = [name for name in self.others if re.fullmatch(_LIKE_AN_ID, tidy(name))]
        if ids and "episode" not in self.sources and not bandit:
            notes.append(
                f"The rows are read as one series. If {ids[0]} tells several apart, pass --column episode={ids[0]}."
            )
        rivals = [name for name in self.others if name not in own and not _BOOKKEEPING & set(tidy(name).split("_"))]
        if rivals and self.sources and "obs" not in self.sources:
            notes.append(f"No column is a feature. To decide by {listed(rivals)}, pass --column obs=NAME,NAME.")
        elif "obs" not in mapped and (texts := [name for name in rivals if name in self.not_numbers]):
            notes.append(f"Column {listed(texts)} is left out, as it does not hold a number in every row.")
        for role, everyday in _EVERYDAY_NAMES.items():
            name = self.name(role)
            if role not in self.sources or role in mapped or tidy(name) not in everyday:
                continue
            if role == "obs" and rivals and self.shapes.get(name) == () and "next_obs" not in self.sources:
                raise DataError(
                    f"Column {name} may be the whole observation, or one feature beside {listed(rivals)}. "
                    f"Say which are the features: --column obs={name}, or --column obs={','.join([name, *rivals[:8]])}."
                )
            if role == "cost" and (numbers := [each for each in rivals if each not in self.not_numbers]):
                raise DataError(
                    f"Column {name} may be what to minimise, or the aim may be another of {listed(numbers)}. "
                    f"Say which: --column cost={name}, or --column reward={numbers[0]}."
                )

    def history(self, rows: Rows, log: Log) -> HistorySpec:
        """The columns by which the rows were put in order and cut into episodes."""

        def names(role: str, mark: str) -> tuple[str, ...]:
            source = self.sources.get(role, []) if mark in rows.marks else []
            return (source,) if isinstance(source, str) else tuple(source)

        terminal = () if len(log.inner_terminals) else ("terminated", "not_terminal", "done")
        roles = [role for role in (*terminal, "truncated", "is_first", "is_last") if role in self.sources]
        episode, step, are_distinct = names("episode", EPISODE), names("step", STEP), True
        if step:
            ids = rows.marks[EPISODE] if episode else np.zeros(len(rows), bool)
            runs = ids[np.append(True, (ids[1:] != ids[:-1]) | (np.diff(rows.marks[STEP]) <= 0))]
            are_distinct = len(np.unique(runs)) == len(runs)
        found = replace(
            rows.history, episode=episode, step=step, flags=tuple((role, self.name(role)) for role in roles)
        )
        return replace(found, distinct_steps=are_distinct, day_first=self.dates.day_first)

    def roles(self, rows: Rows) -> dict[str, str]:
        """The role of each column that the spec does not name, once the rows are cut into episodes."""
        idle = {role for role, mark in (("step", STEP), ("discount", NO_DISCOUNT)) if mark not in rows.marks}
        idle -= {"step"} if TIME in rows.marks else set()
        idle |= {"done"} if {"terminated", "truncated"} <= self.sources.keys() else set()
        idle |= {"action_prob"} if "action_logp" in self.sources else set()
        others = self.sources.keys() - {"obs", "action", "reward", "cost", MASK, LIMITED}
        named = {
            name: "unused" if role in idle else role
            for role, source in self.sources.items()
            for name in (source if role == "step" and isinstance(source, list) else [self.name(role)])
            if role in others
        }
        found = {name: role for name, role in named.items() if role != "unused" or name not in self.shapes}
        return {**found, **{name: "unused" for name in self.others if name not in found and name not in self.shapes}}


def _natural_ranks(labels: list[str]) -> np.ndarray:
    """For each label, its place in the order that puts day2 before day10."""
    are_numbers = all(label.isdecimal() and len(label) < 200 for label in labels)
    keys: list[Any] = [(int(label) if are_numbers else natural(Path(label[:200])), label) for label in labels]
    return np.argsort(sorted(range(len(labels)), key=keys.__getitem__))


def _changed(column: Column, change: Callable[[np.ndarray], np.ndarray]) -> Column:
    return Stored(change(column.array)) if isinstance(column, Stored) else Mapped(column, change)


def _sorted_codes(block: np.ndarray, lookups: dict[int, np.ndarray]) -> np.ndarray:
    flat = block[:, None] if block.ndim == 1 else block
    for place, lookup in lookups.items():
        flat[:, place] = lookup[flat[:, place].astype(np.int64)]
    return block
