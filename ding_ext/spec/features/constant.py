"""The one feature of a log that has none, such as a plain bandit's."""

from __future__ import annotations

from ding_ext.spec.features.base import Feature


class Constant(Feature):
    """A log stores zeros for it, so that a model has an input. No caller has to pass it."""

    kind = "constant"

    def describe(self) -> str:
        return "the log has no features, so the policy acts alike on every row"
