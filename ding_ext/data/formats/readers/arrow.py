"""From the Arrow columns of a table to a piece."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ding_ext.data.episodes.pieces import NO_ACTION, NO_NEXT, NO_OBS, Piece
from ding_ext.data.formats.readers import nested
from ding_ext.data.formats.readers.base import Options
from ding_ext.data.formats.readers.block import Block
from ding_ext.data.formats.readers.plan import Plan
from ding_ext.errors import DataError
from ding_ext.spec.labels import tidy
from ding_ext.tree import Tree, leaves, map_tree


def pieces(blocks: Iterable[Mapping[str, Any]], options: Options, untyped: bool = False) -> Iterator[Piece]:
    """From a table's blocks of rows, each a mapping from names to Arrow arrays."""
    first_row = 0
    for columns in map(dict, blocks):
        rows = len(next(iter(columns.values()), ()))
        yield piece(nested.plan_for_block(list(columns), columns, rows, options), columns, options, first_row, untyped)
        first_row += rows


def piece(plan: Plan, columns: nested.Columns, options: Options, first_row: int, untyped: bool = False) -> Piece:
    """`untyped` is for text formats, where 1 and 1.0 are one number: a column's type must not follow its spelling."""
    plan, findings = nested.with_fields(plan, columns, options, first_row), options.findings
    block = Block(plan, columns, options, first_row)
    found = plan.piece_by_role(block.read, options)
    further = further_columns(plan.further, block.read, options)
    if findings.shapes and (findings.texts.keys() | findings.gaps) & findings.shapes.keys():
        found.update({name: _as(np.float64, found[name]) for name in ("obs", "next_obs") if name in found})
    if untyped:
        found.update({name: _as(np.float64, found[name]) for name in ("obs", "next_obs", "action") if name in found})
        further = _as(np.float64, further)
    empty = {NO_ACTION: block.no_action, NO_OBS: block.no_obs, NO_NEXT: block.no_next}
    return {**further, **found, **{name: flags for name, flags in empty.items() if flags.any()}}


def further_columns(names: Sequence[str], column: Callable[[str], Tree], options: Options) -> Piece:
    """Those that hold a finite number in every row go on into batches."""
    kept, others = {}, options.findings.not_numbers
    for name in names:
        if name in others or tidy(name).startswith(("unnamed", "index_level")):  # the index that pandas writes
            continue
        try:
            found = column(name)
        except DataError:
            found = np.array(np.nan)
        if all(leaf.dtype.kind in "biuf" and np.isfinite(leaf).all() for leaf in leaves(found).values()):
            kept[tidy(name)] = found
        else:
            others.add(name)
    return kept


def _as(dtype: type, tree: Tree) -> Tree:
    return map_tree(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind in "biu" else leaf, tree)
