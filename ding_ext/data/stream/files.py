"""The stream that users describe."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ding_ext.data.stream.mixing import Mixer
from ding_ext.data.stream.reading import Reading
from ding_ext.data.stream.sequence import FileSequence
from ding_ext.data.table import Table, as_given
from ding_ext.errors import DataError


class FileStream(FileSequence):
    """Logs too many to load: a list of files, a folder or a glob.

    `read(path)` runs in one of `workers` processes, and returns a mapping of equally long arrays, an
    `OfflineDataset` or a list of rows; by default it is `load_dataset`. With no workers it runs in this process.
    `make_transform()` is called once in each worker, and returns a function from a file's columns to new ones. With
    `read_augmented`, an epoch is two passes, the augmented one last unless `augmented_first`.

    Files are shuffled for each pass, and their rows `group` files at a time, of which the share `held_back` waits to
    mix with the next group. It ends after `epochs`, or with None never. Up to `skip_bad_files` files that cannot be
    read are left out and listed in `skipped`; one more is an error.
    """

    def __repr__(self) -> str:
        return f"FileStream({len(self._files):,} files)"

    def __iter__(self) -> Iterator[Any]:
        """The shuffled rows from the start, a buffer at a time."""
        with closing(Reading(self)) as reading:
            yield from map(as_given, self._tables(None, reading))

    def _tables(self, rows: int | None, reading: Reading) -> Iterator[Table]:
        mixer = Mixer(self, lambda place: reading(place, 1))
        if not mixer.fill(1):
            raise DataError("The stream's files give no rows.")
        while rows is None and mixer.fill(1):
            yield mixer.take(mixer.ready)
        while rows is not None and (count := mixer.fill(rows + 2)):
            yield mixer.take(rows if count == rows + 2 else count)  # no last batch of one row

    def _once(self) -> FileStream:
        """One plain pass."""
        stream = copy.copy(self)
        stream._epochs, stream._passes = 1, [False]
        return stream
