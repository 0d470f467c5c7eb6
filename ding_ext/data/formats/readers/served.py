"""A served log, as a table in the columns of the newest policy that has served it."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ding_ext.cells.arrays import array_of
from ding_ext.data.episodes.pieces import EPISODE, PADDED, Piece
from ding_ext.data.episodes.rows import POSITION, TIME
from ding_ext.data.formats import served
from ding_ext.data.formats.readers import arrow, nested
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import CATEGORY, UNUSED, all_mapped, lacking
from ding_ext.data.formats.readers.served_steps import Joiner, Step, decisions
from ding_ext.data.formats.served import NEXT_OBS, POLICY_ID, REWARD, TERMINATED, TRUNCATED
from ding_ext.spec.features import Feature, Flag, Image, Time
from ding_ext.spec.features.category import MOST_CATEGORIES
from ding_ext.spec.fields import cell_of
from ding_ext.spec.labels import listed, tidy
from ding_ext.spec.masks import Mask
from ding_ext.spec.spec import MASK, from_json
from ding_ext.tree import map_named

#: The roles that a run's own mapping keeps in a served log. The user may also map a weight and an episode.
CHOSEN_ROLES = ("obs", CATEGORY, "reward", "cost")
_CELLS_A_BLOCK, _MOST_ROWS = 1 << 19, 1 << 14
_OUTCOME_NAMES = "SELECT name FROM outcomes WHERE time <= ? GROUP BY name ORDER BY count(*) DESC, name LIMIT 100"


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with served.opened(source.path) as connection:
        until = served.last_time(connection) if options.until is None else options.until
        if not (servers := [each for each in served.servers(source.path) if each["time"] <= until]):
            return
        table = _Table(servers, [name for (name,) in connection.execute(_OUTCOME_NAMES, (until,))], options)
        yield from table.pieces(decisions(connection, until, table.block_rows))
        options.notes.extend(table.joiner.notes(source.name))
        (later,) = connection.execute("SELECT count(*) FROM decisions WHERE time > ?", (until,)).fetchone()
    if later and options.until is not None:
        options.notes.append(f"{source.name} is read as it stood earlier, without its {later:,} latest decisions.")


class _Table:
    def __init__(self, servers: Sequence[dict[str, Any]], outcome_names: Sequence[str], options: Options) -> None:
        self._spec = spec = from_json(json.dumps(servers[-1]["schema"]))
        self._action: list[str] = servers[-1]["action"]
        self._places = {label: place for each in servers for label, place in each["mask_places"].items()}
        self._labels = {each.name: set(each.categories) for each in spec.features if each.is_text}
        self._further = [name for name in outcome_names if name not in (REWARD, TERMINATED, TRUNCATED, NEXT_OBS)]
        self._flags = [TRUNCATED, TERMINATED][: 1 + bool({TRUNCATED, TERMINATED} & set(outcome_names))]
        self.block_rows = min(_CELLS_A_BLOCK // (1 + sum(each.size for each in spec.features)) + 1, _MOST_ROWS)

        mapped = {role: each for role, each in options.columns.items() if role in (*CHOSEN_ROLES, "weight", UNUSED)}
        if others := options.columns.keys() - mapped.keys() - {"episode"}:
            options.notes.append(f"A served log has its own {listed(sorted(others))}, so --column is not used there.")
        features = [] if spec.is_featureless else [each.name for each in spec.features] if spec.table else ["obs"]
        known = [*features, *self._action, spec.objective.name, *self._further]
        self._features = features + lacking(all_mapped({**mapped, UNUSED: []}), known)

        self._episode = all_mapped({"episode": options.columns.get("episode", servers[-1]["episode"])})
        other_episode = self._episode if self._episode != servers[-1]["episode"] else []
        bandit = options.bandit or (servers[-1]["bandit"] and not other_episode)
        roles, limited = self._roles(features, mapped), options.limited or self._limited(known, options)
        self._options = replace(options, columns=roles, limited=limited, bandit=bandit, literal=True)
        wanted = set(map(tidy, [*limited, *all_mapped({**mapped, UNUSED: []})]))
        needed = [REWARD, *(name for name in self._further if tidy(name) in wanted)]
        numbers = options.carried.setdefault(served.NAME, itertools.count())
        self.joiner = Joiner(needed, options.missing_reward, bandit, other_episode, numbers)
        self._say_what_is_known()

    def _roles(self, features: list[str], mapped: dict[str, Any]) -> dict[str, Any]:
        spec, roles = self._spec, {"obs": features, "action": self._action}
        if not mapped.keys() & {"reward", "cost"}:
            roles["cost" if spec.objective.cost else "reward"] = [spec.objective.name]
        if spec.mask is not None and spec.has_mask_column:
            roles[MASK] = list(spec.mask.columns) or [spec.mask.name]
        return {**{role: names if names[1:] else names[0] for role, names in roles.items() if names}, **mapped}

    def _limited(self, columns: Sequence[str], options: Options) -> tuple[str, ...]:
        """The policy's limits go on holding, if their columns have been posted."""
        limits, found = self._spec.objective.bounds, options.findings
        for name in (absent := lacking(limits, columns)):
            options.notes.append(f"The served policy has a limit on {name}, but no outcome gives that column.")
        found.limits = {name: most for name, most in limits.items() if name not in absent}
        return tuple(found.limits)

    def _say_what_is_known(self) -> None:
        """So that no column's kind is guessed again, from fewer rows."""
        spec, space, found = self._spec, self._spec.action, self._options.findings
        found.is_recorded = True
        for feature in spec.features if spec.table else ():
            if feature.is_text or isinstance(feature, Flag | Time):
                found.kinds.setdefault(feature.name, "text" if feature.is_text else feature.kind)
            if isinstance(feature, Time):
                found.claimed.setdefault(feature.name, feature)
        labelled = itertools.compress(space.parts, space.labels) if space.by_name else [space.name] * space.is_text
        found.kinds.update(dict.fromkeys(labelled, "text"))
        if spec.mask is not None and not spec.mask.lists:
            found.mask_places = self._places

    def pieces(self, logged: Iterator[Step]) -> Iterator[Piece]:
        steps, options, first_row = self.joiner.steps(logged), self._options, 0
        while block := list(itertools.islice(steps, self.block_rows)):
            columns = self._columns(block)
            plan = nested.plan_for_block(list(columns), columns, len(block), options)
            piece = arrow.piece(plan, columns, options, first_row)
            self._add_own_columns(piece, block)
            yield piece
            first_row += len(block)

    def _columns(self, block: Sequence[Step]) -> dict[str, pa.Array]:
        spec, columns = self._spec, {name: self._feature(name, block) for name in self._features}
        actions = json.loads(f"[{','.join(step.action for step in block)}]")
        for name in self._action:
            columns[name] = array_of([each[name] if isinstance(each, dict) else each for each in actions])
        for name in (REWARD, *self._further):
            values = pa.array([0.0 if step.is_final else step.outcome.get(name) for step in block], pa.float64())
            is_cost = name == REWARD and spec.objective.cost
            columns[spec.objective.name if name == REWARD else name] = pc.negate(values) if is_cost else values
        return {**columns, **(self._mask(spec.mask, block) if spec.mask and spec.has_mask_column else {})}

    def _feature(self, name: str, block: Sequence[Step]) -> pa.Array:
        """Clients may send any text. The policy's own categories count, and as many new ones as a feature may have."""
        field, rows = Feature(name, gaps=True), (step.features for step in block)
        cells = array_of([row[name] if name in row else cell_of(field, row) for row in rows])
        if pa.types.is_integer(cells.type) and self._options.findings.kinds.get(name) != "text":
            return cells.cast(pa.float64(), safe=False)
        if name not in self._labels or not pa.types.is_string(cells.type):
            return cells
        new = [each for each in cells.unique().drop_null().to_pylist() if each not in self._labels[name]]
        room = max(MOST_CATEGORIES - 1 - len(self._labels[name]), 0)
        self._labels[name].update(new[:room])
        if new[room:]:
            self._options.notes.append(f"{name} has over {MOST_CATEGORIES:,} texts. The latest count as empty.")
        return pc.if_else(pc.is_in(cells, pa.array(new[room:], pa.string())), "", cells)

    def _mask(self, mask: Mask, block: Sequence[Step]) -> dict[str, pa.Array]:
        """In the form that the policy's own log had, so that the next policy takes the same rows."""
        cells = pa.array([step.allowed or json.dumps(list(self._places)) for step in block]).dictionary_encode()
        lists = [list(map(str, json.loads(each))) for each in cells.dictionary.to_pylist()]
        if mask.lists:
            return {mask.name: pa.array(lists).take(cells.indices)}
        flags = np.zeros((len(lists), max(len(mask.columns), max(self._places.values()) + 1)), np.int8)
        for index, labels in enumerate(lists):
            flags[index, [self._places[label] for label in labels]] = 1
        columns = zip(mask.columns, flags.T, strict=False) if mask.columns else [(mask.name, flags)]
        return {name: pa.array(values.tolist()).take(cells.indices) for name, values in columns}

    def _add_own_columns(self, piece: Piece, block: Sequence[Step]) -> None:
        """They bypass the table, where one of the user's columns might have the same name."""
        spec, sources = self._spec, self._options.findings.sources
        images = {"obs" if spec.table else each.name for each in spec.features if isinstance(each, Image)}
        piece["obs"] = map_named(lambda name, part: part.astype("u1") if name in images else part, piece["obs"], "obs")
        piece[TIME] = np.array([step.time for step in block])
        piece[POLICY_ID] = np.array([int(step.policy, 16) for step in block])
        propensities = np.array([step.propensity for step in block], np.float64)
        if not np.isnan(propensities).any():
            piece["action_logp"], sources["action_prob"] = np.log(propensities), "propensity"
        if not self._options.bandit:
            piece[EPISODE], sources["episode"] = np.array([step.episode for step in block]), self._episode
            piece[PADDED] = np.array([step.is_final for step in block])
            piece[POSITION] = np.array([step.position for step in block])
            piece.update({flag: np.array([flag in step.outcome for step in block]) for flag in self._flags})
            piece[TRUNCATED] |= piece[PADDED]
            sources.update({flag: flag for flag in self._flags})


READER = Reader(served.NAME, lambda source: served.is_served(source.path), read)
