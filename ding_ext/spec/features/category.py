"""One of a set of labels, which the model gets as a one-hot vector. An unseen label is all zeros."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ding_ext.cells.spelling import as_labels
from ding_ext.errors import warn_once
from ding_ext.spec.features.base import Converter, Encoder, Feature, recoder
from ding_ext.spec.labels import UNSEEN, listed, places_in, union

if TYPE_CHECKING:
    from torch import Tensor

MOST_CATEGORIES = 1000


class Category(Feature):
    """A log stores a text by its index in `categories`, and a numeric id, such as a task's, as it is."""

    kind = "category"
    standardised = False

    @classmethod
    def encoder(cls, features: Sequence[Feature]) -> Encoder:
        import torch

        from ding_ext.upload import send

        owners = torch.tensor([index for index, each in enumerate(features) for _ in each.categories])
        codes = torch.tensor([code for each in features for code in _codes(each)], dtype=torch.float32)

        def one_hot(values: Tensor) -> Tensor:
            return (values.float().index_select(-1, send(owners, values.device)) == send(codes, values.device)).float()

        return one_hot

    @property
    def holds(self) -> str:  # type: ignore[override]
        return "text" if isinstance(self.categories[0], str) else "numbers"

    def read(self, cells: pa.Array) -> np.ndarray:
        if not self.is_text:
            return super().read(cells)
        encoded = as_labels(cells).dictionary_encode()
        labels = encoded.dictionary.to_pylist()
        self._warn_of_unseen(labels)
        return places_in(self.categories, labels)[encoded.indices.to_numpy()].astype(np.float64)

    def cells_of(self, values: np.ndarray) -> np.ndarray:
        return np.array([*self.categories, None], object)[values.astype(np.int64)] if self.is_text else values

    def warn_of_new_values(self, values: np.ndarray) -> None:
        if not self.is_text:
            self._warn_of_unseen(np.unique(values).tolist())

    def examples(self, near_mean: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return random.choice(_codes(self), near_mean.shape)

    def joined(self, other: Feature) -> Feature:
        return replace(super().joined(other), categories=union(self.categories, other.categories))

    def converter(self, source: Feature) -> Converter | None:
        of_ids = super().converter(source)
        if not self.is_text or source.categories == self.categories:
            return of_ids
        self._warn_of_unseen(source.categories)
        return recoder(source.categories, self.categories)

    def describe(self) -> str:
        return f"a category, one of {len(self.categories)}: {listed(self.categories)}{self._listed_names()}"

    def describe_input(self) -> dict[str, Any]:
        return {"name": self.name, "shape": list(self.shape), "categories": list(self.categories)}

    def _warn_of_unseen(self, labels: Sequence[Any]) -> None:
        for index in np.flatnonzero(places_in(self.categories, labels) == UNSEEN)[:3]:
            warn_once(
                f"{self.name} has {labels[index]!r}, which the policy has never seen. "
                "It counts as none of the known categories."
            )


def _codes(feature: Feature) -> list[int]:
    """The value that a log stores for each category."""
    return list(range(len(feature.categories)) if feature.is_text else feature.categories)
