"""What the readers of HDF5 layouts share."""

from __future__ import annotations

import re
from typing import Any

import h5py

from ding_ext.data.formats.readers.base import DEEPEST
from ding_ext.data.tree import Tree, leaves, map_tree
from ding_ext.errors import DataError

#: HDF5's gzip shrinks nothing more than 1,032 times. An array that claims more than this was never written.
_MOST_EXPANSION = 2000


def datasets(node: Any, depth: int = 0) -> Tree:
    """A group as a dict of its arrays, not yet read, or as a tuple if they are named `_index_0`, `_index_1`, ..."""
    if depth > DEEPEST:
        raise DataError(f"Its groups nest more than {DEEPEST} deep.")
    if isinstance(node, h5py.Dataset):
        if node.nbytes > 1 << 30 and node.nbytes > _MOST_EXPANSION * node.file.id.get_filesize():
            raise DataError(f"{node.name} claims {node.nbytes:,} bytes, far more than the file can hold.")
        if not node.shape:
            raise DataError(f"{node.name} is a single value, not a row for each step.")
        return node
    if len(node) and set(node) == {f"_index_{index}" for index in range(len(node))}:
        return tuple(datasets(node[f"_index_{index}"], depth + 1) for index in range(len(node)))
    return {name: datasets(node[name], depth + 1) for name in node}


def read(node: Any) -> Tree:
    return map_tree(lambda dataset: dataset[()], datasets(node))


def length(tree: Tree) -> int:
    return max((len(leaf) for leaf in leaves(tree).values()), default=0)


def numbered(group: Any, prefix: str) -> list[str]:
    """The names `prefix0`, `prefix1`, ... that the group has, by number. HDF5 would put 10 before 2."""
    names = [name for name in group if re.fullmatch(rf"{prefix}\d+", name)]
    return sorted(names, key=lambda name: int(name.removeprefix(prefix)))
