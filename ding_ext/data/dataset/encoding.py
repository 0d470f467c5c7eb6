"""Categories as one-hot vectors, and gaps as the mean with a flag beside it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from ding_ext.spec.spec import Spec, from_json
from ding_ext.upload import send


@dataclass(frozen=True)
class Encoding:
    """Places along the last axis of one part of the observation."""

    numbers: Tensor
    gaps: Tensor
    #: A category's place, once for each of its codes.
    categories: Tensor
    codes: Tensor
    #: Whether the part is a single value, with no axis of its own.
    single: bool

    def __call__(self, values: Tensor) -> Tensor:
        """Numbers come standardised, so that zero is their mean."""
        values = values[..., None] if self.single else values

        def taken(places: Tensor) -> Tensor:
            return values.index_select(-1, send(places, values.device))

        parts = []
        if len(self.numbers):
            numbers = taken(self.numbers)
            parts.append(numbers.masked_fill(numbers.isnan(), 0))
        if len(self.gaps):
            parts.append(taken(self.gaps).isnan().float())
        if len(self.categories):
            parts.append((taken(self.categories) == send(self.codes, values.device)).float())
        return torch.cat(parts, -1)


@lru_cache(maxsize=32)
def encodings(schema: str, single: bool) -> dict[str, Encoding]:
    """For each part of the observation that needs one. `single` says that a table's is one value with no axis."""
    meaning = from_json(schema)
    if meaning.table:
        needed = any(each.categories or each.gaps for each in meaning.features)
        return {"obs": _encoding(meaning, single)} if needed else {}
    return {each.name: _encoding(Spec((each,)), True) for each in meaning.features if each.categories}


def _encoding(schema: Spec, single: bool) -> Encoding:
    numbers, gaps, categories, codes = (list[int]() for _ in range(4))
    for feature, span in schema.spans():
        numbers += [] if feature.categories else range(span.start, span.stop)
        gaps += [span.start] if feature.gaps else []
        categories += [span.start] * len(feature.categories)
        codes += feature.codes
    places = partial(torch.tensor, dtype=torch.int64)
    return Encoding(places(numbers), places(gaps), places(categories), torch.tensor(codes, dtype=torch.float32), single)
