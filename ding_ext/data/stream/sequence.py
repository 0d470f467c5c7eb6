"""Which file a stream reads at each place."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_ext.data.order import derived_seed, permutation
from ding_ext.data.stream.decoding import FileTask
from ding_ext.errors import DataError, SettingError, warn
from ding_ext.settings import whole_number

if TYPE_CHECKING:
    from ding_ext.data.formats.paths import Paths

_file_order = lru_cache(4)(permutation)


class FileSequence:
    """The options of a FileStream, and its files as one sequence, pass after pass."""

    def __init__(
        self,
        files: Paths,
        read: Callable[[Path], Any] | None = None,
        *,
        seed: int = 0,
        epochs: int | None = None,
        group: int = 8,
        held_back: float = 0.25,
        workers: int = 2,
        make_transform: Callable[[], Callable[[Any], Any]] | None = None,
        read_augmented: Callable[[Path], Any] | None = None,
        augmented_first: bool = False,
        skip_bad_files: int = 0,
    ) -> None:
        from ding_ext.data.formats.files import listed

        for name, given in dict(read=read, make_transform=make_transform, read_augmented=read_augmented).items():
            if given is not None and not callable(given):
                raise SettingError(f"{name} must be a function, not a {type(given).__name__}.")
        if not 0 <= held_back < 1:
            raise SettingError(f"held_back must be at least 0 and below 1, not {held_back!r}.")
        self._files = listed(files)
        if not self._files:
            raise DataError(f"There are no files to stream in {files!r}.")
        self._read, self._read_augmented, self._make_transform = read, read_augmented, make_transform
        self._passes = [False] if read_augmented is None else [augmented_first, not augmented_first]
        self._epochs = None if epochs is None else whole_number("epochs", epochs)
        self._seed, self._held_back = whole_number("seed", seed, least=0), held_back
        self._group, self._workers = whole_number("group", group), whole_number("workers", workers, least=0)
        self._most_skipped = whole_number("skip_bad_files", skip_bad_files, least=0)
        #: Why each file was left out, of those that this process has come to.
        self.skipped: dict[str, str] = {}

    @property
    def _end(self) -> int:
        """The length of the sequence."""
        return sys.maxsize if self._epochs is None else self._epochs * len(self._passes) * len(self._files)

    def _epoch(self, place: int) -> int:
        return place // (len(self._passes) * len(self._files))

    def _task(self, place: int) -> FileTask:
        sweep, index = divmod(place, len(self._files))
        path = self._files[_file_order(len(self._files), self._seed, "files", sweep)[index]]
        return FileTask(path, self._passes[sweep % len(self._passes)], derived_seed(self._seed, place, 1))

    def _skip(self, path: str, fault: str) -> None:
        message = fault if path in fault else f"{path}: {fault}"
        if path in self.skipped:
            return
        if len(self.skipped) >= self._most_skipped:
            limit = f" That is one more bad file than the {self._most_skipped} that may be skipped."
            raise DataError(message + limit * bool(self._most_skipped))
        self.skipped[path] = fault
        warn(f"Skipping bad file {len(self.skipped)}. {message}")

    def _fingerprint(self) -> dict[str, str]:
        """Names and sizes: reading the content is what a stream cannot afford."""
        listing = repr([(path.name, os.path.getsize(path) if path.is_file() else 0) for path in self._files])
        order = {"seed": self._seed, "group": self._group, "held_back": self._held_back, "passes": self._passes}
        files = f"{len(self._files)} #{zlib.crc32(listing.encode(errors='replace')):08x}"
        return {"files": files, **{name: str(value) for name, value in order.items()}}
