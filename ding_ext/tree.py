"""Observations nest in dicts and tuples; anything else is a leaf."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy import ndarray

Tree = Any


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply the function to each leaf, together with the leaves at the same place in the other trees."""
    if type(tree) is dict and not others:  # the usual case, met for every batch
        return {
            key: function(part) if type(part) is ndarray else map_tree(function, part) for key, part in tree.items()
        }
    if isinstance(tree, Mapping):
        return {key: map_tree(function, value, *(other[key] for other in others)) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_tree(function, *values) for values in zip(tree, *others, strict=True))
    return function(tree, *others)


def map_named(function: Callable[[str, Any], Any], tree: Tree, name: str = "") -> Tree:
    """Apply the function to each leaf and its name, such as `obs/arm/0`."""
    prefix = f"{name}/" if name else ""
    if isinstance(tree, Mapping):
        return {key: map_named(function, value, f"{prefix}{key}") for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_named(function, value, f"{prefix}{index}") for index, value in enumerate(tree))
    return function(name, tree)


def leaves(tree: Tree, name: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_named(found.__setitem__, tree, name)
    return found


def stack_rows(rows: list[Tree], stack: Callable[[list[Any]], Any]) -> Tree:
    """One tree of stacked leaves from a list of trees."""
    return map_tree(lambda *values: stack(list(values)), *rows)


def slice_rows(tree: Tree, rows: Any) -> Tree:
    return map_tree(lambda values: values[rows], tree)
