"""What is kept of the rows that trained a policy: their hashes, and their `Reference`.

Both are noted while it trains, stored with its checkpoints, and worked out for older runs.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ding_ext.algorithms.adapter import Adapter, adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.trained_rows import TrainedRows
from ding_ext.errors import DataError, OfflineError, describe, warn
from ding_ext.models.reference import Reference
from ding_ext.modules import SOLE
from ding_ext.run import layout
from ding_ext.run.checkpoint import OURS, Checkpoint, modules_in, read
from ding_ext.settings import lookup, source_of
from ding_ext.spec.spec import Spec, from_json

_KEY, _REFERENCE = "trained_on", "reference"
#: None stands for rows that cannot be seen, such as a stream's.
Datasets = Sequence[OfflineDataset | None]


class _History:
    """Nothing is hashed until it is asked for, so that a script which never saves or loads pays nothing."""

    def __init__(self, earlier: Callable[[], TrainedRows | None] | None = None) -> None:
        self._earlier = earlier
        self._rows: TrainedRows | None = None
        self._complete = True
        self._pending: tuple[Datasets, Spec | None] = [], None

    def add(self, datasets: Datasets, spec: Spec | None) -> None:
        if self._pending[0] and list(self._pending[0]) != list(datasets):  # or a loop would keep every dataset alive
            self.rows()
        self._pending = datasets, spec

    def rows(self) -> TrainedRows | None:
        rows = self._rows
        if self._earlier is not None:
            rows, self._earlier = self._earlier(), None
            self._complete = rows is not None and rows.complete
        (datasets, spec), self._pending = self._pending, ([], None)
        for dataset in datasets:
            try:
                rows = rows if dataset is None else (rows or TrainedRows(spec or dataset.log.spec)).including(dataset)
            except DataError:  # it cannot be put in the earlier logs' terms
                dataset = None
            self._complete &= dataset is not None
        self._rows = rows and replace(rows, complete=self._complete)
        return self._rows


class _LazyReference:
    """Fitted to the latest datasets when it is asked for. It keeps the ranges of earlier ones."""

    def __init__(self, earlier: Callable[[], Reference | None] | None = None) -> None:
        self._earlier = earlier
        self._found: Reference | None = None
        self._pending: tuple[Datasets, Spec | None, bool] = [], None, False

    def add(self, datasets: Datasets, spec: Spec | None, only_clones: bool) -> None:
        if self._pending[0] and list(self._pending[0]) != list(datasets):
            self.get()
        self._pending = datasets, spec, only_clones

    def get(self) -> Reference | None:
        if self._earlier is not None:
            self._found, self._earlier = self._earlier(), None
        pending, self._pending = self._pending, ([], None, False)
        if pending[0]:
            self._found = _fitted(*pending, self._found)
        return self._found


def _fitted(datasets: Datasets, spec: Spec | None, only_clones: bool, earlier: Reference | None) -> Reference | None:
    """A policy that clones needs no second clone. One that has learned from unseen rows, as online, may rightly have
    left the log behind, and gets none either.
    """
    try:
        seen = [each.recoded(spec) for each in datasets if each is not None and len(each)]
    except DataError:
        seen = []
    if not seen:
        return earlier and replace(earlier, clone=[])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, of constant and missing features
            found = Reference.fit(seen, with_clone=not only_clones and len(seen) == len(datasets))
    except ValueError as error:  # it must not cost the checkpoint
        warn(f"The log's ranges and clone cannot be had ({describe(error)}), so `decide` will go by its scaling.")
        return None
    return found if earlier is None else replace(found, ranges=found.ranges.joined(earlier.ranges))


_REFERENCES: WeakKeyDictionary[Adapter, _LazyReference] = WeakKeyDictionary()
_HISTORIES: WeakKeyDictionary[Adapter, _History] = WeakKeyDictionary()


def note_training(algorithm: Algorithm, datasets: Datasets, spec: Spec | None) -> None:
    _HISTORIES.setdefault(adapter_of(algorithm), _History()).add(datasets, spec)
    _REFERENCES.setdefault(adapter_of(algorithm), _LazyReference()).add(
        datasets, spec, adapter_of(algorithm).only_clones
    )


def note_weights(algorithm: Algorithm, saved: dict[str, Any], path: Path) -> Callable[[], TrainedRows | None]:
    """The policy has taken the weights in that file. Return a function that finds their rows."""
    kept = {name: saved[name] for name in (_KEY, "config", "module") if name in saved}
    find = partial(trained_rows, kept, path.absolute())
    _HISTORIES[adapter_of(algorithm)] = _History(find)
    _REFERENCES[adapter_of(algorithm)] = _LazyReference(partial(_stored_reference, saved.get(_REFERENCE), path))
    return find


def note_resuming(algorithm: Algorithm, saved: dict[str, Any], path: Path) -> None:
    """An older run's log need not be read again, as its fetcher has it."""
    if _KEY in saved:
        note_weights(algorithm, saved, path)
    elif lookup(saved, "config.offline.init_from"):
        _HISTORIES[adapter_of(algorithm)] = _History(partial(_inherited, {"config": saved["config"]}, ()))


def rows_of_policy(algorithm: Algorithm) -> TrainedRows | None:
    history = _HISTORIES.get(adapter_of(algorithm))
    return None if history is None else history.rows()


def reference_of_policy(algorithm: Algorithm) -> Reference | None:
    known = _REFERENCES.get(adapter_of(algorithm))
    return None if known is None else known.get()


def reference_finder(algorithm: Algorithm, saved: dict[str, Any], path: Path) -> Callable[[], Reference | None]:
    """For a checkpoint's policy. An older one holds no reference, so its run's log is read again if it is unchanged."""
    if _REFERENCE in saved:
        return partial(_stored_reference, saved[_REFERENCE], path)
    kept = {name: saved[name] for name in ("config", "module", "scaler")}
    return partial(_refitted_reference, kept, path.absolute().parent.parent, adapter_of(algorithm).only_clones)


def _stored_reference(state: dict[str, Any] | None, path: Path) -> Reference | None:
    try:
        return None if state is None else Reference.from_state(state)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise layout.DamagedFile(f"{path} is damaged: its {_REFERENCE} cannot be read.") from None


def _refitted_reference(saved: dict[str, Any], run: Path, only_clones: bool) -> Reference | None:
    schema = saved["scaler"]["schema"]
    return _fitted(_read_again(saved, run), from_json(schema) if schema else None, only_clones, None)


def with_trained_rows(checkpoint: Checkpoint, algorithms: Mapping[str, Algorithm]) -> Checkpoint:
    """Add them to each module's part, in place. A snapshot lacks them, as evaluators are sent many."""
    for module, saved in modules_in(checkpoint[OURS]).items():
        rows = rows_of_policy(algorithms[module])
        saved[_KEY] = rows and rows.state()
        reference = reference_of_policy(algorithms[module])
        saved[_REFERENCE] = reference and reference.state()
    return checkpoint


def trained_rows(saved: dict[str, Any], run: Path, later: tuple[Path, ...] = ()) -> TrainedRows | None:
    """Return the rows that trained a module, from what `restored` gives and the run's folder or checkpoint file.

    An older checkpoint has no hashes, so its run's log is read again. `later` has the runs that started from this one.
    """
    if _KEY in saved:
        try:
            return saved[_KEY] and TrainedRows.from_state(saved[_KEY])
        except (KeyError, TypeError, ValueError, AttributeError):
            raise layout.DamagedFile(f"The checkpoint in {run} is damaged: {_KEY} cannot be read.") from None
    folder = (run if run.is_dir() else run.parent.parent).resolve()
    if folder in later:
        return None
    has_source = lookup(saved, "config.offline.init_from")
    history = _History(partial(_inherited, saved, (*later, folder)) if has_source else None)
    schema = lookup(saved, "config.policy.schema")
    history.add(_read_again(saved, folder), from_json(schema) if schema else None)
    return history.rows()


def _inherited(saved: dict[str, Any], later: tuple[Path, ...]) -> TrainedRows | None:
    try:
        path = layout.locate(*source_of(saved["config"]["offline"]["init_from"]))
        modules = modules_in(read(path)[OURS])
        module = saved.get("module", SOLE) if len(modules) > 1 else next(iter(modules))
        return trained_rows({**modules[module], "module": module}, path, later)
    except (OfflineError, OSError, KeyError):
        return None


def _read_again(saved: dict[str, Any], run: Path) -> Datasets:
    """Only from local files that have not changed."""
    from ding_ext.run.logs import RunLogs  # the readers are slow to import

    module = saved.get("module", SOLE)
    online = [None] if lookup(saved, "config.offline.online_steps") else []
    try:
        described = layout.described(run)
        held, size = described.held_out.get(module), described.training.get(module, layout.TrainingSummary())
        given = lookup(saved, "config.policy.collect.data_path", default=[])
        given = [given] if isinstance(given, str) else given
        paths = [path for each in (held, *held.others) for path in each.load.path] if held else given
        if not paths or size.transitions is None or any("://" in path for path in paths):
            return [None]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # training has said the same
            data = RunLogs(trust_pickle=False, paths=() if held else paths).of(run, module)
    except (OfflineError, OSError):
        return [None]
    if data.whole is None:  # nothing was held out, or else another log, which says nothing of the training rows
        return [None if held or len(data.episodes) != size.transitions else data.episodes, *online]
    trained = np.setdiff1d(data.whole.episode_numbers, data.episodes.episode_numbers)
    return [replace(data.whole, episode_numbers=trained), *online]
