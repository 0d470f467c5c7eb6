"""NumPy's npz: OGBench's or imitation's layout, or a table such as Stable-Baselines' or one's own."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from typing import IO, Any

import numpy as np

from ding_ext.cells.arrays import array_of
from ding_ext.data.episodes.columns import blocks
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import arrow, imitation
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for, recognises
from ding_ext.data.formats.readers.plan import Plan
from ding_ext.data.formats.readers.safe_pickle import unpickle
from ding_ext.errors import DataError
from ding_ext.limits import check_declared
from ding_ext.tree import Tree, slice_rows, stack_rows


class _Member:
    """An array in the archive, read from front to back a block at a time."""

    def __init__(self, file: IO[bytes], size: int, options: Options) -> None:
        first = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        self.shape, self._fortran, self.dtype = read_header(file)
        self._file, self._size, self._options = file, size, options
        self._whole: Tree = None
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize > size:
            raise DataError(f"An array claims the shape {self.shape}, but has only {size:,} bytes.")

    def rows(self, rows: slice) -> Tree:
        if not self.shape:
            raise DataError("A column is a single value, not a row for each step.")
        if self._whole is None and self.dtype.hasobject:
            self._whole = stack_rows(self.objects(), np.stack)
        elif self._whole is None and self._fortran:
            self._whole = self._next(self.shape[::-1]).T
        if self._whole is not None:
            return slice_rows(self._whole, rows)
        return self._next((len(range(self.shape[0])[rows]), *self.shape[1:]))

    def objects(self) -> list[Any]:
        return list(unpickle(self._file, self._options.trust_pickle, self._size))

    def _next(self, shape: tuple[int, ...]) -> np.ndarray:
        values = np.empty(shape, self.dtype)
        flat = values.reshape(-1).view(np.uint8)
        for block in blocks(len(flat), 1):
            flat[block] = np.frombuffer(self._file.read(block.stop - block.start), np.uint8)
        return values


def _names(source: LogFile) -> list[str]:
    return [name.removesuffix(".npy") for name in source.zip_names if name.endswith(".npy")]


@contextmanager
def _members(source: LogFile, options: Options, names: Iterable[str]) -> Iterator[dict[str, _Member]]:
    with zipfile.ZipFile(source.path) as archive, ExitStack() as stack:
        infos = {name: archive.getinfo(f"{name}.npy") for name in names}
        check_declared(sum(info.file_size for info in infos.values()), source.stored_size)
        yield {
            name: _Member(stack.enter_context(archive.open(info)), info.file_size, options)
            for name, info in infos.items()
        }


def _pieces(source: LogFile, options: Options, plan: Plan) -> Iterator[Piece]:
    with _members(source, options, [*plan.used, *plan.further]) as members:
        plan = plan.for_arrays(lambda name: members[name].shape)
        count = (members[plan.names("action")[0]].shape or (0,))[0]
        further = [
            name for name in plan.further if members[name].shape[:1] == (count,) and members[name].dtype.kind in "biuf"
        ]
        row_bytes = sum(member.row_bytes for member in members.values())
        in_blocks = options.in_blocks and plan.can_be_cut({name: [each.shape] for name, each in members.items()})
        for rows in blocks(count, row_bytes) if in_blocks else [slice(None)]:
            block = {name: members[name].rows(rows) for name in {*plan.used, *further}}
            if any(
                members[name].dtype.kind == "U" for name in plan.used if name != plan.sources.get("episode")
            ):  # text is read as a table's is
                columns = {name: array_of(values.tolist()) for name, values in block.items()}
                yield arrow.piece(replace(plan, further=further), columns, options, rows.start or 0)
                continue
            yield {
                **arrow.further_columns(further, block.__getitem__, options),
                **plan.piece(block.__getitem__, options),
            }


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    return _pieces(source, options, plan_for(_names(source), options))


def read_ogbench(source: LogFile, options: Options) -> Iterator[Piece]:
    """A `terminals` row holds only the episode's last observation, which is how a time limit is read too."""
    if options.columns:
        yield from read(source, options)
        return
    options.notes.append("OGBench files have no rewards, so the log serves for cloning alone.")
    yield from _pieces(
        source, options, Plan({"obs": "observations", "action": "actions", "truncated": "terminals"}, [])
    )


def read_imitation(source: LogFile, options: Options) -> Iterator[Piece]:
    """`indices` splits the actions into episodes, and each of those has one observation more."""
    names = [name for name in ("obs", "acts", "rews", "terminal", "indices", "infos") if name in _names(source)]
    with _members(source, options, names) as members:
        arrays = {name: member.rows(slice(None)) for name, member in members.items() if name != "infos"}
        bounds, infos = [0, *arrays["indices"].tolist(), len(arrays["acts"])], []
        if "infos" in members and members["infos"].dtype.hasobject:
            with suppress(DataError):  # they may hold anything, and only tell of time limits
                infos = members["infos"].objects()
    if (
        len(arrays["obs"]) != bounds[-1] + len(bounds) - 1
        or len(arrays["terminal"]) != len(bounds) - 1
        or min(np.diff(bounds)) < 0
    ):
        raise DataError("Its `indices` do not cut its actions into episodes with one observation more each.")
    for index, (start, stop) in enumerate(pairwise(bounds)):
        steps: Piece = {name: arrays[name][start:stop] for name in ("acts", "rews") if name in arrays}
        obs = slice_rows(arrays["obs"], slice(start + index, stop + index + 1))
        episode = {**steps, "obs": obs, "terminal": arrays["terminal"][index], "infos": infos[start:stop]}
        yield imitation.piece_of(episode, options)


def _is_imitation(source: LogFile) -> bool:
    return {"obs", "acts", "terminal", "indices"} <= set(_names(source))


def _is_ogbench(source: LogFile) -> bool:
    return {"observations", "actions", "terminals"} <= set(_names(source)) and recognises(_names(source), {}) == 3


OGBENCH = Reader("OGBench npz", _is_ogbench, read_ogbench)
IMITATION = Reader("imitation npz", _is_imitation, read_imitation, has_columns=False)
OWN = Reader("npz table", lambda source: bool(_names(source)), read)
