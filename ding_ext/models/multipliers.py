"""A Lagrange multiplier for each limit, under feedback control (Stooke and others, 2020)."""

import torch
from torch import Tensor, nn

from ding_ext.models.dynamics import MEMBERS

#: The controller's gains, on the logarithm of a multiplier, which may have to span orders of magnitude.
_PROPORTIONAL, _INTEGRAL, _DAMPING = 0.7, 0.04, 4.0
_LARGEST_ERROR, _LEAST_LOG, _MOST_LOG = 2.0, -8.0, 4.0
#: How far a measurement moves the averages: of a column's mean, and of each member's departure from that.
_FAST, _SLOW = 0.3, 0.02
#: The error that all members share, as a share of a column's standard deviation at its limit.
_SHARED_ERROR = 0.01
#: A margin takes at most this share of the room between a limit and the column's lowest value.
_WIDEST = 0.8


class Multipliers(nn.Module):
    """Each rises while its column's mean a step, plus a margin for the models' error, is over the limit."""

    def __init__(self, values: Tensor, most: Tensor) -> None:
        """`values` are the log's, (N, limits)."""
        super().__init__()
        low, high = values.aminmax(dim=0)
        std = values.std(0, correction=0)
        self.most, self.std = nn.Buffer(most, persistent=False), nn.Buffer(std.where(std > 0, 1))
        self.room = nn.Buffer((most - low).clamp(min=0), persistent=False)
        # A column with a mean at its limit can vary no more than this, and a flag varies just so.
        at_limit = (self.room * (high - most)).clamp(min=0).sqrt()
        self.shared_error = nn.Buffer(_SHARED_ERROR * at_limit.minimum(std), persistent=False)
        self.mean, self.integral = nn.Buffer(most.clone()), nn.Buffer(torch.zeros_like(most))
        self.departures = nn.Buffer(torch.zeros(MEMBERS, len(most)))
        #: What one unit of each column costs, in units of the reward's size.
        self.prices = nn.Buffer(1 / self.std)
        #: A factor on those, above 1 where the rollouts in hand are over the limit.
        self.damping = nn.Buffer(torch.ones_like(most))

    def damp(self, means: Tensor) -> None:
        """`means` are the (limits,) of the rollouts in hand.

        `update` measures averaged weights, which lag. On that alone, a choice between two labels would swing from all
        of one to all of the other.
        """
        self.damping.copy_((_DAMPING * (means - self.most) / self.std).clamp(-_LARGEST_ERROR, _LARGEST_ERROR).exp())

    def update(self, means: Tensor, margin: float) -> None:
        """`means` are a new measurement by each member, (MEMBERS, limits). `margin` is in standard errors."""
        self.mean.lerp_(means.mean(0), _FAST)
        self.departures.lerp_(means - means.mean(0), _SLOW)
        variance = self.departures.square().sum(0) / (MEMBERS - 1)
        reserve = (margin * (variance + self.shared_error.square()).sqrt()).minimum(_WIDEST * self.room)
        unit = (self.room - reserve).clamp(self.std / 1000, self.std)
        error = ((self.mean + reserve - self.most) / unit).clamp(-_LARGEST_ERROR, _LARGEST_ERROR)
        self.integral.add_(_INTEGRAL * error).clamp_(_LEAST_LOG, _MOST_LOG)
        self.prices.copy_((self.integral + _PROPORTIONAL * error).exp() / self.std)
