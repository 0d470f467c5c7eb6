"""The kinds of feature. A new one is a subclass of `Feature` in a file of its own, and a line in KINDS."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ding_ext.spec.features.base import Feature, Flag, Image
from ding_ext.spec.features.category import Category
from ding_ext.spec.features.constant import Constant
from ding_ext.spec.features.ordinal import Ordinal
from ding_ext.spec.features.time import Time

if TYPE_CHECKING:
    import pyarrow as pa

__all__ = ["KINDS", "Category", "Constant", "Feature", "Flag", "Image", "Ordinal", "Time", "recognise"]

#: By their stored names. A model's inputs come in this order, so a new kind goes last.
KINDS: dict[str, type[Feature]] = {
    kind.kind: kind
    for kind in (
        Feature,
        Flag,
        Image,
        Category,
        Ordinal,
        Time,
        Constant,
    )
}


def recognise(name: str, cells: pa.Array) -> Feature | None:
    """The feature of the first kind that claims a column with these first cells."""
    return next(filter(None, (kind.recognise(name, cells) for kind in KINDS.values())), None)
