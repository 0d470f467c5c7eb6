"""From what the user points at to a dataset."""

from __future__ import annotations

import errno
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ding_ext.data.dataset.offline import OfflineDataset, whole
from ding_ext.data.episodes.boundaries import cut
from ding_ext.data.episodes.collector import Collector
from ding_ext.data.episodes.log import Log
from ding_ext.data.formats import folder
from ding_ext.data.formats.files import log_files
from ding_ext.data.formats.paths import Paths, absolute
from ding_ext.data.formats.readers import READERS
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.sniff import HDF5, seems_to_be
from ding_ext.data.table import layout, require_same_layout
from ding_ext.errors import DataError, OfflineError, SettingError, describe, warn
from ding_ext.settings import whole_number

Columns = Mapping[str, str | Sequence[str]]
#: Failures that say nothing about the file's content.
_OF_THE_MACHINE = (errno.EACCES, errno.ENOSPC, errno.EDQUOT, errno.EMFILE)


@dataclass(frozen=True)
class Loaded:
    dataset: OfflineDataset
    format: str
    notes: list[str]


def load_dataset(
    path: Paths,
    *,
    columns: Columns | None = None,
    time_limit: int | None = None,
    discrete: bool | None = None,
    subset: str | None = None,
    trust_pickle: bool = False,
) -> OfflineDataset:
    """Read a file, a folder, a glob, a list of those, or a dataset in Minari's local cache by its id.

    `columns` says which of a table's columns is which, as in `{"reward": "profit", "obs": ["x", "y"]}`.
    `time_limit` marks episodes of that many steps as truncated, for logs that flag them as done or not at all.
    `discrete` gives the kind of action where the stored type misleads. `subset` picks a robomimic split, or one
    policy of a multi-agent RLlib log. `trust_pickle` lets a pickle run its code.

    Whatever had to be assumed is issued as a warning.
    """
    loaded = load(path, columns, time_limit, discrete, subset, trust_pickle)
    for note in loaded.notes:
        warn(note)
    mapped = {role: name if isinstance(name, str) else list(name) for role, name in (columns or {}).items()}
    origin = dict(path=absolute(path), columns=mapped, time_limit=time_limit, discrete=discrete, subset=subset)
    return whole(replace(loaded.dataset._log, origin=origin))


def load(
    path: Paths,
    columns: Columns | None = None,
    time_limit: int | None = None,
    discrete: bool | None = None,
    subset: str | None = None,
    trust_pickle: bool = False,
    spool: Path | None = None,
) -> Loaded:
    """With a folder to `spool` to, the columns are kept there and not in memory."""
    time_limit = None if time_limit is None else whole_number("time_limit", time_limit)
    options = Options(columns or {}, trust_pickle, subset, in_blocks=spool is not None)
    logs: list[tuple[str, Log]] = []
    formats = []
    for reader, sources in itertools.groupby(log_files(path, spool), _reader_of):
        formats.append(folder.NAME if reader is None else reader.name)
        if subset is not None and not (reader and reader.has_subsets):
            raise SettingError(f"A subset is chosen from robomimic and RLlib JSON files, not from {formats[-1]}.")
        if reader is not None:
            place = None if spool is None else Path(tempfile.mkdtemp(dir=spool))
            logs.append(_collected(reader, sources, options, Collector(options.notes, discrete, place), time_limit))
            continue
        if columns or time_limit is not None or discrete is not None:
            raise SettingError("A converted dataset has its columns, time limit and kind of action fixed already.")
        for source in sources:
            with _blaming(source.name, folder.NAME):
                logs.append((source.name, folder.read(source.path, options.notes)))
    if not logs:
        raise DataError(f"There is no log in {path}.")
    for name, log in logs:
        require_same_layout(layout(logs[0][1].columns), layout(log.columns), logs[0][0], name)
    dataset = whole(logs[0][1] if len(logs) == 1 else Log.chain([log for _, log in logs]))
    return Loaded(dataset, ", ".join(dict.fromkeys(formats)), list(dict.fromkeys(options.notes)))


def _reader_of(source: LogFile) -> Reader | None:
    """None for our own format, which is mapped and not read."""
    if folder.is_ours(source.path):
        return None
    with _blaming(source.name, "HDF5" if source.head.startswith(HDF5) else "a log"):
        reader = next((each for each in READERS if each.matches(source)), None)
    if reader is None:
        raise DataError(f"{source.name} is not a log: it seems to be {seems_to_be(source.head)}.")
    return reader


def _collected(
    reader: Reader, sources: Iterable[LogFile], options: Options, collector: Collector, time_limit: int | None
) -> tuple[str, Log]:
    names = []
    for source in sources:
        names.append(source.name)
        with _blaming(source.name, reader.name):
            collector.add_file(source.name, reader.read(source, options))
    name = f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
    with _blaming(name, reader.name):
        return name, cut(collector.steps(reader.untyped), options.notes, time_limit)


@contextmanager
def _blaming(name: str, kind: str) -> Iterator[None]:
    """Name the file. Its format's library may raise anything at a damaged one."""
    try:
        yield
    except OfflineError as error:
        raise type(error)(f"{name}: {error}") from None
    except MemoryError:
        raise DataError(f"{name} does not fit in memory. `ding-ext convert` makes a dataset that need not.") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _OF_THE_MACHINE:
            raise
        cause = " ".join(describe(error).split())[:300]
        raise DataError(f"{name} seems to be {kind}, but is cut off or damaged ({cause}).") from error
