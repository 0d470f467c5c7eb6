"""An episode's age, or the date, as an input of the models.

Machines wear out, and a campaign raises both the sales and the offers. A model that knows neither credits the action.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ding_ext.data.episodes.clock import usual

#: Time is cut into at most this many periods, with at least this many rows each on average.
_MOST_PERIODS, _ROWS_A_PERIOD = 512, 10
#: A slow change shows sooner in a few long periods.
_LONG_PERIODS = 8
#: Periods differ if they explain this share of a variance, and this many standard errors more than chance would.
_LEAST_GAIN, _STANDARD_ERRORS = 0.005, 6
_MOST_ACTION_INPUTS = 4


class Clock(nn.Module):
    """Its inputs are the time, from -1 to 1, and the logger's mean action at that time, if that varies.

    Given that mean, a model compares the actions within one period, however brief. Time stops at the log's latest.
    """

    def __init__(self, times: np.ndarray, goes_on: np.ndarray, rows: Tensor, actions: Tensor) -> None:
        """Each row's time, which must vary, and whether its episode goes on; and the encoded actions of some `rows`."""
        super().__init__()
        span, waits = float(np.ptp(times)), np.diff(times)[goes_on[:-1]]
        self._tick, wait = 2 * float(waits.sum()) / max(len(waits), 1) / span, usual(waits)
        self._periods = 1 + max(min(round(span / (wait or span)), _MOST_PERIODS, len(rows) // _ROWS_A_PERIOD), 1)
        #: (N, 1) the log's times.
        self.logged = torch.tensor(2 * (times - times.min()) / span - 1, dtype=torch.float32)[:, None]
        periods = self._period(self.logged[rows])
        shares = _explained(actions, periods)
        varying = shares.argsort(descending=True)[: min(int(shares.count_nonzero()), _MOST_ACTION_INPUTS)]
        actions, shares = ((actions - actions.mean(0)) / actions.std(0))[:, varying], shares[varying]
        counts, sums = _totals(actions, periods, self._periods)
        self._means = nn.Buffer(sums / (counts + (1 - shares) / shares).clamp(min=1) / shares.sqrt(), persistent=False)
        self.size = 1 + len(varying)

    def forward(self, time: Tensor) -> Tensor:
        """(..., size) from (..., 1)."""
        return torch.cat([time, self._means[self._period(time)]], -1)

    def advanced(self, inputs: Tensor) -> Tensor:
        return self((inputs[..., :1] + self._tick).clamp(max=1))

    def explains(self, errors: Tensor, rows: Tensor) -> bool:
        """Say whether any of a model's out-of-fold errors at these rows depends on the time."""
        times = self.logged[rows]
        long = torch.bucketize(times[:, 0], times.quantile(torch.arange(1, _LONG_PERIODS) / _LONG_PERIODS))
        return any(bool(_explained(errors, periods).any()) for periods in (long, self._period(times)))

    def _period(self, time: Tensor) -> Tensor:
        return ((time[..., 0] + 1) / 2 * (self._periods - 1)).round().long()


def _totals(values: Tensor, periods: Tensor, count: int) -> tuple[Tensor, Tensor]:
    sums = values.new_zeros(count, values.shape[1]).index_add_(0, periods, values)
    return torch.bincount(periods, minlength=count)[:, None], sums


def _explained(values: Tensor, periods: Tensor) -> Tensor:
    """For each column, the share of its variance that lies between periods; 0 if that is slight, or may be chance."""
    places = periods.unique(return_inverse=True)[1]
    centred, degrees = values - values.mean(0), int(places.max())
    variance = centred.square().mean(0).clamp(min=1e-12)
    counts, sums = _totals(centred, places, degrees + 1)
    excess = (sums.square() / counts).sum(0) / variance - degrees
    kurtosis = (centred.square() / variance).square().mean(0)  # a rare event makes a small period stand out
    chance = (2 * degrees + (kurtosis - 3).clamp(min=0) * (1 / counts).sum()).sqrt()
    share = excess / len(values)
    return share * ((excess > _STANDARD_ERRORS * chance) & (share * variance > _LEAST_GAIN))
