"""Puts a log into the codes of another spec: a trained policy's, or the one that several logs share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ding_ext.data.episodes.columns import Column, Mapped
from ding_ext.data.episodes.log import Log
from ding_ext.data.table import layout, require_same_layout
from ding_ext.errors import DataError
from ding_ext.spec.matching import action_converter, mask_converter, observation_converters, shared_spec
from ding_ext.spec.spec import MASK, NEXT_MASK, Spec
from ding_ext.tree import leaves, map_named


def recoded(log: Log, target: Spec, may_omit: bool = False) -> Log:
    source, columns = log.spec, dict(log.columns)
    has, needs = source.objective, target.objective
    if source.table and has.rewarded and needs.rewarded and has.cost != needs.cost:
        given, trained = ("cost", "reward") if has.cost else ("reward", "cost")
        raise DataError(f"This log has {has.name} as a {given}, and the policy was trained on a {trained}.")
    converters = observation_converters(source, target, may_omit)

    def converted(name: str, column: Column) -> Column:
        return Mapped(column, converters[name]) if name in converters else column

    for name in ("obs", "next_obs"):
        columns[name] = map_named(converted, columns[name], "obs")
    for name, column in leaves(columns["obs"], "obs").items():
        if len(column.shape) == 1 and (
            len(target.features) == 1 or not target.table
        ):  # an id is logged as it is, so only the values show a new one
            for feature, values in target.values_of(name, column.span(slice(None))):
                feature.warn_of_new_values(values)
    if (convert := action_converter(source.action, target.action)) is not None:
        columns.update({name: Mapped(columns[name], convert) for name in ("action", "next_action") if name in columns})
    if MASK in columns and (convert := mask_converter(source.action, target.action)) is not None:
        columns.update({name: Mapped(columns[name], convert) for name in (MASK, NEXT_MASK) if name in columns})
    return replace(log, columns=columns, spec=target.with_objective(rewarded=has.rewarded, limits=has.limits))


def in_shared_codes(logs: Sequence[Log], names: Sequence[str]) -> list[Log]:
    """The logs with their features in one order, and each category and action under one code."""
    shared, matched = logs[0].spec, []
    for name, log in zip(names, logs, strict=True):
        with _compared(name, names[0]):
            shared = shared_spec(shared, log.spec)
    for name, log in zip(names, logs, strict=True):
        with _compared(name, names[0]):
            matched.append(log if log.spec == shared else recoded(log, shared))
        require_same_layout(layout(matched[0].columns), layout(matched[-1].columns), names[0], name)
    return matched


def chained(logs: Sequence[Log], names: Sequence[str]) -> Log:
    """The logs end to end. `names` are for errors."""
    matched = in_shared_codes(logs, names)
    rewarded = all(log.spec.objective.rewarded for log in logs)
    return replace(Log.chain(matched), spec=matched[0].spec.with_objective(rewarded=rewarded))


@contextmanager
def _compared(name: str, first: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot combine {name} with {first}. {error}") from None
