"""What the linear policies for bandit logs share: shrunk slopes, a trend over time, and averaged weights."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.budget import MARGIN, ContinuousBudget, DiscreteBudget, budget_for
from ding_ext.algorithms.settings import DISCOUNT, N_STEP, Setting, batch_size, learning_rate
from ding_ext.algorithms.trend import TIME_KNOTS
from ding_ext.data.dataset.views import Batch

_USUAL_ROWS = 10_000
#: A label counts as logged at least this log of a share of the time, which keeps its penalty finite.
_LEAST_LOG_SHARE = -30.0
#: A rare label's logit has much further to go than any standardised value.
_LOGIT_GAIN = 8.0


def shrunk(layer: nn.Linear, obs: Tensor, scale: Any) -> Tensor:
    """For a layer whose slopes are stored divided by `scale`."""
    return linear(obs, scale * layer.weight, layer.bias)


def logits_of(layer: nn.Linear, obs: Tensor, scale: Any) -> Tensor:
    return _LOGIT_GAIN * shrunk(layer, obs, scale)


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
        "learn.caution": Setting(1.0, "standard errors taken off each label's value", at_least=0),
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
        self.budget = None if self.cfg.model.get("label_counts") else budget_for(self.cfg, kind, self.device)

    @property
    def _rows(self) -> int:
        return self.cfg.learn.get("rows", _USUAL_ROWS)

    @property
    def _scale(self) -> Any:
        """In these units the loss is as well conditioned at any shrinkage, and an infinite one is exact."""
        return (1 + self.cfg.learn.shrinkage / self._rows) ** -0.5

    def _caution(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """For each label, errors of a mean over as many rows as take it in states like this."""
        logits = logits if mask is None else logits.masked_fill(~mask, -math.inf)
        errors = (-logits.log_softmax(1).clamp(min=_LEAST_LOG_SHARE) / 2).exp() / self._rows**0.5
        return self.cfg.learn.caution * errors

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.step(self.optimizer, losses["total_loss"])
        # The average spans most of the run, so the batches' noise fades with no schedule for the learning rate.
        self.follow(self.averaged, self.model, 3 / (self.age[0].add_(1) + 2))
        return losses
