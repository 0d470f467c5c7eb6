"""From the Arrow columns of a table to a piece."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ding_ext.data.episodes.pieces import NO_ACTION, Piece
from ding_ext.data.formats.readers.base import Options
from ding_ext.data.formats.readers.block import Block
from ding_ext.data.formats.readers.names import Plan, plan_for
from ding_ext.errors import DataError
from ding_ext.spec.labels import tidy
from ding_ext.tree import Tree, leaves, map_tree


def pieces(blocks: Iterable[Mapping[str, Any]], options: Options, untyped: bool = False) -> Iterator[Piece]:
    """From a table's blocks of rows, each a mapping from names to Arrow arrays."""
    first_row = 0
    for columns in blocks:
        yield piece(plan_for(list(columns), options), columns, options, first_row, untyped)
        first_row += len(next(iter(columns.values())))


def piece(plan: Plan, columns: Mapping[str, Any], options: Options, first_row: int, untyped: bool = False) -> Piece:
    """`untyped` is for text formats, where 1 and 1.0 are one number: a column's type must not follow its spelling."""
    block = Block(plan, columns, options, first_row)
    found = plan.piece_by_role(block.read, options)
    further = further_columns(plan.further, block.read, options)
    findings = options.findings
    if findings.shapes and (findings.texts.keys() | findings.gaps) & findings.shapes.keys():
        found.update({name: _as(np.float64, found[name]) for name in ("obs", "next_obs") if name in found})
    if untyped:
        found.update({name: _as(np.float64, found[name]) for name in ("obs", "next_obs", "action") if name in found})
        further = _as(np.float64, further)
    return {**further, **found, **({NO_ACTION: block.no_action} if block.no_action.any() else {})}


def further_columns(names: Sequence[str], column: Callable[[str], Tree], options: Options) -> Piece:
    """Those that hold a finite number in every row go on into batches."""
    kept = {}
    for name in names:
        if tidy(name).startswith(("unnamed", "index_level")):  # the index that pandas writes
            continue
        try:
            found = column(name)
        except DataError:
            found = np.array(np.nan)
        if all(leaf.dtype.kind in "biuf" and np.isfinite(leaf).all() for leaf in leaves(found).values()):
            kept[tidy(name)] = found
        else:
            timely = "step" not in options.columns and {"time", "timestamp", "date"} & set(tidy(name).split("_"))
            advice = f" If it orders the rows, pass --column step={name}." if timely else ""
            if timely or "obs" not in options.columns:  # or else the user has left it out
                options.notes.append(f"Column {name} is left out, as it does not hold a number in every row.{advice}")
    if "weight" in kept:
        options.notes.append("DI-engine's policies weigh each row's loss by the column `weight`. Rename it otherwise.")
    return kept


def _as(dtype: type, tree: Tree) -> Tree:
    return map_tree(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind in "biu" else leaf, tree)
