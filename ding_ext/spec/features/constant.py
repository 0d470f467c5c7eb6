"""The one feature of a log that has none, such as a plain bandit's."""

from __future__ import annotations

from collections.abc import Sequence

from ding_ext.spec.features.base import Encoder, Feature


class Constant(Feature):
    """A log stores zeros for it, and the model gets a one, whatever the value. No caller has to pass it."""

    kind = "constant"
    holds = "nothing"
    standardised = False

    @classmethod
    def encoder(cls, features: Sequence[Feature]) -> Encoder:
        import torch

        return lambda values: torch.ones_like(values, dtype=torch.float32)

    def describe(self) -> str:
        return "the log has no features, so the policy acts alike on every row"
