"""Finds the features that a dotted path names, such as `c.user.age`, in nested records."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ding_ext.errors import DataError
from ding_ext.spec.features import Feature
from ding_ext.spec.labels import tidy
from ding_ext.spec.spec import Spec


def nested_features(spec: Spec, names: Iterable[Any]) -> list[Feature]:
    """The features with a dotted name that are not among these flat columns."""
    flat = {tidy(str(name)) for name in names}
    return [each for each in spec.features if "." in each.name and tidy(each.name) not in flat]


def cell_of(feature: Feature, record: Mapping[Any, Any]) -> Any:
    """None for a gap. A missing key is one only if the feature is text, or has gaps in the log."""
    cell = _at(record, feature.name)
    if cell is None and not (feature.gaps or feature.is_text):
        raise DataError(f"The policy needs a column or a nested field {feature.name}. It got: {list(record)}.")
    return cell


def _at(value: Any, path: str) -> Any:
    """A key may have dots of its own. A list is entered by an index, or else stands for its elements."""
    if isinstance(value, Mapping):
        if path in value:
            return value[path]
        found = (_at(value[key], path.removeprefix(f"{key}.")) for key in value if path.startswith(f"{key}."))
        return next((cell for cell in found if cell is not None), None)
    if isinstance(value, str) or not isinstance(value, Sequence | np.ndarray):
        return None
    if path.partition(".")[0].isdecimal():
        return _at({str(index): each for index, each in enumerate(value)}, path)
    cells = [_at(each, path) for each in value]
    return cells if len(cells) > 1 else next(iter(cells), None)
