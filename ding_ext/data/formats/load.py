"""From what the user points at to a dataset."""

from __future__ import annotations

import errno
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_ext.cells.arrays import is_frame
from ding_ext.data.dataset.mixing import kept_columns
from ding_ext.data.dataset.offline import OfflineDataset, whole
from ding_ext.data.episodes.boundaries import cut
from ding_ext.data.episodes.collector import Collector
from ding_ext.data.episodes.limited import with_limits
from ding_ext.data.episodes.log import Log
from ding_ext.data.episodes.recoding import chained
from ding_ext.data.episodes.rows import Ends, Rows, Rules
from ding_ext.data.formats import folder, served
from ding_ext.data.formats.files import log_files
from ding_ext.data.formats.paths import Paths, absolute, located
from ding_ext.data.formats.readers import READERS, frame, nested
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.table import Findings
from ding_ext.data.formats.sniff import HDF5, seems_to_be
from ding_ext.errors import DataError, OfflineError, SettingError, describe, warn
from ding_ext.settings import Reading, reading_of
from ding_ext.spec.labels import listed
from ding_ext.spec.objective import LIMITED, Limit
from ding_ext.spec.spec import MASK

if TYPE_CHECKING:
    from pandas import DataFrame

Columns = Mapping[str, str | Sequence[str]]
#: If less of the reward than this is learned from, the user is warned.
_LEAST_REWARD_SHARE = 0.98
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
    ends: Ends | None = None,
    lagged: bool | None = None,
    literal: bool = False,
    limits: Mapping[str, float] | None = None,
    missing_reward: float | None = None,
    until: float | None = None,
) -> OfflineDataset:
    """Read a file, a folder, a glob, a list of those, a DataFrame, or a dataset in Minari's local cache by its id.

    `columns` says which of a table's columns is which, as in `{"reward": "profit", "obs": ["x", "y"]}`.
    `time_limit` marks episodes of that many steps as truncated, and `ends` says how they end where no flag does, or
    only `done`. With `lagged`, each row holds the action and the reward that led to it. With `bandit`, each row is a
    decision of its own. `discrete` gives the kind of action where the stored type misleads. `subset` picks a
    workbook's sheet, a robomimic split, or one policy of a multi-agent RLlib log, and `query` a database's rows.
    `literal` takes usual names and flags at their word. `trust_pickle` lets a pickle run its code, and HDF5 open other
    files. `limits` gives columns the most that their mean a step may be, as in `{"too_hot": 0.01}`.

    In a served log, a decision with no outcome is left out, or gets `missing_reward`. `until` reads one as it stood
    at that time, in seconds since 1970.

    Whatever had to be assumed is issued as a warning.
    """
    mapped = {role: name if isinstance(name, str) else list(name) for role, name in (columns or {}).items()}
    reading: dict[str, Any] = dict(
        columns=mapped, time_limit=time_limit, discrete=discrete, subset=subset, bandit=bandit
    )
    reading.update(query=query, ends=ends, lagged=lagged, literal=literal)
    reading.update({"limits": reading_of({"limits": limits}).limits} if limits else {})
    until = until if until is not None or is_frame(path) else served.present_time(path)  # for `origin`
    of_served = {"missing_reward": missing_reward, "until": until}
    reading.update({name: value for name, value in of_served.items() if value is not None})
    loaded = load(path, trust_pickle=trust_pickle, **reading)
    for note in loaded.notes:
        warn(note)
    if is_frame(path):
        return loaded.dataset
    return whole(replace(loaded.dataset.log, origin={"path": absolute(path), **reading}))


def load(path: Any, *, trust_pickle: bool = False, spool: Path | None = None, **given: Any) -> Loaded:
    """`given` has the settings of `Reading`. With a folder to `spool` to, the columns are kept there."""
    reading = reading_of(given)
    if reading.bandit and (reading.time_limit is not None or reading.ends is not None):
        raise SettingError("In a bandit log each row is a decision of its own, so it has no time limit or open end.")
    if not is_frame(path) and len(set(paths := [each.resolve() for each in located(path)])) < len(paths):
        parts = {each: load(each, trust_pickle=trust_pickle, spool=spool, **given) for each in set(paths)}
        notes = list(dict.fromkeys(note for each in paths for note in parts[each].notes))
        joined = OfflineDataset.join([parts[each].dataset for each in paths])  # so that a split knows the copies
        return Loaded(joined, parts[paths[0]].format, notes)
    loader = _Loader(reading, trust_pickle, spool)
    while True:
        with suppress(_Stale):
            return loader.load(path)


class _Stale(Exception):
    """A late block has shown that earlier ones must be read in another way."""


class _Loader:
    def __init__(self, reading: Reading, trust_pickle: bool, spool: Path | None) -> None:
        self._reading, self._spool = reading, spool
        chosen = reading.model_dump(include={"columns", "subset", "query", "bandit", "literal"})
        chosen["limited"] = tuple(reading.limits)
        chosen.update(until=reading.until, missing_reward=reading.missing_reward)
        self._options = Options(**chosen, trust_pickle=trust_pickle, in_blocks=spool is not None)
        #: For each run of files of one format, what an earlier attempt has found.
        self._found: dict[int, Findings] = {}

    def load(self, path: Any) -> Loaded:
        self._options.notes.clear()
        logs, formats = ([self._frame(path)], [frame.NAME]) if is_frame(path) else self._files(path)
        of_served = (each.limits for each in self._found.values() if each.limits)
        if limits := self._reading.limits or next(of_served, {}):
            logs = [(name, self._limited(name, log, limits)) for name, log in logs]
        if self._reading.missing_reward is not None and served.NAME not in formats:
            raise SettingError("A missing reward is for a served log. Leave out missing_reward= (--missing-reward).")
        notes = self._options.notes
        log = logs[0][1] if len(logs) == 1 else _chained(logs, notes)
        if folder.NAME not in formats and (share := log.reward_share) < _LEAST_REWARD_SHARE:
            notes.append(
                f"{1 - share:.1%} of the logged reward reaches no transition, as a truncated episode's last row has no "
                "next observation. Log that, or if nothing follows those ends, pass --ends terminated."
            )
        return Loaded(whole(log), ", ".join(dict.fromkeys(formats)), list(dict.fromkeys(notes)))

    def _limited(self, name: str, log: Log, limits: Mapping[str, float]) -> Log:
        with blaming(name, "a log"):
            return with_limits(log, limits, self._options.notes)

    def _frame(self, table: Any) -> tuple[str, Log]:
        _require_choice_offered(self._options, None, "a DataFrame")
        reader = Reader("a table", bool, lambda _, options: frame.read(table, options))
        return self._collected(reader, [LogFile(Path(), "The DataFrame")], 0)

    def _files(self, path: Any) -> tuple[list[tuple[str, Log]], list[str]]:
        reading, logs, formats, maps_columns = self._reading, list[tuple[str, Log]](), list[str](), False
        is_cut = reading.bandit or any(
            each is not None for each in (reading.time_limit, reading.discrete, reading.ends, reading.lagged)
        )
        for reader, sources in itertools.groupby(log_files(path, self._spool), _reader_of):
            formats.append(folder.NAME if reader is None else reader.name)
            _require_choice_offered(self._options, reader, formats[-1])
            maps_columns |= reader is not None and reader.has_columns
            if reader is not None and reader.whole is None:
                logs.append(self._collected(reader, sources, len(formats)))
                continue
            if reader is not None and is_cut:
                raise SettingError(f"A {reader.name} dataset says itself where episodes end, and what its actions are.")
            for source in sources:
                with blaming(source.name, folder.NAME if reader is None else f"a {reader.name} dataset"):
                    read = _converted if reader is None or reader.whole is None else reader.whole
                    logs.append((source.name, read(source, self._options)))
        if not logs:
            raise DataError(f"There is no log in {', '.join(absolute(path)) or 'an empty list'}.")
        if set(formats) == {folder.NAME} and (reading.columns or is_cut):
            raise SettingError(
                "A converted dataset has its columns, ends and kind of action fixed already. Convert the log again."
            )
        if reading.columns and not maps_columns:
            raise SettingError(
                f"The format {formats[0]} says itself what its columns are. Leave out columns= (--column)."
            )
        return logs, formats

    def _collected(self, reader: Reader, sources: Iterable[LogFile], number: int) -> tuple[str, Log]:
        found = self._found[number] = self._found.get(number, Findings()).again()
        options, names = replace(self._options, findings=found, carried={}), []
        spool = None if self._spool is None else Path(tempfile.mkdtemp(dir=self._spool))
        collector = Collector(options.notes, self._reading.discrete, spool)
        for source in sources:
            names.append(source.name)
            found.partition = nested.partition_of(source.name)
            with blaming(source.name, reader.name):
                # Stale blocks are still read to the end, so that one more attempt is enough.
                pieces = (piece for piece in reader.read(source, options) if not found.stale)
                rows = collector.add_file(source.name, pieces, found)
            if not rows and not options.carried:
                options.notes.append(f"{source.name} has no rows.")
        if found.stale:
            raise _Stale
        name = f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
        with blaming(name, reader.name):
            if reader.flush is not None:
                collector.add_file(name, reader.flush(options))
            return name, self._cut(collector.rows(reader.untyped), options)

    def _cut(self, rows: Rows, options: Options) -> Log:
        reading, found = self._reading, options.findings
        if (options.bandit or options.columns.keys() & {"cost", MASK}) and not found.sources:
            raise SettingError(
                "A cost, a mask and --bandit are for tables. This format says itself what its columns are."
            )
        if not (reading.literal or found.is_recorded):
            found.require_no_rivals(options.columns, options.bandit, options.notes)
        found.finish(rows, options.notes)
        if LIMITED in found.sources and LIMITED in rows.columns:
            limits = itertools.starmap(Limit, (reading.limits or found.limits).items())
            rows.spec = rows.spec.with_objective(limits=tuple(limits))
        names = {role: found.name(role) for role in found.sources}
        said = reading.model_dump(include={"time_limit", "ends", "lagged", "literal", "bandit"})
        rules = Rules(**said, from_files=not found.is_recorded, names=names, mapped=options.columns)
        log = cut(rows, rules, options.notes)
        times = None if log.times is None else log.times + found.step_origin
        spec = replace(log.spec, history=found.history(rows, log) if log.spec.table and not options.bandit else None)
        return replace(log, roles=found.roles(rows), times=times, spec=spec)


def _chained(named: Sequence[tuple[str, Log]], notes: list[str]) -> Log:
    """Logs of different formats. A further column that only some have is left out."""
    names, logs = zip(*named, strict=True)
    kept = kept_columns([log.columns for log in logs])
    if left_out := sorted({name for log, own in zip(logs, kept, strict=True) for name in log.columns.keys() - own}):
        notes.append(f"Column {listed(left_out)} is left out, as not all of the logs have it.")
    pairs = zip(logs, kept, strict=True)
    return chained([replace(log, columns={name: log.columns[name] for name in own}) for log, own in pairs], names)


def _converted(source: LogFile, options: Options) -> Log:
    return folder.read(source.path, options.notes)


def _require_choice_offered(options: Options, reader: Reader | None, kind: str) -> None:
    if options.subset is not None and not (reader and reader.has_subsets):
        raise SettingError(f"A subset is chosen from workbooks, robomimic and RLlib JSON files, not from {kind}.")
    if options.query is not None and not (reader and reader.has_queries):
        raise SettingError(f"A query is for a database, not for {kind}. Leave out query= (--query).")


def _reader_of(source: LogFile) -> Reader | None:
    """None for our own format, which is mapped and not read."""
    if folder.is_ours(source.path):
        return None
    with blaming(source.name, "HDF5" if source.head.startswith(HDF5) else "a log"):
        reader = next((each for each in READERS if each.matches(source)), None)
    if reader is None:
        raise DataError(f"{source.name} is not a log: it seems to be {seems_to_be(source.head)}.")
    return reader


@contextmanager
def blaming(name: str, kind: str) -> Iterator[None]:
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
