"""A time stamp, which the model gets as the time of day and the weekday. The date itself would never recur."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ding_ext.cells import spelling, times
from ding_ext.errors import DataError
from ding_ext.spec.features.base import Encoder, Feature

if TYPE_CHECKING:
    from torch import Tensor

_DAY = 86_400
#: Sines and cosines of 1 to this many cycles a day. The higher ones let a policy change sharply at an hour.
_HARMONICS = 4
#: A text that begins with a whole date, such as 2025-12-31, 31.12.2025, 31 Dec 2025 or Dec 31, 2025.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"(?i)^((19|20)\d\d[-/.]\d\d?[-/.]\d\d?|(\d\d?[-/.]\d\d?[-/.]|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )(19|20)\d\d)"
    r"($|[T ,]+\d\d?:\d\d)"
)
_NO_DATE = r"^\s*\d\d?:"
_ZONE = r"(?i)(:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?(?:Z|UTC|[A-Z]{2,3}T|[-+]\d\d(?::?\d\d)?)$"


@dataclass(frozen=True)
class Time(Feature):
    """A log stores it as seconds since 1970 by the local clock: 09:00+02:00 is nine o'clock."""

    kind = "time"
    holds = "times"
    standardised = False
    precise = True
    limit = 1e11  # the year 5138, or 1973 in milliseconds
    expects = "A time is a date, a timestamp, or seconds since 1970."

    #: How the log wrote dates such as 01/02/2025, if it showed that.
    day_first: bool | None = None

    @staticmethod
    def claims(texts: pa.Array) -> bool:
        """Whether most of the first texts begin with a date. A stray word among those is then refused."""
        first = spelling.trimmed(texts.filter(~spelling.is_gap(texts))[:100])
        return 2 * (pc.sum(pc.match_substring_regex(first, _DATE)).as_py() or 0) > len(first)

    @classmethod
    def recognise(cls, name: str, cells: pa.Array) -> Feature | None:
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return cls(name)
        if not spelling.is_text(cells.type) or not cls.claims(cells):
            return None
        dates = times.Dates()
        dates.seconds(name, _without_zone(cells.filter(~spelling.is_gap(cells))))
        return cls(name, day_first=dates.day_first)

    @classmethod
    def encoder(cls, features: Sequence[Feature]) -> Encoder:
        import torch

        def time_of_day_and_weekday(values: Tensor) -> Tensor:
            known = ~values.isnan()
            seconds = values.double().masked_fill(~known, 0).long()[..., None]
            cycles = torch.arange(1, _HARMONICS + 1, device=values.device)
            angles = (seconds * cycles % _DAY).float() * (2 * math.pi / _DAY)
            day_start = seconds % (7 * _DAY) - seconds % _DAY
            weekday = day_start == torch.arange(7, device=values.device) * _DAY
            inputs = torch.cat([angles.sin(), angles.cos(), weekday.float()], -1)
            return (inputs * known[..., None].float()).flatten(-2)

        return time_of_day_and_weekday

    def read(self, cells: pa.Array) -> np.ndarray:
        if not (pa.types.is_temporal(cells.type) or spelling.is_text(cells.type)):
            return super().read(cells).astype(np.float64)  # seconds already
        known = ~spelling.is_gap(cells)
        cells, seconds = cells.filter(known), np.full(len(known), np.nan)
        is_text = spelling.is_text(cells.type)
        if pa.types.is_time(cells.type) or (is_text and pc.any(pc.match_substring_regex(cells, _NO_DATE)).as_py()):
            raise DataError(f"Column {self.name} has a time of day with no date. {self.expects}")
        if not is_text:
            seconds[known] = times.typed_seconds(pc.local_timestamp(cells) if getattr(cells.type, "tz", "") else cells)
        elif known.any():
            seconds[known] = times.Dates(self.day_first).seconds(self.name, _without_zone(cells))
        return seconds

    def cells_of(self, values: np.ndarray) -> np.ndarray:
        return (values * 1000).astype("datetime64[ms]")

    def coarse(self, values: np.ndarray) -> np.ndarray:
        """The hour of the week."""
        return values % (7 * _DAY) // 3600 * 3600

    def examples(self, near_mean: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return super().examples(random.uniform(1e9, 2e9, near_mean.shape), random)

    def joined(self, other: Feature) -> Feature:
        """Logs that write their dates differently leave it open."""
        joined: Any = super().joined(other)
        return (
            joined if isinstance(other, Time) and other.day_first == self.day_first else replace(joined, day_first=None)
        )

    def describe(self) -> str:
        return f"{super().describe()}: its time of day and its weekday"

    def describe_input(self) -> dict[str, Any]:
        return {**super().describe_input(), "unit": "seconds since 1970, by the local clock"}


def _without_zone(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(spelling.trimmed(texts), _ZONE, r"\1")
