"""The limits on one file, all well above real logs. docs/reference/formats.md lists them.

The environment raises one, as in DING_EXT_MAX_COLUMNS=500000, and so reaches a job's other processes too.
"""

import os
from dataclasses import dataclass

from ding_ext.errors import DataError, SettingError


@dataclass(frozen=True)
class Limit:
    variable: str
    default: int

    @property
    def value(self) -> int:
        if (text := os.environ.get(self.variable)) is None:
            return self.default
        if not text.isdecimal() or not int(text):
            raise SettingError(f"{self.variable} must be a whole number of 1 or more, not {text!r}.")
        return int(text)

    def check(self, found: int, what: str, at_least: int = 0) -> None:
        """`what` is a sentence with {} for the limit."""
        if found > max(self.value, at_least):
            raise DataError(self.refusal(what, at_least))

    def refusal(self, what: str, at_least: int = 0) -> str:
        return f"{what.replace('{}', f'{max(self.value, at_least):,}')} If that is right, raise {self.variable}."


#: What a file may declare or unpack to, whatever its own size. A larger one may reach a multiple of its size.
BYTES = Limit("DING_EXT_MAX_BYTES", 1 << 30)
ARCHIVE_EXPANSION, ARRAY_EXPANSION = 300, 2000
#: HDF5's groups and arrays, and a pickle's values, each counted wherever it is used. A larger file may have more.
OBJECTS = Limit("DING_EXT_MAX_OBJECTS", 100_000)
FILES = Limit("DING_EXT_MAX_FILES", 1_000_000)
COLUMNS = Limit("DING_EXT_MAX_COLUMNS", 100_000)
#: Keys of a JSON table beyond those of its widest line.
SPARSE_KEYS = Limit("DING_EXT_MAX_SPARSE_KEYS", 1000)
DEPTH = Limit("DING_EXT_MAX_DEPTH", 16)
ARCHIVE_DEPTH = Limit("DING_EXT_MAX_ARCHIVE_DEPTH", 3)
#: The seconds for which a store or a database may send nothing.
WAIT = Limit("DING_EXT_MAX_WAIT", 120)
CONFIG_BYTES = Limit("DING_EXT_MAX_CONFIG_BYTES", 16 << 20)
CONFIG_VALUES = Limit("DING_EXT_MAX_CONFIG_VALUES", 100_000)
#: For one request to a server. docs/reference/serving.md lists them.
BODY_BYTES = Limit("DING_EXT_MAX_BODY_BYTES", 8 << 20)
BODY_WAIT = Limit("DING_EXT_MAX_BODY_WAIT", 30)
ROWS = Limit("DING_EXT_MAX_ROWS", 10_000)
ROW_BYTES = Limit("DING_EXT_MAX_ROW_BYTES", 1 << 20)
EPISODE_ROWS = Limit("DING_EXT_MAX_EPISODE_ROWS", 100)


def check_declared(declared: int, stored: int) -> None:
    """For the arrays of a whole file that takes up `stored` bytes."""
    BYTES.check(declared, "It declares over {} bytes, far more than the file can hold.", ARRAY_EXPANSION * stored)


def check_depth(depth: int, what: str) -> None:
    DEPTH.check(depth, f"{what} more than {{}} deep.")
