"""Puts a policy's actions into an environment's action space, which may nest in `Dict` and `Tuple`."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from ding_ext.errors import DataError
from ding_ext.spec.labels import listed, order_by_name
from ding_ext.spec.parts import flattened
from ding_ext.tree import Tree, leaves, map_named, map_tree


def tree_of(space: spaces.Space[Any]) -> Tree:
    """The spaces inside it, nested as its values are."""
    if isinstance(space, spaces.Dict):
        return {name: tree_of(part) for name, part in space.items()}
    return tuple(map(tree_of, space)) if isinstance(space, spaces.Tuple) else space


def is_nested(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


class EnvActions:
    def __init__(self, space: spaces.Space[Any], parts: Sequence[str] = ()) -> None:
        """`parts` are the policy's names for its action's columns. Those of a `Dict` are matched by name."""
        self._spaces = tree_of(space)
        shapes = {name: part.shape or () for name, part in leaves(self._spaces).items()}
        ends = [0, *accumulate(map(math.prod, shapes.values()))]
        self._spans = {name: slice(*pair) for name, pair in zip(shapes, pairwise(ends), strict=True)}
        #: The space of each of the environment's columns, and the place of that column among the policy's.
        self.columns = [part for name, part in leaves(self._spaces).items() for _ in range(math.prod(shapes[name]))]
        self.order = list(range(ends[-1]))
        if is_nested(space) and parts:
            names = flattened(map_tree(lambda part: np.zeros((1, *(part.shape or ()))), self._spaces))
            order = order_by_name(_without_prefix(parts), _without_prefix(list(names)), "action's part")
            if order is None and isinstance(space, spaces.Dict):
                raise DataError(f"Its action has the parts {listed([*names])}, and the policy's {listed(parts)}.")
            self.order = order or self.order

    def shaped(self, actions: Any) -> Tree:
        """A batch in the space's structure, from an array or a DataFrame. One that nests already stays as it is."""
        if isinstance(actions, Mapping | tuple):
            return actions
        flat = np.asarray(actions).reshape(len(actions), -1)
        if not isinstance(self._spaces, dict | tuple):
            return _typed(flat, self._spaces) if flat.dtype == object else flat.reshape(-1, *self._spaces.shape or ())
        return map_named(lambda name, part: _typed(flat[:, self.order[self._spans[name]]], part), self._spaces)

    def taken(self, action: Tree) -> Tree:
        """One row of `shaped` as the environment gets it: within its bounds, and a label as a plain value."""

        def within(space: Any, values: Any) -> Any:
            values = values.clip(space.low, space.high) if _is_amount(space, values) else values
            return values if space.shape else np.asarray(values).item()

        return map_tree(within, self._spaces, action)

    def bounds(self) -> np.ndarray:
        """(2, columns) in the policy's order."""
        limits = [
            np.reshape([part.low, part.high], (2, -1))
            if isinstance(part, spaces.Box)
            else np.repeat([[-np.inf], [np.inf]], math.prod(part.shape or ()), 1)
            for part in leaves(self._spaces).values()
        ]
        return np.concatenate(limits, 1)[:, np.argsort(self.order)]


def mask_among(given: Any) -> Any:
    """An info's mask. For a nested action it may stand under its part's name, as `Space.sample` takes it."""
    flags = (
        [each for each in leaves(given).values() if np.ndim(each) == 1] if isinstance(given, Mapping | tuple) else []
    )
    return flags[0] if len(flags) == 1 else given


def _without_prefix(names: Sequence[str]) -> list[str]:
    """A table calls the parts of its nested action `action.mode`, and an environment `mode`."""
    return [re.sub(r"^actions?[._/]", "", name) for name in names]


def _is_amount(space: spaces.Space[Any], values: Any) -> bool:
    return isinstance(space, spaces.Box) and np.asarray(values).dtype != object


def _typed(flat: np.ndarray, space: spaces.Space[Any]) -> np.ndarray:
    """A label that is text stays text."""
    values = flat.reshape(len(flat), *(space.shape or ()))
    if any(isinstance(cell, str) for cell in flat[0]):
        return values
    numbers = values.astype(np.float64)
    return (numbers if np.dtype(space.dtype).kind == "f" else numbers.round()).astype(space.dtype)
