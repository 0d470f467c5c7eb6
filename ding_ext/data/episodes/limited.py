"""Gives limits to a log that has been read, from whichever of its columns have those names."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ding_ext.data.episodes.columns import Column, Stored, blocks
from ding_ext.data.episodes.log import Log
from ding_ext.errors import DataError, SettingError, suggestion
from ding_ext.spec.labels import tidy
from ding_ext.spec.objective import LIMITED, Limit
from ding_ext.tree import leaves


def with_limits(log: Log, bounds: Mapping[str, float], notes: list[str]) -> Log:
    """With these in place of any that it has."""
    for name in {tidy(feature.name) for feature in log.spec.features} & set(map(tidy, bounds)):
        if len(log.sizes) == log.starts[-1]:
            raise SettingError(
                f"{name} is limited, and cannot be a feature too: an outcome is not known until the decision is made, "
                "and no decision changes a feature. Take it out of obs."
            )
        notes.append(f"{name} is limited, and is a feature too. If it is known only after the decision, take it out.")
    columns = {name: tree for name, tree in log.columns.items() if name != LIMITED}
    if bounds:
        columns[LIMITED] = Stored(np.column_stack([_values(log, name) for name in bounds]))
    spec = log.spec.with_objective(limits=tuple(Limit(name, most) for name, most in bounds.items()))
    return replace(log, columns=columns, spec=spec, origin=log.origin and {**log.origin, "limits": dict(bounds)})


def _values(log: Log, name: str) -> np.ndarray:
    spec, columns = log.spec, log.columns
    usual = ("obs", "action", "reward", "next_obs", "done", *[LIMITED] * bool(spec.objective.limits))
    further = leaves({key: tree for key, tree in columns.items() if key not in usual})
    places = {tidy(key): (column, 0) for key, column in further.items() if column.row_bytes == column.dtype.itemsize}
    if tidy(name) in places.keys() - map(tidy, spec.objective.bounds) and spec.objective.moved:
        raise DataError(
            f"This log's rewards were moved to the rows of their decisions, and {name} was not. "
            "Give the limit where the log is first read."
        )
    if isinstance(columns["obs"], Column):
        numbers = (each for each in spec.spans() if each[0].holds == "numbers" and each[0].size == 1)
        places.update({tidy(feature.name): (columns["obs"], span.start) for feature, span in numbers})
    if columns["action"].dtype.kind == "f" and not spec.action.choices:
        parts = spec.action.parts or [spec.action.name] * (columns["action"].shape[1:] in ((), (1,)))
        places.update({tidy(part): (columns["action"], place) for place, part in enumerate(parts)})
    places.update({tidy(each): (columns[LIMITED], place) for place, each in enumerate(spec.objective.bounds)})
    if tidy(name) not in places:
        raise DataError(f"The log has no column {name!r} with a number in every row.{suggestion(name, list(places))}")
    column, place = places[tidy(name)]
    spans = (column.span(rows) for rows in blocks(len(column), column.row_bytes))
    values = np.concatenate([span.reshape(len(span), -1)[:, place].astype(np.float32) for span in spans])
    if not np.isfinite(values).all():
        raise DataError(f"Column {name} has gaps. It has a limit, so each step needs a number or a flag: 0 for none.")
    return values
