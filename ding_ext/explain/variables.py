"""The single values of an observation, under the names and in the units that the user knows them by."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ding_ext.spec.features import Category, Constant, Feature, Image, Time
from ding_ext.spec.spec import Spec

#: A wider array, such as an embedding, is one variable.
_WIDEST = 512


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    feature: Feature
    #: Its columns in a flattened observation. An image or a wide array has many, and any other variable has one.
    columns: np.ndarray
    #: How many steps ago it was.
    lag: int = 0

    @property
    def is_single(self) -> bool:
        return len(self.columns) == 1

    @cached_property
    def labels(self) -> dict[float, Any]:
        """A category's, by the value that is stored for each. A number has none."""
        labels = self.feature.categories if isinstance(self.feature, Category) else ()
        return dict(enumerate(labels)) if labels and self.feature.is_text else {each: each for each in labels}

    @property
    def is_time(self) -> bool:
        return isinstance(self.feature, Time)

    def cell(self, value: float) -> Any:
        """A stored value as plain data. None is a gap, or a label that the spec does not know."""
        if math.isnan(value):
            return None
        if self.is_time:
            return str(np.datetime64(round(value), "s")).replace("T", " ").removesuffix(" 00:00:00")
        return self.labels.get(value) if self.feature.is_text else plain_number(value)


def variables_of(spec: Spec, shapes: Mapping[str, Sequence[int]]) -> list[Variable]:
    """`shapes` has each part of one observation, in order."""
    found, start = [], 0
    for part, shape in shapes.items():
        places = start + np.arange(math.prod(shape)).reshape(shape)
        start += places.size
        for feature, columns in list(spec.values_of(part, places)) or [(Feature(part, tuple(shape)), places)]:
            columns = np.ravel(columns)
            if isinstance(feature, Constant):
                continue
            if len(columns) == 1 or len(columns) > _WIDEST or isinstance(feature, Image):
                found.append(Variable(feature.name, feature, columns))
                continue
            numbered = [f"{feature.name}[{place}]" for place in range(len(columns))]
            names = feature.names if len(feature.names) == len(columns) else numbered
            found += [Variable(name, feature, column) for name, column in zip(names, columns[:, None], strict=True)]
    return found


def plain_number(value: float) -> float | int:
    """Without the digits that float32 adds to a table's 0.1."""
    if float(value).is_integer():
        return int(value)
    return float(str(np.float32(value))) if np.float32(value) == value else float(value)


def shown(cell: Any) -> str:
    """A cell in a sentence."""
    if cell is None or cell == "":
        return "(missing)"
    if isinstance(cell, float):
        return f"{cell + 0.0:.4g}" if abs(cell) < 1000 or abs(cell) >= 1e15 else f"{cell:.0f}"
    if isinstance(cell, dict):
        return ", ".join(f"{name} {shown(part)}" for name, part in cell.items())
    return ", ".join(map(shown, cell)) if isinstance(cell, tuple | list) else str(cell)


def percent(share: float) -> str:
    """Neither 0% nor 100% unless it is so."""
    return (
        f"{100 * share:.2g}%" if 1e-6 < share < 0.095 else f"{share:.1%}" if 0.99 < share < 0.9999 else f"{share:.0%}"
    )
