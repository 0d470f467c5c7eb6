"""From one file to a table. This is what a worker runs."""

from __future__ import annotations

import random
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ding_ext.data.table import Table, table_of
from ding_ext.errors import OfflineWarning, SettingError, describe
from ding_ext.tree import map_tree

if TYPE_CHECKING:
    from ding_ext.data.dataset.views import ViewSpec


class FileTask(NamedTuple):
    path: Path
    augmented: bool
    seed: int


class Decoded(NamedTuple):
    table: Table | None
    #: Why the file is bad, if it is.
    fault: str | None
    #: The warnings that reading it gave.
    notes: list[str]


@dataclass(frozen=True)
class Decoder:
    read: Callable[[Any], Any] | None
    read_augmented: Callable[[Any], Any] | None
    make_transform: Callable[[], Callable[[Any], Any]] | None
    wanted: ViewSpec | None

    @cached_property
    def _transform(self) -> Callable[[Any], Any]:
        if self.make_transform is None:
            return lambda columns: columns
        try:
            return self.make_transform()
        except Exception as error:
            raise SettingError(
                f"make_transform takes no arguments and builds the transform. {describe(error)}"
            ) from error

    def __call__(self, task: FileTask, in_worker: bool) -> Decoded:
        """A worker seeds its global generators for each file. The training process leaves its own alone."""
        transform = self._transform
        read = self.read_augmented if task.augmented else self.read
        torch = sys.modules.get("torch")
        if in_worker:
            random.seed(task.seed)
            np.random.seed(task.seed)
            if torch is not None:
                torch.default_generator.manual_seed(task.seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OfflineWarning)
            try:
                table = self._table(transform, (read or _load)(task.path))
            except (SettingError, MemoryError, ImportError):  # no other file would fare better
                raise
            except Exception as error:
                return Decoded(None, describe(error), [])
        if in_worker and torch is None and "torch" in sys.modules and (read or self.make_transform):
            return self(task, in_worker)  # the user's code imported torch just now, and may have drawn from it unseeded
        return Decoded(table, None, [str(each.message) for each in caught if issubclass(each.category, UserWarning)])

    def _table(self, transform: Callable[[Any], Any], found: Any) -> Table:
        wanted = self.wanted
        if hasattr(found, "viewed"):  # an OfflineDataset, which knows its episodes
            if wanted is not None:
                if wanted.spec is None and (found.log.spec.has_text_or_gaps or found.log.spec.action.choices):
                    raise SettingError("A stream of tables with text or gaps needs a schema: use make_policy's cfg.")
                found = found.recoded(wanted.spec)
                wanted = replace(wanted, spec=None)
            if self.make_transform is None:
                return _table_of((found if wanted is None else found.viewed(wanted))[:])
            table = table_of(transform(map_tree(np.asarray, found[:])))
            if wanted is not None and wanted.needs_episodes:
                return table_of(found.with_rows(table).viewed(wanted)[:])
        else:
            table = table_of(transform(found))
        return table if wanted is None else wanted.of_table(table)


def _table_of(batch: dict[str, Any]) -> Table:
    """A dataset's observations are checked already, and keep their gaps and their precision."""
    obs: Table = {name: map_tree(np.asarray, batch.pop(name)) for name in ("obs", "next_obs") if name in batch}
    return {**obs, **table_of(batch)}


def _load(path: Any) -> Any:
    from ding_ext.data.formats.load import load_dataset

    return load_dataset(path)
