"""Dates and times, as seconds. pandas is imported only for a log that has some in text."""

import contextlib
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ding_ext.errors import DataError

_DAY = 86_400
#: pandas puts a date with no year, such as `May`, in the year 1.
_EARLIEST = -3e10
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def typed_seconds(array: pa.Array) -> np.ndarray:
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    whole = array.cast(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return whole.to_numpy(zero_copy_only=False) / _PER_SECOND[array.type.unit]


def of_compact_dates(numbers: np.ndarray) -> np.ndarray | None:
    """The seconds of days such as 20250131, or of months such as 202501. None for other numbers."""
    dates = numbers * 100 + 1 if numbers[0] < 1e6 else numbers
    if not ((dates >= 1900_00_00) & (dates < 2100_00_00)).all() or (numbers % 1).any():
        return None
    year, month, day = (part.astype(np.int64) for part in (dates // 10_000, dates // 100 % 100, dates % 100))
    if not ((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all():
        return None
    return (
        ((year - 1970) * 12 + month - 1).astype("datetime64[M]").astype("datetime64[D]").astype(float) + day - 1
    ) * _DAY


def are_times_of_day(texts: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, r"(?i)^\d\d?:[\d:.]+ ?([ap]m)?$")).as_py())


def may_be_steps(texts: pa.Array) -> np.ndarray:
    """Whether each text is a number, or has two groups of digits as a date or a time has."""
    found = pc.match_substring_regex(texts, r"(?i)^[-+]?[\d.,]+(e[-+]?\d+)?$|\d\D+\d")
    return found.fill_null(False).to_numpy(zero_copy_only=False)


class Dates:
    """Reads one column. Once a block has shown whether the day comes first, that holds for the rest."""

    def __init__(self, day_first: bool | None = None) -> None:
        self.day_first = day_first

    def seconds(self, name: str, texts: pa.Array) -> np.ndarray:
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                return typed_seconds(texts.cast(pa.timestamp("us", zone)))
        encoded = texts.dictionary_encode()
        return self._distinct(name, encoded.dictionary)[encoded.indices.to_numpy()]

    def _distinct(self, name: str, texts: pa.Array) -> np.ndarray:
        from pandas.tseries.api import guess_datetime_format

        # A zone's abbreviation does not give its offset, but does say whether it is summer time, which gives the order.
        texts = pc.replace_substring_regex(texts, r"(:\d\d) ([A-Z]{1,2}DT|[CEW]EST|BST)$", r"\1+01:00")
        texts = pc.replace_substring_regex(texts, r"(:\d\d) [A-Z]{2,3}T$", r"\1+00:00")
        texts = pc.replace_substring_regex(texts, r"^(\pL{3})-(\d\d)$", r"1 \1 20\2")  # a spreadsheet's months
        cells = texts.to_pylist()
        if pc.all(pc.match_substring_regex(texts, r"^\d\d-\d\d-\d\d(\D|$)")).as_py():
            raise DataError(f"Column {name} has {cells[0]!r}, whose year may come first or last. Write it in full.")
        if not np.isnan(found := _parsed(cells, "ISO8601")).any():
            return found
        if are_times_of_day(texts):
            found = _parsed(cells, "mixed") % _DAY
            if not np.ptp(found) < _DAY * 5 / 6:
                raise DataError(f"Column {name} has times of day that may cross midnight. Give their dates too.")
            return found
        if pc.all(pc.match_substring_regex(texts, r"^\d{4}\D")).as_py():
            self.day_first = False
        elif pc.all(pc.match_substring_regex(texts, r"^\d\d?\.\d\d?\.")).as_py():  # nobody writes 12.31.2025
            self.day_first = True
        elif self.day_first is None:
            first, second = (_any(texts, rf"^{before}(1[3-9]|[23]\d)[-/]") for before in ("", r"\d\d?[-/]"))
            self.day_first = first if first != second else None  # there are only 12 months
        orders = (False, True) if self.day_first is None else (self.day_first,)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # pandas says so when a date can be read in the other order alone
            guessed = {order: guess_datetime_format(cells[0], dayfirst=order) or "mixed" for order in orders}
            readings = {order: _parsed(cells, guessed[order], order) for order in orders}
            if all(np.isnan(each).any() for each in readings.values()):
                readings = {order: _parsed(cells, "mixed", order) for order in orders}
        whole = {order: each for order, each in readings.items() if not np.isnan(each).any()}
        if not whole:
            cell = cells[np.isnan(readings[orders[0]]).argmax()]
            raise DataError(f"Column {name} has {cell[:40]!r}, which is neither a number nor a time.")
        if len(whole) == 2 and (differ := whole[False] != whole[True]).any():
            raise DataError(
                f"Column {name} has {cells[differ.argmax()]!r}, whose day may come first or second. "
                "Write dates as 2025-12-31."
            )
        if len(whole) == 1:
            (self.day_first,) = whole
        return next(iter(whole.values()))


def _any(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def _parsed(cells: list[str], form: str, day_first: bool = False) -> np.ndarray:
    """NaN where a cell does not fit. A time with no zone counts as UTC."""
    import pandas as pd

    times = pd.to_datetime(cells, format=form, dayfirst=day_first, utc=True, errors="coerce")
    seconds = (times.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    return np.where(seconds > _EARLIEST, seconds, np.nan)
