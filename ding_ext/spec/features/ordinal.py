"""A lone number that takes few values. It may be an amount, such as a stock, or a code, such as a grid's cell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ding_ext.errors import warn_once
from ding_ext.spec.features.base import Encoder, Feature
from ding_ext.spec.labels import listed

if TYPE_CHECKING:
    from torch import Tensor


class Ordinal(Feature):
    """The model gets the number, and a one-hot vector of its level in `categories`.

    A value between two levels shares the one between them in proportion. So each level can have an action of its own,
    as a code needs, and a value that the log never had acts like its neighbours, as an amount needs.
    """

    kind = "ordinal"

    @classmethod
    def encoder(cls, features: Sequence[Feature]) -> Encoder:
        import torch

        from ding_ext.upload import send

        owners = torch.tensor([index for index, each in enumerate(features) for _ in each.categories])
        levels = torch.tensor([level for each in features for level in each.categories], dtype=torch.float64)
        # The distance to the next level down and up. Beyond the first and the last, the one stays with those.
        below = torch.tensor(np.concatenate([np.diff(each.categories, prepend=-np.inf) for each in features]))
        above = torch.tensor(np.concatenate([np.diff(each.categories, append=np.inf) for each in features]))

        def interpolated_one_hot(values: Tensor) -> Tensor:
            device = values.device
            distance = values.double().index_select(-1, send(owners, device)) - send(levels, device)
            away = torch.maximum(distance / send(above, device), -distance / send(below, device)).float()
            return (1 - away).clamp(min=0).masked_fill(distance.isnan(), 0)

        return interpolated_one_hot

    def warn_of_new_values(self, values: np.ndarray) -> None:
        super().warn_of_new_values(values)
        unseen = ~np.isin(values.astype(np.float32), np.array(self.categories, np.float32)) & ~np.isnan(values)
        if unseen.any():
            warn_once(
                f"{self.name} has {values[unseen][0]:g}, which the policy has never seen. "
                "It acts as for the nearest values that it knows."
            )

    def examples(self, near_mean: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return random.choice(self.categories, near_mean.shape)

    def describe(self) -> str:
        levels = listed([f"{level:g}" for level in self.categories])
        return f"a number or a code, with {len(self.categories)} values: {levels}"
