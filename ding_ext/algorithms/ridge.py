"""What the linear policies for bandit logs share: shrunk slopes, a trend over time, and averaged weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.budget import MARGIN, ContinuousBudget, DiscreteBudget, budget_for
from ding_ext.algorithms.settings import DISCOUNT, N_STEP, Setting, batch_size, learning_rate
from ding_ext.algorithms.trend import TIME_KNOTS
from ding_ext.data.dataset.views import Batch

_USUAL_ROWS = 10_000


class Ridge(Algorithm):
    offline_only = "Its penalties are sized for a fixed log."
    settings = {
        "learn.batch_size": batch_size(1024),
        "learn.shrinkage": Setting(
            100.0, "rows' worth of belief that all actions have the same slopes; .inf gives one action", at_least=0
        ),
        "learn.rows": Setting(
            lambda log: len(log.returns), "the log's episodes, which the penalties go by", kind=int, at_least=1
        ),
        "learn.learning_rate": learning_rate(0.02, "all weights"),
        "learn.discount_factor": DISCOUNT,
        "nstep": N_STEP,
        "model.time_knots": TIME_KNOTS,
        **MARGIN,
    }

    def set_up(self) -> None:
        self.averaged = copy.deepcopy(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), self.cfg.learn.learning_rate)
        self.age = nn.ParameterList([nn.Parameter(torch.zeros((), device=self.device), requires_grad=False)])
        kind = DiscreteBudget if self.actions == "discrete" else ContinuousBudget
        self.budget = budget_for(self.cfg, kind, self.device)

    @property
    def _rows(self) -> int:
        return self.cfg.learn.get("rows", _USUAL_ROWS)

    @property
    def _scale(self) -> Any:
        """In these units the loss is as well conditioned at any shrinkage, and an infinite one is exact."""
        return (1 + self.cfg.learn.shrinkage / self._rows) ** -0.5

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.step(self.optimizer, losses["total_loss"])
        # The average spans most of the run, so the batches' noise fades with no schedule for the learning rate.
        self.follow(self.averaged, self.model, 3 / (self.age[0].add_(1) + 2))
        return losses
