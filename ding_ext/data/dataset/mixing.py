"""Several sources in one batch: the columns that they must share, and the rows that each gives."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.recoding import recoded, shared_schema
from ding_ext.data.table import layout, require_same_layout
from ding_ext.errors import DataError, SettingError
from ding_ext.spec.spec import MASK, NEXT_MASK, Spec, tidy

#: Any other column that only some sources have is left out. Without these an update would mean something else.
_NEVER_LEFT_OUT = ("obs", "action", "reward", "next_obs", "done", "weight", MASK, NEXT_MASK)


def kept_columns(names: Sequence[Collection[str]]) -> list[list[str]]:
    """For each source, of its own names."""
    return [[name for name in own if name in _NEVER_LEFT_OUT or all(name in each for each in names)] for own in names]


def alike(datasets: Sequence[OfflineDataset]) -> list[OfflineDataset]:
    """With the same columns, in the same codes. Sources that disagree are refused."""
    logs = [
        replace(each.log, columns={name: each.log.columns[name] for name in names})
        for each, names in zip(datasets, kept_columns([each.log.columns for each in datasets]), strict=True)
    ]
    schemas = [log.schema for log in logs]
    if all(map(_has_names, schemas)) or not all(each.is_plain for each in schemas):
        for index, schema in enumerate(schemas):
            try:
                _require_same_names(schemas[0], schema)
                shared_schema([schemas[0], schema])
            except DataError as error:
                raise DataError(f"Source {index} cannot be mixed with source 0. {error}") from None
        logs = [recoded(log, shared_schema(schemas)) for log in logs]
    for index, log in enumerate(logs):
        require_same_layout(layout(logs[0].columns), layout(log.columns), "source 0", f"source {index}")
    return [replace(dataset, log=log) for dataset, log in zip(datasets, logs, strict=True)]


def _has_names(schema: Spec) -> bool:
    return schema.table and len(schema.features) > 1


def _require_same_names(first: Spec, other: Spec) -> None:
    names = [{tidy(feature.name): feature.name for feature in each.features} for each in (first, other)]
    if _has_names(first) and _has_names(other) and (odd := sorted(names[0].keys() ^ names[1].keys())):
        raise DataError(f"Only one of them has the column {({**names[0], **names[1]})[odd[0]]}.")


def require_shares(shares: Sequence[float], sources: int) -> None:
    if len(shares) != sources:
        raise SettingError(f"The mix has {len(shares)} shares for {sources} source(s). Give one for each, in order.")


def rows_of_each(shares: Sequence[float], rows: int) -> list[int]:
    """Whole rows in those proportions, by the largest remainders."""
    exact = np.array(shares) / max(shares)
    exact *= rows / exact.sum()
    counts = np.floor(exact).astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: rows - counts.sum()]] += 1
    if not counts.all():
        raise SettingError(
            f"The share of source {counts.argmin()} is less than one of {rows} rows. Raise it, or the batch size."
        )
    return counts.tolist()
