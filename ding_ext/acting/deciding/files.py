"""Decides on a table that comes in batches. What a later batch needs of earlier ones is carried over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from ding_ext.acting.deciding.decider import Decider, Decisions, ids_in
from ding_ext.acting.deciding.histories import Preceded
from ding_ext.cells.arrays import plain
from ding_ext.cells.times import Dates
from ding_ext.data.formats.readers import base, block, plan, table
from ding_ext.errors import DataError, SettingError, suggestion, warn_once
from ding_ext.models.ranges import Ranges
from ding_ext.spec.columns import UNREAD, UNREADABLE
from ding_ext.spec.history import HistorySpec
from ding_ext.spec.labels import tidy
from ding_ext.tree import slice_rows

#: The cells that are carried from batch to batch. Beyond that, the episodes that were seen longest ago are let go.
_MOST_CARRIED = 1 << 23


@dataclass
class Tally:
    rows: int = 0
    unfamiliar: int = 0
    failed: int = 0
    first_error: str = ""
    #: For each feature, the rows in which it is unfamiliar.
    strange: Counter[str] = field(default_factory=Counter)

    def add(self, decisions: Decisions, ranges: Ranges) -> None:
        errors, is_strange = decisions.errors, ~decisions.familiar
        if errors and not self.failed:
            self.first_error = f"Row {self.rows + min(errors) + 1:,}: {errors[min(errors)]}"
        is_strange[list(errors)] = False
        self.rows += len(is_strange)
        self.failed += len(errors)
        if len(rows := np.flatnonzero(is_strange)):
            counts = ranges.outside(ranges.values(slice_rows(decisions.observation.obs, rows))).sum(0)
            self.strange += Counter(dict(zip(ranges.names, counts.tolist(), strict=True)))
            self.unfamiliar += len(rows)


def wanted_columns(decider: Decider) -> tuple[list[str], list[str]]:
    """The names that the policies read, and those of them that hold single numbers."""
    features = [each for arm in decider.arms if arm.reader.table for each in arm.reader.table.features]
    numbers = [each.name for each in features if each.holds == "numbers" and not each.shape]
    if any(arm.actor.processor.history for arm in decider.arms) and len(decider.form.columns) == len(
        decider.form.labels
    ):
        numbers += [decider.form.columns[part] for part in decider.form.numbers]
    return [each.name for each in features], numbers


def decided(
    decider: Decider, batches: Iterable[pa.Table], keep: Sequence[str], episode: str | None, tally: Tally
) -> Iterator[pa.Table]:
    """For each batch: the columns to `keep`, or else all that no policy reads, and then the decisions."""
    carried, kept, empty = _Carried(decider), None, None
    for batch in batches:
        if not len(batch):
            empty = batch
            continue
        kept = _kept(decider, batch.schema.names, keep) if kept is None else kept
        episodes = decider.episodes_in(batch, episode)
        decisions = decider.decide(batch, carried.history(batch), episodes, carried.evidence(episodes))
        carried.note(episodes, decisions.evidence)
        tally.add(decisions, decider.arms[0].actor.reference.ranges)
        ids = {name: batch[name] if name in batch.schema.names else pa.nulls(len(batch)) for name in kept}
        yield _joined(ids, decisions.columns())
    if kept is None:
        names = [] if empty is None else _kept(decider, empty.schema.names, keep)
        yield _joined({name: pa.array([], pa.string()) for name in names}, decider.decide([]).columns())


def _joined(ids: dict[str, pa.Array], decisions: dict[str, pa.Array]) -> pa.Table:
    """A column of the input that has the name of one of ours, such as the logged action, is marked as the input's."""
    prefix = "input_"
    while any(prefix + name in ids for name in ids.keys() & decisions.keys()):
        prefix += "input_"
    return pa.table({**{prefix * (name in decisions) + name: cells for name, cells in ids.items()}, **decisions})


def _kept(decider: Decider, names: list[str], keep: Sequence[str]) -> list[str]:
    """A feature that names its row or its time is kept too. A logged outcome is not, as it is another action's."""
    names = [name for name in names if name != UNREAD]
    if missing := [name for name in keep if name not in (*names, "*")]:
        raise SettingError(f"There is no column {missing[0]} to keep.{suggestion(missing[0], names)}")
    if keep:
        return names if "*" in keep else list(dict.fromkeys(keep))
    first = decider.arms[0].actor
    spec, ids = first.processor.spec, {tidy(name) for name in first.reference.episode_columns}
    ids |= {tidy(each.name) for each in spec.features if each.holds == "times"}
    ids |= {tidy(name) for name in (spec.history.step if spec.history else ())}
    read = {name for arm in decider.arms for name in (arm.reader.table.used(names) if arm.reader.table else ["obs"])}
    stale = {tidy(name) for name in (*decider.form.columns, spec.objective.name, "propensity", "familiar")}
    return [
        name
        for name in names
        if tidy(name) in ids or "id" in tidy(name).split("_") or not (name in read or tidy(name) in stale)
    ]


class _Carried:
    """Each episode's last rows, for policies with a history; and its evidence, for a mixture with a baseline."""

    def __init__(self, decider: Decider) -> None:
        processors = [arm.actor.processor for arm in decider.arms]
        longest = max(processors, key=lambda each: each.history)
        self._length, self._order = longest.history, longest.spec.history or HistorySpec()
        self._actions = {tidy(name) for name in (longest.spec.action.name, *decider.form.columns)}
        self._rows: pa.Table | None = None
        self._evidence = pd.Series([], pd.Index([], np.uint64), np.float64)
        #: Hashes of the episodes whose rows were let go.
        self._forgotten = np.zeros(0, np.uint64)

    def history(self, batch: pa.Table) -> Preceded | None:
        if not self._length:
            return None
        if self._actions.isdisjoint(map(tidy, batch.schema.names)):
            warn_once("The policy reads earlier steps, and the table has no actions. Each row starts an episode.")
            return None
        batch = batch.drop_columns([UNREAD] if UNREAD in batch.schema.names else [])
        earlier = batch.slice(0, 0) if self._rows is None else self._rows
        own, theirs = self._episodes(batch), self._episodes(earlier)
        if np.isin(own, self._forgotten).any():
            raise DataError("Too many episodes are open at once to hold their histories. Sort the table by episode.")
        goes_on = np.isin(theirs, own)
        whole, episodes = _stacked(earlier.filter(goes_on), batch), np.append(theirs[goes_on], own)
        steps = pd.Series(self._steps(whole))
        latest = steps.where(np.arange(len(whole)) < goes_on.sum()).groupby(episodes).transform("max")
        if (steps < latest)[goes_on.sum() :].any():
            raise DataError(f"An episode's rows are far out of order. Sort the table by {', '.join(self._order.step)}.")
        later = steps.groupby(episodes).transform("size") - steps.groupby(episodes).rank(method="first")
        self._rows = _stacked(earlier.filter(~goes_on), whole.filter((later < self._length).to_numpy()))
        if (excess := len(self._rows) - max(_MOST_CARRIED // batch.num_columns, len(batch))) > 0:
            episodes = self._episodes(self._rows)
            self._forgotten = np.union1d(self._forgotten, episodes[:excess])
            self._rows = self._rows.filter(~np.isin(episodes, episodes[:excess]))
        return Preceded(whole)

    def evidence(self, episodes: np.ndarray | None) -> np.ndarray | None:
        return None if episodes is None else self._evidence.reindex(_hashed(episodes), fill_value=0.0).to_numpy()

    def note(self, episodes: np.ndarray | None, evidence: np.ndarray) -> None:
        if episodes is not None and evidence.any():
            found = pd.concat([self._evidence, pd.Series(evidence, _hashed(episodes))[pd.notna(episodes)]])
            self._evidence = found[~found.index.duplicated("last")]

    def _episodes(self, rows: pa.Table) -> np.ndarray:
        ids = ids_in(rows, self._order.episode)
        return np.zeros(len(rows), np.uint64) if ids is None else _hashed(ids)

    def _steps(self, rows: pa.Table) -> np.ndarray:
        """What orders an episode's rows: their steps, or where those do not say, their places."""
        found, names = {tidy(name): name for name in rows.schema.names}, list(self._order.step)
        if names and self._order.distinct_steps and all(tidy(name) in found for name in names):
            options = base.Options(findings=table.Findings(dates=Dates(self._order.day_first)))
            columns = {name: plain(rows[found[tidy(name)]]) for name in names}
            try:
                return np.asarray(
                    block.Block(plan.Plan({"step": names}, []), columns, options, 0).read(names[0], "step")
                )
            except UNREADABLE:  # those rows get their errors later
                pass
        return np.arange(len(rows))


def _hashed(ids: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(ids)


def _stacked(first: pa.Table, second: pa.Table) -> pa.Table:
    """In JSON Lines or a database, a column's type may change from batch to batch. It is then read as text."""
    try:
        return pa.concat_tables([first, second], promote_options="permissive")
    except pa.ArrowException:
        texts = [
            each.cast(
                pa.schema([own if pa.types.is_nested(own.type) else own.with_type(pa.string()) for own in each.schema])
            )
            for each in (first, second)
        ]
        return pa.concat_tables(texts, promote_options="permissive")
