"""One block of a table's Arrow columns, each read as its role asks."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ding_ext.cells import spelling, times
from ding_ext.cells.arrays import numbers_or_gaps, plain, values
from ding_ext.data.formats.readers.base import Options
from ding_ext.data.formats.readers.plan import Plan
from ding_ext.data.formats.readers.safe_pickle import PACKED, unpack
from ding_ext.data.formats.readers.vocabulary import Vocabulary
from ding_ext.errors import DataError
from ding_ext.spec import features
from ding_ext.spec.features.category import MOST_CATEGORIES
from ding_ext.spec.objective import LIMITED
from ding_ext.spec.spec import MASK, MOST_CHOICES
from ding_ext.tree import Tree, stack_rows

FLAG_ROLES = ("terminated", "truncated", "done", "is_first", "is_last")
#: A row with no action may have these too.
_OUTCOMES = (*FLAG_ROLES, "reward", "cost", LIMITED)


class Block:
    def __init__(self, plan: Plan, columns: Mapping[str, Any], options: Options, first_row: int) -> None:
        self._plan, self._columns, self._options, self._first_row = plan, columns, options, first_row
        self._found = options.findings
        #: Whether other blocks came before this one.
        self._is_later = bool(self._found.sources)
        #: Rows that hold only an observation or an outcome, and those of them whose features are empty too.
        self.no_action = self._are_empty("action")
        self.no_obs = self.no_action & (self.no_action.any() and self._are_empty("obs"))
        #: Rows with no next observation, as loggers write terminal ones. If the following row has none, it is a gap.
        self.no_next = np.zeros_like(self.no_action)
        if "next_obs" in plan.sources and not options.literal and (empty := self._are_empty("next_obs")).any():
            self.no_next = empty & ~np.append(self._are_empty("obs")[1:], False)
        unread = {"obs": self.no_obs, "next_obs": self.no_action | self.no_next, "": self.no_action}
        self._unread = {role: rows if rows.any() else None for role, rows in unread.items()}

    def _are_empty(self, role: str) -> np.ndarray:
        """For each row, whether all of that role's cells are."""
        found = np.True_
        for name in self._plan.names(role):
            if not (found := found & spelling.is_empty(plain(self._columns[name]))).any():
                break
        return np.asarray(found)

    def read(self, name: str, role: str | None = None) -> Tree:
        try:
            return self._read(name, role)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
            kind = str(self._columns[name].type)[:80]
            raise DataError(f"Column {name} is {kind}, which cannot be the {role}. Make it text or numbers.") from None
        except DataError as error:
            if role in FLAG_ROLES:
                raise DataError(f"{error} A flag is 1 or 0, true or false, or yes or no.") from None
            raise

    def _read(self, name: str, role: str | None) -> Tree:
        array = self._columns[name]
        array = array if isinstance(array.type, pa.FixedShapeTensorType) else plain(array)
        if spelling.is_text(array.type) and len(array) and str(array[0]).startswith(PACKED):
            return stack_rows([unpack(text, self._options.trust_pickle) for text in array.to_pylist()], np.stack)
        if role == "episode":
            return self._ids()
        if role == "step":
            return self._steps(name, array)
        if role == MASK and isinstance(self._plan.sources[MASK], str):
            return self._mask(name, array)
        stand_ins, unread = self._found.stand_ins, self._unread.get(role or "", self._unread[""])
        if name not in stand_ins and len(array) and not (empty := spelling.is_empty(plain(array[:1000]))).all():
            stand_ins[name] = array.take([empty.argmin()])
        if role in FLAG_ROLES and not pa.types.is_nested(array.type) and self._is_blank_unless_set(name, array):
            return ~spelling.is_empty(array)
        if unread is not None and role in _OUTCOMES and not pa.types.is_nested(array.type):
            array = array.cast(pa.float64()) if pa.types.is_null(array.type) else array
            array = pc.if_else(spelling.is_empty(array) & unread, pa.scalar(0).cast(array.type), array)
        elif unread is not None and (missing := spelling.is_empty(plain(array)))[unread].any():
            # These cells are never read. Another of the column stands in, so that the block has its usual type.
            if not (missing & unread).all():
                array = array.take(np.where(missing & unread, missing.argmin(), np.arange(len(array))))
            elif name in stand_ins:
                array = stand_ins[name].take(np.zeros(len(array), int))
            else:
                self._found.stale |= not self._found.attempt
                return np.zeros(len(array))
        if role in ("obs", "next_obs") and _is_scalar(plain(array)):
            return self._feature(name, array, self._plan.feature_of(name, role))
        if role == "action" and _is_scalar(plain(array)):
            return self._action(name, _as_text(array))
        return self._values(name, array)

    def _is_blank_unless_set(self, name: str, array: pa.Array) -> bool:
        empty = spelling.is_empty(array)
        return bool(empty.any() and (empty.all() or (self._values(name, array.filter(~empty)) == 1).all()))

    def _values(self, name: str, array: Any) -> Tree:
        self._require_one_currency(name, array)
        return values(name, array, self._first_row, self._has_decimal_commas(name, array))

    def _require_one_currency(self, name: str, array: Any) -> None:
        if spelling.is_text(array.type):
            signs = self._found.currencies.setdefault(name, set())
            signs.update(spelling.currencies(array))
            if len(signs) > 1:
                raise DataError(f"Column {name} has amounts in {' and '.join(sorted(signs))}. Convert them to one.")

    def _has_decimal_commas(self, name: str, array: pa.Array) -> bool | None:
        """Each column goes by its own cells, in whichever block they tell. `Findings` refuses a doubt that remains."""
        found = self._found
        if name in found.decimal_commas or not spelling.is_text(array.type) or spelling.are_vectors(array):
            return found.decimal_commas.get(name)
        if (commas := spelling.has_decimal_commas(array)) is not None:
            found.decimal_commas[name] = commas
            found.stale |= self._is_later and (commas or name in found.doubts)
            found.doubts.pop(name, None)
            return commas
        if (place := spelling.first_in_doubt(array)) >= 0:
            found.doubts.setdefault(name, (self._first_row + place, array[place].as_py().strip()))
        if found.semicolons and spelling.has_whole_numbers(array):
            found.whole_numbers.add(name)
        return "," in found.doubts.get(name, (0, ""))[1]

    def _kind(self, key: str, array: pa.Array, judge: Callable[[pa.Array], str | None]) -> str | None:
        """`key` is the feature's name, also for its twin in the next observation. A later block may show text."""
        found, kind = self._found, self._found.kinds.get(key)
        if kind is None or (kind != "text" and spelling.is_text(array.type)):
            judged = judge(array)
            if kind is None and judged is not None:
                found.kinds[key] = judged
                found.stale |= judged == "text" and self._is_later
            elif judged == "text" and (kind == "flag" or len(array) >= min(max(self._first_row / 20, 3), 500)):
                found.kinds[key], found.stale = judged, True
        return found.kinds.get(key)

    def _action(self, name: str, array: pa.Array) -> np.ndarray:
        found = self._found
        if spelling.is_text(array.type) and name not in found.fractions and found.kinds.get(name) != "text":
            cells = spelling.trimmed(pc.unique(array).drop_null()[: MOST_CHOICES + 1]).to_pylist()
            digits = found.action_digits.setdefault(name, set())
            digits.update(cell for cell in cells if cell.isdecimal() and len(cell) < 20)
            if len(set(map(int, digits))) < len(digits):  # such as 01 and 001
                found.kinds[name] = "text"
                found.stale |= self._is_later
            elif found.kinds.get(name) == "number" and all(map(str.isdecimal, cells)):
                with suppress(pa.ArrowInvalid):  # plain digits need no more looking at
                    array = array.cast(pa.int64())
        if self._kind(name, array, spelling.kind_of_action) == "text":
            if (empty := spelling.is_empty(array)).any() and len(self._plan.names("action")) > 1:
                raise DataError(f"Column {name} has no value at row {self._first_row + empty.argmax()}.")
            return self._codes(name, name, array, MOST_CHOICES)
        numbers = self._values(name, array)
        if name not in found.fractions and numbers.dtype.kind == "f" and (numbers % 1).any():
            found.fractions.add(name)
        return numbers

    def _feature(self, name: str, array: pa.Array, key: str) -> np.ndarray:
        found = self._found
        if key not in found.kinds and (claimed := features.recognise(key, array)) is not None:
            found.claimed[key], found.kinds[key] = claimed, claimed.kind
            found.stale |= self._is_later
        if key in found.claimed:
            found.precise |= found.claimed[key].precise
            numbers = found.claimed[key].read(array)
        elif self._kind(key, _as_text(array), spelling.kind_of) == "text":
            return self._codes(name, key, array, MOST_CATEGORIES)
        elif array.type == pa.float64():
            numbers = array.to_numpy(zero_copy_only=False)
        else:
            self._require_one_currency(name, array)
            numbers = numbers_or_gaps(name, array, self._first_row, self._has_decimal_commas(name, array))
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
            encoded = plain(self._columns[name]).dictionary_encode(null_encoding="encode")
            texts = spelling.trimmed(encoded.dictionary.cast(pa.string())).fill_null("")
            if len(empty := np.flatnonzero(pc.is_in(texts, pa.array(["", "nan", "#N/A"])))):
                row = self._first_row + pc.index(encoded.indices, empty[0]).as_py()
                raise DataError(f"Column {name} has no value at row {row}.")
            parts.append(pc.replace_substring_regex(texts, r"^(\d+)[.,]0+$", r"\1").take(encoded.indices))
        return self._found.ids.encode(pc.binary_join_element_wise(*parts, "\x1f") if parts[1:] else parts[0])

    def _steps(self, name: str, array: pa.Array) -> np.ndarray:
        """NaN for an empty cell; and for a stray word, if the user has not mapped the column."""
        within = [plain(self._columns[each]) for each in self._plan.names("step")[1:]]
        if within and times.are_times_of_day(clock := spelling.as_labels(within[0])):
            array, within = pc.binary_join_element_wise(spelling.as_labels(array), clock, " "), []
        known = ~spelling.is_empty(array)
        if spelling.is_text(array.type):
            array = pc.replace_substring_regex(spelling.trimmed(array), r"(?i)^(step|t)[ _]?(\d+)$", r"\2")
            if "step" in self._plan.tentative and 2 * (plausible := times.may_be_steps(array)).sum() > known.sum():
                known &= plausible
        steps = np.full(len(array), np.nan)
        if known.any():
            steps[known] = self._seconds_or_numbers(name, array if known.all() else array.filter(known))
        if within and "step" not in self._plan.tentative:  # a count within the day
            steps = steps * (1 if self._found.timed else 2**20) + self._values(self._plan.names("step")[1], within[0])
        return steps

    def _seconds_or_numbers(self, name: str, array: pa.Array) -> np.ndarray:
        found = self._found
        if pa.types.is_temporal(array.type):
            seconds = times.typed_seconds(array)
        elif spelling.is_text(array.type) and spelling.kind_of(array.slice(0, 100)) == "text":
            seconds = found.dates.seconds(name, array)
        elif not isinstance(numbers := self._values(name, array), np.ndarray) or numbers.ndim > 1:
            raise DataError(f"Column {name} must hold one step number or time in every row.")
        elif (found.timed or not self._is_later) and (compact := times.of_compact_dates(numbers)) is not None:
            seconds = compact
        else:
            if not self._is_later and numbers.dtype.kind == "i" and numbers[0] > 2**53:  # float64 would merge them
                found.step_origin = int(numbers[0]) - 2**51
            return numbers - found.step_origin
        found.timed = True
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


def _is_scalar(array: pa.Array) -> bool:
    if spelling.is_text(array.type):
        return not spelling.are_vectors(array)
    return not pa.types.is_nested(array.type)


def _as_text(array: pa.Array) -> pa.Array:
    """A date is the same label in Parquet as in CSV."""
    return array.cast(pa.string()) if pa.types.is_temporal(array.type) else array
