"""One block of a table's Arrow columns, each read as its role asks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ding_ext.cells import spelling, times
from ding_ext.cells.arrays import numbers_or_gaps, plain, values
from ding_ext.data.formats.readers.base import Options
from ding_ext.data.formats.readers.names import Plan
from ding_ext.data.formats.readers.safe_pickle import PACKED, unpack
from ding_ext.data.formats.readers.vocabulary import Vocabulary
from ding_ext.errors import DataError
from ding_ext.spec import features
from ding_ext.spec.features.category import MOST_CATEGORIES
from ding_ext.spec.spec import MASK, MOST_CHOICES
from ding_ext.tree import Tree, stack_rows

FLAG_ROLES = ("terminated", "truncated", "done", "is_first", "is_last")


class Block:
    def __init__(self, plan: Plan, columns: Mapping[str, Any], options: Options, first_row: int) -> None:
        self._plan, self._columns, self._options, self._first_row = plan, columns, options, first_row
        self._found = found = options.findings
        self._roles = {name: role for role in reversed(plan.sources) for name in plan.names(role)}
        measured = [name for name, role in self._roles.items() if role not in ("episode", MASK) and name in columns]
        found.decimal_comma |= any(
            spelling.is_text(columns[name].type) and spelling.shows_decimal_comma(columns[name]) for name in measured
        )
        #: Rows that hold only an observation. Their other cells may be empty too.
        self.no_action = np.logical_and.reduce([_is_empty(plain(columns[name])) for name in plan.names("action")])

    def read(self, name: str, role: str | None = None) -> Tree:
        try:
            return self._read(name, role)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
            kind = str(self._columns[name].type)[:80]
            raise DataError(f"Column {name} is {kind}, which cannot be the {role}. Make it text or numbers.") from None

    def _read(self, name: str, role: str | None) -> Tree:
        array = self._columns[name]
        if spelling.is_text(array.type) and len(array) and str(array[0]).startswith(PACKED):
            return stack_rows([unpack(text, self._options.trust_pickle) for text in array.to_pylist()], np.stack)
        if role == "episode":
            return self._ids()
        if role == "step":
            return self._times(name, plain(array))
        if role == MASK and isinstance(self._plan.sources[MASK], str):
            return self._mask(name, plain(array))
        if role in ("obs", "next_obs") and _is_scalar(plain(array)):
            return self._feature(name, plain(array), self._plan.feature_of(name, role))
        if self.no_action.any() and role not in ("obs", "next_obs"):
            array = self._filled(plain(array), role)
        is_one_action = role == "action" and len(self._plan.names(role)) == 1 and _is_scalar(plain(array))
        if is_one_action and self._kind(name, texts := _as_text(plain(array)), spelling.kind_of_action) == "text":
            return self._codes(name, name, texts, MOST_CHOICES)
        return self._values(name, array)

    def _values(self, name: str, array: Any) -> Tree:
        return values(name, array, self._first_row, self._found.decimal_comma)

    def _filled(self, array: pa.Array, role: str | None) -> pa.Array:
        """Stand-ins for the empty cells of rows with no action, which are never read."""
        missing = _is_empty(array)
        if role in FLAG_ROLES and not pa.types.is_nested(array.type):
            return pc.if_else(missing & self.no_action, "0", array.cast(pa.string()))
        return array.take(np.where(missing & self.no_action, missing.argmin(), np.arange(len(array))))

    def _kind(
        self, key: str, array: pa.Array, judge: Callable[[pa.Array], str | None] = spelling.kind_of
    ) -> str | None:
        """The column's first values decide. `key` is the feature's name, also for its twin in the next observation."""
        kinds = self._found.kinds
        if key not in kinds and (kind := judge(array)) is not None:
            kinds[key] = kind
        return kinds.get(key)

    def _feature(self, name: str, array: pa.Array, key: str) -> np.ndarray:
        found = self._found
        had_gaps = key in found.gaps and key not in found.kinds
        if key not in found.kinds and not had_gaps and (claimed := features.recognise(key, array)) is not None:
            found.claimed[key], found.kinds[key] = claimed, claimed.kind
            found.precise |= claimed.precise
        if key in found.claimed:
            numbers = found.claimed[key].read(array)
        elif self._kind(key, _as_text(array)) == "text":
            if had_gaps:
                raise DataError(f"Column {name} is empty up to row {self._first_row}, and has text after that.")
            return self._codes(name, key, array, MOST_CATEGORIES)
        else:
            numbers = numbers_or_gaps(name, array, self._first_row, found.decimal_comma)
        if numbers.dtype.kind == "f" and not np.isfinite(numbers).all():
            if np.isinf(numbers).any():
                row = self._first_row + np.isinf(numbers).argmax()
                raise DataError(f"Column {name} is infinite at row {row}. Leave the cell empty for a missing reading.")
            self._found.gaps.add(key)
        return numbers

    def _codes(self, name: str, key: str, array: pa.Array, most: int) -> np.ndarray:
        vocabulary = self._found.texts.setdefault(key, Vocabulary())
        codes = vocabulary.encode(spelling.as_labels(array))
        if len(vocabulary) > most:
            raise DataError(
                f"Column {name} has over {most:,} different texts, as an id would. Leave it out, or group its values."
            )
        return codes

    def _ids(self) -> np.ndarray:
        """By their text, so that 7, 7.0 and "7" are one id in whichever file or block they stand."""
        parts = []
        for name in self._plan.names("episode"):
            texts = spelling.trimmed(plain(self._columns[name]).cast(pa.string()))
            self._require_values(name, pc.is_in(texts.fill_null(""), pa.array(["", "nan"])).to_numpy(False))
            parts.append(pc.replace_substring_regex(texts, r"^(\d+)[.,]0+$", r"\1"))
        return self._found.ids.encode(pc.binary_join_element_wise(*parts, "\x1f"))

    def _times(self, name: str, array: pa.Array) -> np.ndarray:
        """NaN throughout for a column that was not mapped, and is of no use."""
        try:
            self._require_values(name, _is_empty(array))
            if pa.types.is_temporal(array.type):
                seconds = times.typed_seconds(array)
            elif spelling.is_text(array.type) and spelling.kind_of(array.slice(0, 100)) == "text":
                seconds = self._found.dates.seconds(name, spelling.trimmed(array))
            elif "step" in self._options.columns and times.are_compact_dates(self._values(name, array)):
                seconds = self._found.dates.seconds(name, spelling.trimmed(array.cast(pa.string())))
            else:
                return self._values(name, array)
        except DataError:
            if "step" in self._options.columns:
                raise
            return np.full(len(array), np.nan)
        self._found.timed = True
        return seconds

    def _mask(self, name: str, array: pa.Array) -> np.ndarray:
        found = self._found
        if pa.types.is_struct(array.type):  # a flag under each action's name
            array = pa.array(
                ["|".join(label for label, flag in (cell or {}).items() if flag) for cell in array.to_pylist()]
            )
        if not len(found.mask_cells) and MASK not in self._options.columns:
            try:
                found.mask_type = (
                    np.dtype(np.float64) if spelling.is_text(array.type) else self._values(name, array).dtype
                )
            except DataError:
                found.mask_type = None
        if hasattr(array.type, "value_type"):
            array = pc.binary_join(array.cast(pa.list_(pa.string())), "|")
        return found.mask_cells.encode(array.cast(pa.string()).fill_null(""))

    def _require_values(self, name: str, empty: np.ndarray) -> None:
        if empty.any():
            raise DataError(f"Column {name} has no value at row {self._first_row + empty.argmax()}.")


def _is_scalar(array: pa.Array) -> bool:
    if spelling.is_text(array.type):
        return not spelling.are_vectors(array)
    return not pa.types.is_nested(array.type)


def _as_text(array: pa.Array) -> pa.Array:
    """A date is the same label in Parquet as in CSV."""
    return array.cast(pa.string()) if pa.types.is_temporal(array.type) else array


def _is_empty(array: pa.Array) -> np.ndarray:
    empty = array.is_null(nan_is_null=True)
    if spelling.is_text(array.type):
        empty = pc.or_kleene(empty, pc.is_in(spelling.trimmed(array), pa.array(["", "nan", "NaN", "NULL", "\\N"])))
    return empty.to_numpy(zero_copy_only=False)
