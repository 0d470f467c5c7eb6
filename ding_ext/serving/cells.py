"""A row as the log keeps it: all that was sent, with each feature as the policy has read it.

Clients spell a number, a time or a column's name in many ways. The log has one, so no row can make it unreadable.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ding_ext.spec.features import Feature, Time
from ding_ext.spec.fields import cell_of
from ding_ext.spec.inputs import Observation
from ding_ext.spec.labels import UNSEEN, tidy
from ding_ext.spec.spec import Spec
from ding_ext.tree import Tree, map_tree


class Cells:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        #: For each feature, the types of the cells that are kept as they came.
        self._plain = {each.name: _plain_types(each) for each in spec.features if not spec.is_featureless}

    def __call__(self, row: Mapping[str, Any], observation: Observation, index: int) -> Mapping[str, Any]:
        """The row has that place in the observation. Of stacked frames, the last is kept."""
        odd = {name for name, types in self._plain.items() if type(row.get(name, ...)) not in types}
        if self._spec.table and not odd:
            return row
        place = (index, *[-1] * len(observation.axes))
        obs = map_tree(lambda part: part.numpy()[place], observation.obs)
        if not self._spec.table:
            parts = obs if isinstance(obs, Mapping) else ()
            return {**{name: cell for name, cell in row.items() if name not in parts}, "obs": _as_lists(obs)}
        found = self._spec.values_of("obs", obs)
        return {**row, **{each.name: _cell(each, values, row) for each, values in found if each.name in odd}}


def _plain_types(feature: Feature) -> tuple[type, ...]:
    if feature.shape or isinstance(feature, Time):
        return ()
    return (str, type(None)) if feature.is_text else (int, float, type(None))


def _cell(feature: Feature, values: Any, row: Mapping[str, Any]) -> Any:
    value = values.reshape(feature.shape).tolist()
    if not feature.is_text:
        return value
    if value != UNSEEN:
        return feature.categories[int(value)]
    respelled = (cell for name, cell in row.items() if tidy(name) == tidy(feature.name))
    cell = next(respelled, cell_of(replace(feature, gaps=True), row))
    return cell if isinstance(cell, str | None) else json.dumps(cell)


def _as_lists(tree: Tree) -> Any:
    if isinstance(tree, Mapping | tuple):
        parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {str(name): _as_lists(part) for name, part in parts}
    return tree.tolist()
