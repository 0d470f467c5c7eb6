"""The drift of a bandit log's rewards over time, which must not be credited to the actions that were then in use."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ding_ext.algorithms.batches import BatchSpec
from ding_ext.algorithms.settings import Setting
from ding_ext.data.dataset.views import Batch
from ding_ext.protocols import Config
from ding_ext.settings import lookup

#: The trend has a knot for about this many rows, within these bounds.
_ROWS_A_KNOT, _FEWEST_KNOTS, _MOST_KNOTS = 16, 2, 512

TIME_KNOTS = Setting(
    lambda log: min(max(len(log.returns) // _ROWS_A_KNOT, _FEWEST_KNOTS), _MOST_KNOTS) * (log.bandit and log.timed),
    "knots of the rewards' trend over time: up to 512 for a bandit log with times, and otherwise 0",
    kind=int,
    at_least=0,
)


class Trend(nn.Module):
    """A piecewise linear part of the reward that all actions share. So a policy needs no time to choose among them."""

    def __init__(self, knots: int, gain: float = 1.0) -> None:
        """With no knots it has no weights, and changes nothing. `gain` multiplies the speed at which it learns."""
        super().__init__()
        self.knots, self.gain = knots, gain
        if knots:
            self.levels = nn.Parameter(torch.zeros(knots))

    def removed(self, batch: Batch) -> Tensor:
        """The batch's rewards, less the trend at their times."""
        if not self.knots or "time" not in batch:
            return batch["reward"]
        places = (batch["time"][:, None] + 1) * (self.knots - 1) / 2
        nearness = 1 - (places - torch.arange(self.knots, device=places.device)).abs()
        return batch["reward"] - self.gain * (nearness.clamp(min=0) * (self.levels - self.levels.mean())).sum(1)


def with_time(spec: BatchSpec, cfg: Config) -> BatchSpec:
    return replace(spec, time=True) if lookup(cfg, "model.time_knots") else spec
