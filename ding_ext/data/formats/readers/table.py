"""What reading the blocks of a table finds out about its columns, and the spec that follows at the end."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.cells.times import Dates
from ding_ext.data.episodes.collector import Steps
from ding_ext.data.episodes.columns import Column, Mapped, Stored
from ding_ext.data.episodes.pieces import NO_ACTION
from ding_ext.data.formats.paths import natural
from ding_ext.data.formats.readers.vocabulary import Vocabulary
from ding_ext.errors import DataError
from ding_ext.spec import masks
from ding_ext.spec.features import Category, Feature, Flag
from ding_ext.spec.labels import folded, places_in
from ding_ext.spec.matching import distinct_actions
from ding_ext.spec.spec import MASK, ActionSpace, Objective, Spec


@dataclass
class Findings:
    """Texts are numbered as they come. `finish` sorts them, so that their codes do not follow the order of rows."""

    #: For each of our names, the source column or columns, as the first file had them.
    sources: dict[str, str | list[str]] = field(default_factory=dict)
    #: The shape of each feature's cell, if they are arrays that lie side by side.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: By column name: number, flag or text, as the first block with any value had it.
    kinds: dict[str, str] = field(default_factory=dict)
    texts: dict[str, Vocabulary] = field(default_factory=dict)
    #: The columns that a kind of feature has recognised, and reads itself.
    claimed: dict[str, Feature] = field(default_factory=dict)
    precise: bool = False
    gaps: set[str] = field(default_factory=set)
    ids: Vocabulary = field(default_factory=Vocabulary)
    mask_cells: Vocabulary = field(default_factory=Vocabulary)
    #: The type of a mask that was not mapped and is an array of numbers, which it keeps.
    mask_type: np.dtype | None = None
    dates: Dates = field(default_factory=Dates)
    decimal_comma: bool = False
    timed: bool = False

    def name(self, role: str) -> str:
        source = self.sources.get(role, role)
        return source if isinstance(source, str) else ",".join(source)

    def finish(self, steps: Steps, notes: list[str]) -> Steps:
        columns, features, lookups = dict(steps.columns), list[Feature](), {}
        for name, shape in self.shapes.items():
            if name in self.texts:
                labels, lookups[sum(each.size for each in features)] = self.texts[name].labels(name, notes)
                features.append(Category(name, shape, labels))
            else:
                plain = (Flag if self.kinds.get(name) == "flag" else Feature)(name, shape)
                features.append(replace(self.claimed.get(name, plain), gaps=name in self.gaps))
            if name in self.gaps and name not in self.kinds:
                raise DataError(f"Column {name} has no value in any row.")
        for name in {"obs", "next_obs"} & set(columns) if lookups else ():
            columns[name] = _changed(columns[name], lambda block: _sorted_codes(block, lookups))
        choices: tuple[Any, ...] = ()
        if self.name("action") in self.texts:
            choices, places = self.texts[self.name("action")].labels(self.name("action"), notes)
            columns["action"] = Stored(places[columns["action"].span(slice(None)).reshape(-1).astype(np.int64)])
        spec = Spec(
            tuple(features),
            ActionSpace(self.name("action"), choices=choices),
            Objective(self.name("cost" if "cost" in self.sources else "reward"), cost="cost" in self.sources),
            table=bool(features),
            precise=bool(features) and columns["obs"].dtype == np.float64,
            timed=self.timed,
        )
        if MASK in self.sources:
            spec = self._with_mask(spec, columns, notes)
        return replace(steps, columns=columns, spec=spec, id_ranks=self._id_ranks(steps, notes))

    def _id_ranks(self, steps: Steps, notes: list[str]) -> np.ndarray | None:
        """For each episode's number, its id's place in natural order."""
        if not steps.id_labels:
            return None
        if alike := next((group for group in self.ids.spellings() if len(group) > 1), None):
            notes.append(f"The episode ids {alike[0]!r} and {alike[1]!r} are spelled alike, but count as two.")
        names = list(self.ids.codes)
        labels = [names[each] for each in steps.id_labels] if names else list(map(str, steps.id_labels))
        ordered = sorted(set(labels), key=lambda label: (natural(Path(label[:200])), label))
        ranks = {label: rank for rank, label in enumerate(ordered)}
        return np.array([ranks[label] for label in labels])

    def _with_mask(self, spec: Spec, columns: dict[str, Any], notes: list[str]) -> Spec:
        """Give the mask a flag for each choice, in their order, and the actions their indices there."""
        name, actions, mask = self.name(MASK), columns["action"].span(slice(None)), columns[MASK].span(slice(None))
        source, choices = self.sources[MASK], spec.action.choices
        form = masks.Mask(name, columns=tuple(source) if isinstance(source, list) else ())
        if actions.dtype.kind == "f" and actions.ndim == 1 and (actions % 1 == 0).all():
            actions = actions.astype(np.int64)
        if actions.dtype.kind == "f" or actions.ndim > 1:
            raise DataError(f"A mask needs one discrete action a step, and {self.name('action')} is not that.")
        taken = ~columns[NO_ACTION].span(slice(None)) if NO_ACTION in columns else slice(None)
        labels, indices = (list(choices), actions) if choices else distinct_actions(actions)
        in_order = not choices and labels[0] >= 0
        if len(self.mask_cells):
            rows = [masks.items_of(cell, labels) for cell in self.mask_cells.codes]
            flags, (listed, unknown) = masks.as_flags(rows), masks.as_labels(rows, labels)
            if flags is not None and not unknown and all(len(set(row)) == len(row) for row in rows):
                flags = None if listed[mask[taken], indices[taken]].all() and not flags.all() else flags  # [0, 1]
            if flags is None and not listed.any():
                raise DataError(f"Column {name} has {min(unknown, default='')!r:.40}, and names none of {labels[:9]}.")
            if flags is None and unknown:
                notes.append(f"Column {name} allows {min(unknown)!r}, which the log never takes.")
                more = unknown if choices else {int(each) for each in unknown if re.fullmatch(r"-?\d+", each)}
                taken_labels, labels = labels, sorted([*labels, *more], key=folded if choices else None)
                indices, listed = places_in(labels, taken_labels)[indices], masks.as_labels(rows, labels)[0]
            form = replace(form, lists=flags is None)
            order, mask = (list(range(len(labels))), listed[mask]) if flags is None else (None, flags[mask])
        else:
            order = None
            if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
                raise DataError(f"Column {name} must hold a flag for each action, or a list of the allowed ones.")
            if isinstance(source, list):
                order = masks.columns_by_name(source, labels)
        if order is None and in_order and labels[-1] < mask.shape[1]:
            columns[MASK] = Stored(mask.astype(self.mask_type or mask.dtype, copy=False))
            columns["action"] = Stored(actions)
            return replace(spec, mask=form)
        if order is None and not choices and len(labels) == mask.shape[1]:
            order = list(range(len(labels)))
        order = order or masks.columns_by_use(name, mask[taken] != 0, indices[taken], labels)
        columns[MASK], columns["action"] = Stored(np.ascontiguousarray(mask[:, order] != 0)), Stored(indices)
        numbered = labels == list(range(len(labels))) and not form.lists
        return replace(spec, mask=replace(form, order=tuple(order))).with_choices(() if numbered else labels)


def _changed(column: Column, change: Callable[[np.ndarray], np.ndarray]) -> Column:
    return Stored(change(column.array)) if isinstance(column, Stored) else Mapped(column, change)


def _sorted_codes(block: np.ndarray, lookups: dict[int, np.ndarray]) -> np.ndarray:
    flat = block[:, None] if block.ndim == 1 else block
    for place, lookup in lookups.items():
        flat[:, place] = lookup[flat[:, place].astype(np.int64)]
    return block
