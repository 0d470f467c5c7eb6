"""What a reader is given, and what it is."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py

from ding_ext.data.episodes.log import Log
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.addresses import Address
from ding_ext.data.formats.readers.table import Findings

HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class LogFile:
    """A file, already fetched and unpacked; a folder that is one dataset; or a database on a server."""

    path: Path
    #: As the user knows it, such as `logs.zip/day1.csv`.
    name: str
    #: The size of the archive that it came out of.
    packed_size: int | None = None
    #: With this, `path` is the null device.
    database: Address | None = None

    @property
    def stored_size(self) -> int:
        """What it took up as the user gave it, which the limits go by."""
        return min(size := self.path.stat().st_size, self.packed_size or size)

    @cached_property
    def head(self) -> bytes:
        if self.path.is_dir():
            return b""
        with self.path.open("rb") as file:
            return file.read(HEAD_BYTES)

    @cached_property
    def zip_names(self) -> list[str]:
        """The members of a zip file; none for a damaged one, or any other file."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                return archive.namelist() if self.head.startswith(b"PK") else []
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
            return []

    @cached_property
    def hdf5_keys(self) -> frozenset[str]:
        """The names at the top of an HDF5 file; none for any other."""
        if not (self.path.is_file() and h5py.is_hdf5(self.path)):
            return frozenset()
        with h5py.File(self.path, "r") as file:
            return frozenset(file)


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    trust_pickle: bool = False
    #: A workbook's sheet, a robomimic split, or one policy of an RLlib multi-agent log.
    subset: str | None = None
    #: A database's table, or a SELECT statement.
    query: str | None = None
    #: Whether to keep pieces small. Otherwise a reader may yield a whole file at once, which saves a copy.
    in_blocks: bool = False
    #: Readers add here what the user should know.
    notes: list[str] = field(default_factory=list)
    #: Whether each row is a decision of its own.
    bandit: bool = False
    #: Whether the usual names count whatever else the table holds.
    literal: bool = False
    #: The columns that have limits.
    limited: tuple[str, ...] = ()
    #: For a served log: the time at which to read it, and the reward of a decision with no outcome.
    until: float | None = None
    missing_reward: float | None = None
    findings: Findings = field(default_factory=Findings)
    #: What a reader carries from one file to the next.
    carried: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reader:
    name: str
    matches: Callable[[LogFile], bool]
    read: Callable[[LogFile, Options], Iterator[Piece]]
    has_subsets: bool = False
    has_queries: bool = False
    #: Text has no types, so its actions come as floats, and are discrete if all of them are whole numbers.
    untyped: bool = False
    #: Whether `columns` means anything to it.
    has_columns: bool = True
    #: Gives the pieces that it has held back, after the last file.
    flush: Callable[[Options], Iterator[Piece]] | None = None
    #: In place of `read`, for a format whose columns stay on disk.
    whole: Callable[[LogFile, Options], Log] | None = None
