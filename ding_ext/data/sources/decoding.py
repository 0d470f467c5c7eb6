"""From one file to a table, in this process or in workers.

Workers are fresh interpreters. A forked one would keep the job's sockets and its folder's lock alive after a kill, and
multiprocessing's spawn would import the user's script, and so DI-engine, in each. A worker ends when its socket does.

loky would not do: its workers outlive a parent that is killed, and one worker's death fails every pending file alike,
so that the file to blame is not known.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import operator
import os
import pickle
import queue
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import numpy as np

from ding_ext.data.formats.paths import Place
from ding_ext.data.table import Table, table_of
from ding_ext.errors import OfflineWarning, RunError, SettingError, StorageError, describe
from ding_ext.tree import map_tree

if TYPE_CHECKING:
    from ding_ext.data.dataset.views import ViewSpec

_START = "import sys; sys.path[:] = sys.argv[2:]; from ding_ext.data.sources.decoding import serve; serve()"
#: Without these, glibc hands each file's memory back, and the next file waits for fresh pages.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class FileTask(NamedTuple):
    path: Place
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
                with _opened(task.path, read) as path:
                    table = self._table(transform, (read or _load)(path))
            except (SettingError, StorageError, MemoryError, ImportError):  # no other file would fare better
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
                action = found.log.spec.action
                if wanted.spec is None and (found.log.spec.has_text_or_gaps or action.choices or action.is_mixed):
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
    names = [name for name in ("obs", "next_obs", "history", "next_history") if name in batch]
    obs: Table = {name: map_tree(np.asarray, batch.pop(name)) for name in names}
    return {**obs, **table_of(batch)}


def _opened(place: Place, read: Callable[[Any], Any] | None) -> contextlib.AbstractContextManager[Place]:
    """The user's own function gets a local path. `load_dataset` takes the address, and names it in its messages."""
    if isinstance(place, os.PathLike):  # the readers are slow to import
        return contextlib.nullcontext(place)
    from ding_ext.data.formats.files import fetched
    from ding_ext.data.formats.load import load_dataset

    return contextlib.nullcontext(place) if getattr(read, "func", read) in (None, load_dataset) else fetched(place)


def _load(path: Any) -> Any:
    from ding_ext.data.formats.load import load_dataset

    return load_dataset(path)


def _send(link: socket.socket, value: Any) -> None:
    """Arrays go as they lie in memory, and are not copied into the pickle."""
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(value, 5, buffer_callback=arrays.append)), *(each.raw() for each in arrays)]
    link.sendall(np.array([len(parts), *map(len, parts)], np.int64).data)
    for part in parts:
        link.sendall(part)


def _receive(link: socket.socket) -> Any:
    def exactly(size: int) -> np.ndarray:
        buffer = np.empty(size, np.uint8)
        filled = 0
        while filled < size:
            if not (count := link.recv_into(buffer[filled:].data, 0, socket.MSG_WAITALL)):
                raise EOFError
            filled += count
        return buffer

    sizes = exactly(8 * int(exactly(8).view(np.int64)[0])).view(np.int64)
    first, *arrays = (exactly(size).data for size in sizes)
    return pickle.loads(first, buffers=arrays)


class _Unpickler(pickle.Unpickler):
    """A module that was loaded from its file, as a config or a test is, cannot be imported by its name."""

    def __init__(self, packed: bytes, files: dict[str, str]) -> None:
        super().__init__(io.BytesIO(packed))
        self._files = files

    def find_class(self, module: str, name: str) -> Any:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError:
            spec = importlib.util.spec_from_file_location(module, self._files.get(module, ""))
            if spec is None or spec.loader is None:
                raise
            sys.modules[module] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[module])
        return operator.attrgetter(name)(sys.modules[module])


def serve() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a terminal or scheduler signals all, and the task must save first
        signal.signal(number, signal.SIG_IGN)
    link = socket.socket(fileno=int(sys.argv[1]))
    decoder = None
    with contextlib.suppress(EOFError, OSError):
        packed = _receive(link)
        while True:
            task = _receive(link)
            try:
                decoder = decoder or _Unpickler(*packed).load()
                answer = decoder(task, in_worker=True)
            except Exception as error:
                answer = describe(error)
            _send(link, answer)


class _Worker:
    def __init__(self, packed: tuple[bytes, dict[str, str]], scratch: str) -> None:
        self.link, theirs = socket.socketpair()
        self._packed: Any = packed
        self._receiving = threading.Lock()
        #: The first task with no answer yet. If the worker dies, it is to blame, and not those sent afterwards.
        self._unanswered: FileTask | None = None
        with theirs:
            with contextlib.suppress(OSError):  # a small buffer makes the two ends take turns
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**_KEEP_MEMORY, **os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": scratch},
            )

    def decode(self, task: FileTask, release: Callable[[], None]) -> Decoded:
        """`release` is called when the answer begins to arrive, so that the next file is sent meanwhile."""
        try:
            with contextlib.ExitStack() as receiving:
                try:
                    self._unanswered = self._unanswered or task
                    if self._packed is not None:
                        _send(self.link, self._packed)
                        self._packed = None
                    _send(self.link, task)
                    receiving.enter_context(self._receiving)
                    if self.link.recv(1, socket.MSG_PEEK):
                        self._unanswered = None
                finally:
                    release()
                answer = _receive(self.link)
        except (EOFError, OSError):
            self.process.kill()
            code = self.process.wait()
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise RunError(f"The worker that was to read {(self._unanswered or task).path} {how}.") from None
        if isinstance(answer, str):
            raise RunError(f"A worker cannot read {task.path}. {answer}")
        return answer


class Workers:
    """A pool. Each worker has two threads here: one receives its answer while the other sends it the next file."""

    def __init__(self, decoder: Decoder, count: int) -> None:
        try:
            packed = cloudpickle.dumps(decoder)
        except Exception as error:
            raise SettingError(f"The stream's functions cannot be sent to a worker. {describe(error)}") from None
        files = {
            name: getattr(each, "__file__", "") for name, each in sys.modules.copy().items() if name.encode() in packed
        }
        scratch = tempfile.mkdtemp(prefix="ding_ext-")  # a worker is killed, and cannot remove what it has fetched
        workers = [_Worker((packed, files), scratch) for _ in range(count)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(2 * count, "ding_ext-worker")
        self.close = weakref.finalize(self, _end, workers, self._threads, scratch)

    def submit(self, task: FileTask) -> Future[Decoded]:
        return self._threads.submit(_decode, self._idle, task)


def _decode(idle: queue.SimpleQueue[_Worker], task: FileTask) -> Decoded:
    worker = idle.get()
    return worker.decode(task, lambda: idle.put(worker))


def _end(workers: list[_Worker], threads: ThreadPoolExecutor, scratch: str) -> None:
    threads.shutdown(wait=False, cancel_futures=True)
    for worker in workers:
        worker.process.kill()
        worker.process.wait()
    with contextlib.suppress(RuntimeError):  # the collector may call this in one of those very threads
        threads.shutdown()
    for worker in workers:
        worker.link.close()
    shutil.rmtree(scratch, ignore_errors=True)
