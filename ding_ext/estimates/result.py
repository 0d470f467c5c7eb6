"""What a comparison of a policy with a log has found."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ding_ext.estimates.estimators import Estimate
from ding_ext.estimates.objective import Objective
from ding_ext.estimates.verdict import (
    TOO_CLOSE,
    verdict_of,
)


@dataclass(frozen=True)
class Result:
    """All in the log's rewards, so that a cost is negative and a positive improvement is good."""

    objective: Objective
    episodes: int
    logged: float
    policy: Estimate
    improvement: Estimate
    #: Each estimator's own figure for the policy's return.
    by_estimator: dict[str, Estimate] = field(default_factory=dict)
    #: What each estimator makes of the log's own policy.
    checks: dict[str, float] = field(default_factory=dict)
    share_outside: float | None = None
    departures: dict[str, Any] | None = None

    @classmethod
    def unknown(cls, objective: Objective, returns: np.ndarray, reason: str) -> Result:
        return cls(
            objective, len(returns), float(returns.mean()), Estimate(warnings=[reason]), Estimate(warnings=[reason])
        )

    @property
    def verdict(self) -> str:
        return verdict_of(self.improvement)

    @property
    def advice(self) -> list[str]:
        """Why it is unclear, and what would help."""
        return self.improvement.warnings or ([TOO_CLOSE] if self.verdict == "unclear" else [])

    def as_cost(self) -> Result:
        by_estimator = {name: each.as_cost() for name, each in self.by_estimator.items()}
        checks = {name: -each for name, each in self.checks.items()}
        return replace(
            self, logged=-self.logged, policy=self.policy.as_cost(), by_estimator=by_estimator, checks=checks
        )
