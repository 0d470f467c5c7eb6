"""An ensemble of models of the columns that have a limit."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ding_ext.models.dynamics import MEMBERS, Steps
from ding_ext.models.fitting import Stages, fit_rows
from ding_ext.models.history import History
from ding_ext.models.networks import ensemble
from ding_ext.upload import send

_WIDTH, _SAMPLE, _STANDARD_ERRORS = 32, 20_000, 3
#: Gradients are those of a sigmoid that is at least this wide, as a share of the logits' standard deviation in the log.
_LEAST_WIDTH = 0.1


class LimitedColumns(nn.Module):
    """Each column's mean, given a step and the state that it led to.

    A flag such as "ended too hot" is a sharp function of the next state, and so is learned from few cases. How often it
    is raised then follows from the dynamics, which every row has taught. A column is modelled as a share of its logged
    range, under cross-entropy. That is calibrated for a rare flag, and its minimum is the mean for any other column.
    """

    def __init__(self, history: History, values: Tensor) -> None:
        """`values` are the log's, (N, columns)."""
        super().__init__()
        self.encoder, self.actions, self._earlier = history.encoder, history.actions, history.size
        low, high = values.aminmax(dim=0)
        self.low, self.span = nn.Buffer(low), nn.Buffer(high - low)
        self.usual_logit = nn.Buffer(self._shares(values).mean(0).logit(1e-6))
        self.temperature = nn.Buffer(torch.ones_like(low))
        #: For each column, whether the earlier steps help. Where they do not, they would blur a sharp flag.
        self.remembers = nn.Buffer(torch.zeros(len(low), dtype=torch.bool))
        sizes = [2 * self.encoder.outputs + self.actions.inputs, _WIDTH, _WIDTH, len(low)]
        self.network = ensemble(MEMBERS, sizes)
        self.with_history = ensemble(MEMBERS, [history.size + sizes[0], *sizes[1:]]) if history.size else None

    def fit(self, steps: Steps, values: Tensor, weights: Tensor, folds: Tensor, updates: int, stages: Stages) -> None:
        """Member k never sees the rows of fold k. `updates` are those of the dynamics."""
        columns, updates = [steps.state, steps.action, steps.next_state, values], updates // 3 + 100
        rows = torch.randperm(len(values))[:_SAMPLE]
        state, action, after, sampled = (send(each[rows], self.low.device) for each in columns)
        own, losses = (send(folds[rows], self.low.device), torch.arange(len(rows), device=self.low.device)), []
        for remembers in (False, True)[: 1 + bool(self._earlier)]:
            self.remembers.fill_(remembers)
            self.network.requires_grad_(not remembers)
            if self.with_history is not None:
                self.with_history.requires_grad_(remembers)
            fit_rows(self, columns, updates, stages("Learning the limited columns", updates), weights, folds)
            with torch.no_grad():
                losses.append(self._losses(state, action, after, sampled.expand(MEMBERS, -1, -1))[own])
        gain = losses[0] - losses[-1]
        self.remembers.copy_(gain.mean(0) > _STANDARD_ERRORS * gain.std(0, correction=0) / len(gain) ** 0.5)
        with torch.no_grad():
            logits = self._logits(state, action, after)
        self.temperature.copy_((_LEAST_WIDTH * logits.std(1, correction=0).mean(0)).clamp(min=1))

    def loss(self, state: Tensor, action: Tensor, next_state: Tensor, values: Tensor) -> Tensor:
        return self._losses(state, action, next_state, values).sum(2)

    def _losses(self, state: Tensor, action: Tensor, next_state: Tensor, values: Tensor) -> Tensor:
        logits = self._logits(state, action, next_state)
        return functional.binary_cross_entropy_with_logits(logits, self._shares(values), reduction="none")

    def forward(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        """(B, columns) on the CPU. Row i follows member i % MEMBERS, and both states have their history in front."""
        with torch.no_grad():
            return self.means(*(send(each, self.low.device) for each in (state, action, next_state))).cpu()

    def means(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        """As `forward`, on its own device. Gradients are smoothed, as few steps lie at the edge of a sharp flag."""
        step = state, action, next_state[:, self._earlier :]
        logits = self._logits(*(each.unflatten(0, (-1, MEMBERS)).transpose(0, 1) for each in step))
        smooth = (logits / self.temperature).sigmoid()
        shares = logits.detach().sigmoid() + (smooth - smooth.detach())
        return shares.transpose(0, 1).flatten(0, 1) * self.span + self.low

    def _logits(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        inputs = torch.cat([self.encoder(state), self.actions.encode(action), self.encoder(next_state)], -1)
        logits = self.network(inputs[..., self._earlier :])
        if self.with_history is not None:
            logits = logits + self.remembers * self.with_history(inputs)
        return logits + self.usual_logit

    def _shares(self, values: Tensor) -> Tensor:
        return (values - self.low) / self.span.where(self.span > 0, 1)
