"""From what the user points at to a dataset."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ding_ext.data.collector import Collector
from ding_ext.data.dataset import OfflineDataset, whole
from ding_ext.data.episodes import cut
from ding_ext.data.readers import READERS
from ding_ext.data.readers.base import LogFile, Options
from ding_ext.errors import DataError, warn

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Loaded:
    dataset: OfflineDataset
    format: str
    notes: list[str]


def load_dataset(
    path: Paths,
    *,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    time_limit: int | None = None,
    discrete: bool | None = None,
    subset: str | None = None,
    trust_pickle: bool = False,
) -> OfflineDataset:
    """Read a log."""
    loaded = load(path, Options(columns or {}, trust_pickle, subset), time_limit, discrete)
    for note in loaded.notes:
        warn(note)
    return loaded.dataset


def load(path: Paths, options: Options, time_limit: int | None = None, discrete: bool | None = None) -> Loaded:
    source = LogFile(Path(path if isinstance(path, str | os.PathLike) else path[0]), str(path))
    reader = next((each for each in READERS if each.matches(source)), None)
    if reader is None:
        raise DataError(f"{source.name} is in no format that is known.")
    collector = Collector(options.notes, discrete)
    collector.add_file(source.name, reader.read(source, options))
    return Loaded(whole(cut(collector.steps(), options.notes, time_limit)), reader.name, options.notes)
