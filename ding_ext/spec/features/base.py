"""A number, or an array of numbers: the plain feature, whose methods the other kinds override.

A feature has three forms. Its *cells* are what a file or a user gives. Its *values* are the numbers that a log stores
for those. The model's *inputs* are made from the values. torch is imported late, as a stream's workers need none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from ding_ext.cells import arrays
from ding_ext.errors import DataError, warn_once
from ding_ext.spec.labels import UNSEEN, listed, order_by_name, places_in

if TYPE_CHECKING:
    from torch import Tensor

#: From (..., features) values to (..., inputs) float32.
Encoder = Callable[["Tensor"], "Tensor"]
#: From a block of one log's values to another's, with the same shape.
Converter = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Feature:
    kind: ClassVar[str] = "number"
    #: What its cells hold. Two logs must agree on that.
    holds: ClassVar[str] = "numbers"
    #: Whether the model gets the value itself, standardised, besides what `encoder` makes of it.
    standardised: ClassVar[bool] = True
    #: Whether its values need float64.
    precise: ClassVar[bool] = False
    #: A value of this size or more is refused, with the sentence `expects`.
    limit: ClassVar[float] = math.inf
    expects: ClassVar[str] = "A policy takes finite numbers, and a gap only as a whole cell of a table."

    #: A table's column, or a part of the observation such as `obs/arm`.
    name: str
    shape: tuple[int, ...] = ()
    #: The labels or levels that the model knows, for the kinds that have them.
    categories: tuple[Any, ...] = ()
    #: Whether the log has missing readings here, which it stores as NaN. The model then gets a flag for them.
    gaps: bool = False
    #: What the log calls each of its numbers, such as a robot's joints; or, of a task id, each task.
    names: tuple[str, ...] = ()

    @classmethod
    def recognise(cls, name: str, cells: pa.Array) -> Feature | None:
        """Claim a table's column by its first cells. The reader then stores what `read` gives."""
        return None

    @classmethod
    def encoder(cls, features: Sequence[Feature]) -> Encoder | None:
        """What makes further inputs of these features, all of this kind, at once. It must be traceable."""
        return None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_text(self) -> bool:
        return self.holds == "text"

    @property
    def names_its_values(self) -> bool:
        return self.size == 1 and len(self.names) > 1

    def read(self, cells: pa.Array) -> np.ndarray:
        """From cells to values."""
        return arrays.values(self.name, cells) if self.shape else arrays.numbers_or_gaps(self.name, cells)

    def cells_of(self, values: np.ndarray) -> np.ndarray:
        """From values back to cells."""
        return values

    def coarse(self, values: np.ndarray) -> np.ndarray:
        """For a kind that is not `standardised`: few distinct values that mean much the same, for a learned model."""
        return values

    def warn_of_new_values(self, values: np.ndarray) -> None:
        if not self.gaps and not self.shape and np.isnan(values).any():
            warn_once(f"{self.name} has gaps, and the policy has seen none there. They are filled with the mean.")

    def examples(self, near_mean: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Values to try an export on, given random numbers with this feature's mean and spread."""
        return np.where(random.random(near_mean.shape) < 0.3, np.nan, near_mean) if self.gaps else near_mean

    def joined(self, other: Feature) -> Feature:
        """The feature that covers this one and its match in another log."""
        new_tasks = [name for name in other.names if self.names_its_values and name not in self.names]
        return replace(self, gaps=self.gaps or other.gaps, names=(*self.names, *new_tasks))

    def converter(self, source: Feature) -> Converter | None:
        """What turns the values of its match in another log into its own; None if they are the same."""
        if (source.holds, source.size) != (self.holds, self.size):
            found, needed = (f"{each.holds} {list(each.shape) or ''}".strip() for each in (source, self))
            advice = f" To read it as text, pass --column category={source.name}." if self.is_text else ""
            raise DataError(f"The feature {self.name} holds {found} in this log, and should hold {needed}.{advice}")
        if source.gaps:
            self.warn_of_new_values(np.array(np.nan))
        if not source.names or not self.names or source.names == self.names[: len(source.names)]:
            return None
        if self.names_its_values:
            return recoder(source.names, self.names)
        order = order_by_name(source.names, self.names, f"part of {self.name}")
        return None if order is None else lambda values: values[..., order]

    def describe(self) -> str:
        """How it is understood, as `inspect` and `train` say it."""
        noun = f"{self.kind}s, {list(self.shape)}" if self.shape else f"a {self.kind}"
        return noun + (", with gaps that are filled and flagged" if self.gaps else "") + self._listed_names()

    def describe_input(self) -> dict[str, Any]:
        """What an export's description says of it."""
        return {"name": self.name, "shape": list(self.shape), "may_be_nan": self.gaps}

    def _listed_names(self) -> str:
        return f" ({listed(self.names)})" if self.names else ""


class Flag(Feature):
    kind = "flag"


class Image(Feature):
    kind = "image"

    def describe(self) -> str:
        return f"an image, {list(self.shape)}"


def recoder(source: Sequence[str], target: Sequence[str]) -> Converter:
    """From indices into `source` to indices of the same labels in `target`."""
    lookup = np.append(places_in(target, source), UNSEEN)  # so that UNSEEN stays so
    return lambda values: lookup[values.astype(np.int64)]
