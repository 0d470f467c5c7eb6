"""Steps that are stored as they come: files of equal records, which only grow. See docs/reference/stored.md."""

import contextlib
import io
import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from ding_ext.data.episodes.columns import Stored
from ding_ext.data.episodes.log import Log
from ding_ext.data.table import layout, require_same_layout
from ding_ext.errors import DataError
from ding_ext.spec.features import Feature
from ding_ext.spec.objective import Objective
from ding_ext.spec.parts import stored_choices
from ding_ext.spec.spec import MASK, NEXT_MASK, Spec, from_json
from ding_ext.tree import Tree, map_tree

NAME, VERSION, STEPS = "ding_ext steps", 1, "steps.bin"
#: What a collector has played and may not have handed over.
UNSENT = "unsent-{}-{}.bin"
_LONGEST_HEADER, _CHECKSUM_BYTES = 1 << 20, 4
#: The parts of a nested observation are named for their place in a dict or a tuple.
_KEY, _INDEX = "key:", "index:"
_FAILED = ".failed"


def record_type(step: Mapping[str, Tree]) -> np.dtype:
    def fields(tree: Tree) -> list[Any]:
        parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return [field(f"{_KEY if isinstance(tree, Mapping) else _INDEX}{name}", part) for name, part in parts]

    def field(name: str, tree: Tree) -> tuple[Any, ...]:
        if isinstance(tree, Mapping | tuple):
            return name, fields(tree)
        return name, np.asarray(tree).dtype.str, np.shape(tree)

    return np.dtype([*(field(name, tree) for name, tree in step.items()), ("crc32", "<u4")])


def record_of(step: Mapping[str, Tree], kind: np.dtype) -> np.ndarray:
    """(1,)"""
    record = np.zeros(1, kind)
    for name, tree in step.items():
        map_tree(np.copyto, column_of(record, name), tree)
    record["crc32"] = zlib.crc32(record.tobytes()[:-_CHECKSUM_BYTES])
    return record


def column_of(records: np.ndarray, name: str) -> Tree:
    """Views of the records."""
    if (names := (values := records[name]).dtype.names) is None:
        return values
    parts = {each.partition(":")[2]: column_of(values, each) for each in names}
    return tuple(parts.values()) if names[0].startswith(_INDEX) else parts


def columns_of(records: np.ndarray) -> dict[str, Tree]:
    """Copies, under the names that a log gives them."""
    names = [name for name in ("obs", "action", "reward", "next_obs", MASK, NEXT_MASK) if name in _names(records)]
    return map_tree(np.array, {**{name: column_of(records, name) for name in names}, "done": records["terminated"]})


def packed(records: np.ndarray) -> bytes:
    """As a whole file."""
    return json.dumps(records.dtype.descr).encode() + b"\n" + records.tobytes()


def unpacked(content: bytes) -> np.ndarray:
    file = io.BytesIO(content)
    return np.frombuffer(content, _header(file), offset=file.tell())


def records_in(path: Path, notes: list[str]) -> np.ndarray | None:
    """The whole ones, or None. Those at the end that a kill has cut off are passed over in silence."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        kind, start = _header(file), file.tell()
        if kind is None or not (count := (path.stat().st_size - start) // kind.itemsize):
            return None
        sound = np.fromiter((_is_sound(file.read(kind.itemsize)) for _ in range(count)), bool, count)
    if not sound.any():
        return None
    count -= int(sound[::-1].argmax())
    records = np.memmap(path, kind, "r", start, (count,))
    if sound[:count].all():
        return np.asarray(records)
    notes.append(f"{count - sound.sum():,} damaged steps of {path} are left out.")
    return np.asarray(records[sound[:count]])


def not_among(records: np.ndarray, known: np.ndarray | None) -> np.ndarray:
    return records if known is None else records[~np.isin(_places(records), _places(known))]


class Appender:
    """Each record reaches the system at once, so that only a loss of power can take those that are not synced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self._kind: np.dtype | None = None

    def append(self, records: np.ndarray) -> None:
        if self._file is None:
            self._file = self._opened()
        if self._kind is not None and self._kind != records.dtype:
            stored, new = (layout(columns_of(np.zeros(1, each))) for each in (self._kind, records.dtype))
            require_same_layout(stored, new, str(self._path), "the new steps")
            raise DataError(f"{self._path} has its columns in another order than the new steps.")
        self._file.write(packed(records) if self._kind is None else records.tobytes())
        self._file.flush()
        self._kind = records.dtype

    def _opened(self) -> IO[bytes]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        file = self._path.open("a+b")
        file.seek(0)
        self._kind, size = _header(file), self._path.stat().st_size
        file.truncate(0 if self._kind is None else size - (size - file.tell()) % self._kind.itemsize)
        return file

    def sync(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None


def read(path: Path, manifest: dict[str, Any], notes: list[str]) -> Log:
    """An episode that was left unfinished counts as truncated."""
    if manifest["version"] > VERSION:
        raise DataError(f"It has steps format {manifest['version']}, and this ding_ext reads up to {VERSION}.")
    files = [path / STEPS, *sorted(path.glob(UNSENT.format("*", "*")))]
    if not (parts := [found for file in files if (found := records_in(file, notes)) is not None]):
        raise DataError("It has no steps yet.")
    records = np.concatenate(parts) if len(parts) > 1 else parts[0]
    places, order = np.unique(_places(records), return_index=True)
    columns, spec = columns_of(records[order]), from_json(json.dumps(manifest["schema"]))
    done = columns.pop("done")
    if spec.action.choices and not spec.action.is_text:
        columns["action"] = stored_choices(spec.action)[columns["action"]]
    if spec.action.by_name or (spec.action.is_mixed and all(spec.action.labels)):
        columns["action"] = columns["action"].astype(np.float32 if spec.action.by_name else np.int64)
    starts = np.concatenate([[0], np.flatnonzero(np.diff(places) != 1) + 1, [len(places)]])
    log = Log.of(map_tree(Stored, columns), starts, np.diff(starts), done[starts[1:] - 1])
    return replace(log, spec=_as_read(spec))


def _as_read(spec: Spec) -> Spec:
    """Without what was fitted for one policy."""
    features = [
        Feature(each.name, each.shape) if each.categories and not each.is_text else each for each in spec.features
    ]
    objective = Objective(spec.objective.name, spec.objective.cost)
    read = replace(spec, features=tuple(features) if spec.table else (), objective=objective)
    read = read if spec.action.by_name else read.with_action(labels=(), rounded=False)
    return read if spec.action.is_text else read.with_choices(())


def _names(records: np.ndarray) -> tuple[str, ...]:
    return records.dtype.names or ()


def _places(records: np.ndarray) -> np.ndarray:
    """One number for each step of each episode."""
    return records["episode"] << 32 | records["timestep"]


def _is_sound(record: bytes) -> bool:
    return zlib.crc32(record[:-_CHECKSUM_BYTES]) == int.from_bytes(record[-_CHECKSUM_BYTES:], "little")


def _header(file: IO[bytes]) -> np.dtype | None:
    """None if it was never written whole."""

    def kind_of(described: Any) -> np.dtype:
        if isinstance(described, list):
            return np.dtype([(name, kind_of(kind), tuple(*shape)) for name, kind, *shape in described])
        if np.dtype(described).kind not in "biuf":
            raise ValueError(described)
        return np.dtype(described)

    line = file.readline(_LONGEST_HEADER)
    try:
        if not line.endswith(b"\n") and len(line) < _LONGEST_HEADER and b"crc32" not in line[:-20]:
            return None
        kind = kind_of(json.loads(line))
        if (kind.names or [""])[-1] != "crc32":
            raise ValueError(kind)
        return kind
    except (ValueError, TypeError, RecursionError):
        raise DataError(f"The first line of {getattr(file, 'name', 'the steps')} is damaged.") from None


def mark_failed(folder: Path, episode: int) -> None:
    """A seeded environment would fail in the same way again, so such an episode is not taken up."""
    with contextlib.suppress(OSError):  # the environment's own error matters more
        (folder / f"{episode}{_FAILED}").touch()


def failed_episodes(folder: Path) -> set[int]:
    return {int(path.stem) for path in folder.glob(f"*{_FAILED}") if path.stem.isdecimal()}
