"""From what the user points at to a dataset."""

from __future__ import annotations

import errno
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ding_ext.cells.arrays import is_frame
from ding_ext.data.dataset.offline import OfflineDataset, whole
from ding_ext.data.episodes.boundaries import cut
from ding_ext.data.episodes.collector import Collector, Steps
from ding_ext.data.episodes.log import Log
from ding_ext.data.episodes.recoding import chained
from ding_ext.data.formats import folder
from ding_ext.data.formats.files import log_files
from ding_ext.data.formats.paths import Paths, absolute, located
from ding_ext.data.formats.readers import READERS, frame
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.table import Findings
from ding_ext.data.formats.sniff import HDF5, seems_to_be
from ding_ext.errors import DataError, OfflineError, SettingError, describe, warn
from ding_ext.settings import whole_number
from ding_ext.spec.spec import MASK

if TYPE_CHECKING:
    from pandas import DataFrame

Columns = Mapping[str, str | Sequence[str]]
#: Failures that say nothing about the file's content.
_OF_THE_MACHINE = (errno.EACCES, errno.ENOSPC, errno.EDQUOT, errno.EMFILE)


@dataclass(frozen=True)
class Loaded:
    dataset: OfflineDataset
    format: str
    notes: list[str]


def load_dataset(
    path: Paths | DataFrame,
    *,
    columns: Columns | None = None,
    time_limit: int | None = None,
    discrete: bool | None = None,
    subset: str | None = None,
    trust_pickle: bool = False,
    bandit: bool = False,
    query: str | None = None,
    ends: Literal["terminated", "truncated"] | None = None,
    literal: bool = False,
) -> OfflineDataset:
    """Read a file, a folder, a glob, a list of those, a DataFrame, or a dataset in Minari's local cache by its id.

    `columns` says which of a table's columns is which, as in `{"reward": "profit", "obs": ["x", "y"]}`.
    `time_limit` marks episodes of that many steps as truncated, for logs that flag them as done or not at all.
    `discrete` gives the kind of action where the stored type misleads. `subset` picks a robomimic split, or one
    policy of a multi-agent RLlib log. `trust_pickle` lets a pickle run its code, and HDF5 open other files.
    With `bandit`, each row is a
    decision of its own.

    Whatever had to be assumed is issued as a warning.
    """
    loaded = load(path, columns, time_limit, discrete, subset, trust_pickle, None, bandit, query, ends, literal)
    for note in loaded.notes:
        warn(note)
    if is_frame(path):
        return loaded.dataset
    mapped = {role: name if isinstance(name, str) else list(name) for role, name in (columns or {}).items()}
    origin = dict(path=absolute(path), columns=mapped, time_limit=time_limit, discrete=discrete, subset=subset)
    return whole(replace(loaded.dataset.log, origin={**origin, "bandit": bandit, "query": query}))


def load(
    path: Any,
    columns: Columns | None = None,
    time_limit: int | None = None,
    discrete: bool | None = None,
    subset: str | None = None,
    trust_pickle: bool = False,
    spool: Path | None = None,
    bandit: bool | None = False,
    query: str | None = None,
    ends: Any = None,
    literal: bool = False,
) -> Loaded:
    """With a folder to `spool` to, the columns are kept there and not in memory."""
    time_limit = None if time_limit is None else whole_number("time_limit", time_limit)
    if bandit and time_limit is not None:
        raise SettingError("In a bandit log each row is a decision of its own, so it has no time limit.")
    options = Options(columns or {}, trust_pickle, subset, query, in_blocks=spool is not None, bandit=bool(bandit))
    if is_frame(path):
        _require_choice_offered(options, None, "a DataFrame")
        collector = Collector(options.notes, discrete)
        with _blaming("The DataFrame", "a table"):
            collector.add_file("The DataFrame", frame.read(path, options), options.findings)
            log = _cut(collector.steps(), options, time_limit)
        return Loaded(whole(log), frame.NAME, list(dict.fromkeys(options.notes)))
    if len(set(given := [each.resolve() for each in located(path)])) < len(given):  # so that a split knows the copies
        reading = (columns, time_limit, discrete, subset, trust_pickle, spool, bandit, query, ends, literal)
        parts = {each: load(each, *reading) for each in set(given)}
        notes = list(dict.fromkeys(note for each in given for note in parts[each].notes))
        return Loaded(OfflineDataset.join([parts[each].dataset for each in given]), parts[given[0]].format, notes)
    logs: list[tuple[str, Log]] = []
    formats, maps_columns = [], False
    for reader, sources in itertools.groupby(log_files(path, spool), _reader_of):
        formats.append(folder.NAME if reader is None else reader.name)
        _require_choice_offered(options, reader, formats[-1])
        if reader is not None and reader.whole is not None:
            if bandit or time_limit is not None or discrete is not None:
                raise SettingError(f"A {reader.name} dataset says itself where episodes end, and what its actions are.")
            for source in sources:
                with _blaming(source.name, f"a {reader.name} dataset"):
                    logs.append((source.name, reader.whole(source, options)))
            maps_columns = True
            continue
        if reader is not None:
            place = None if spool is None else Path(tempfile.mkdtemp(dir=spool))
            own, maps_columns = replace(options, findings=Findings(), carried={}), maps_columns or reader.has_columns
            logs.append(_collected(reader, sources, own, Collector(options.notes, discrete, place), time_limit))
            continue
        for source in sources:
            with _blaming(source.name, folder.NAME):
                logs.append((source.name, folder.read(source.path, options.notes)))
    if not logs:
        raise DataError(f"There is no log in {', '.join(absolute(path)) or 'an empty list'}.")
    if set(formats) == {folder.NAME} and (columns or bandit or time_limit is not None or discrete is not None):
        raise SettingError("A converted dataset has its columns, time limit and kind of action fixed already.")
    if columns and not maps_columns:
        raise SettingError(f"The format {formats[0]} says itself what its columns are. Leave out columns= (--column).")
    dataset = whole(logs[0][1] if len(logs) == 1 else chained([log for _, log in logs], [name for name, _ in logs]))
    return Loaded(dataset, ", ".join(dict.fromkeys(formats)), list(dict.fromkeys(options.notes)))


def _require_choice_offered(options: Options, reader: Reader | None, kind: str) -> None:
    if options.subset is not None and not (reader and reader.has_subsets):
        raise SettingError(f"A subset is chosen from workbooks, robomimic and RLlib JSON files, not from {kind}.")
    if options.query is not None and not (reader and reader.has_queries):
        raise SettingError(f"A query is for a database, not for {kind}. Leave out query= (--query).")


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
            rows = collector.add_file(source.name, reader.read(source, options), options.findings)
        if not rows and not options.carried:
            options.notes.append(f"{source.name} has no rows.")
    name = f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
    with _blaming(name, reader.name):
        if reader.flush is not None:
            collector.add_file(name, reader.flush(options))
        return name, _cut(collector.steps(reader.untyped), options, time_limit)


def _cut(steps: Steps, options: Options, time_limit: int | None) -> Log:
    if (options.bandit or options.columns.keys() & {"cost", MASK}) and not options.findings.sources:
        raise SettingError("A cost, a mask and --bandit are for tables. This format says itself what its columns are.")
    return cut(options.findings.finish(steps, options.notes), options.notes, time_limit, "step" in options.columns)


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
