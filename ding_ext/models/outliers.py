"""Which values are so far from the rest that they must not set a scale, and which lie beyond what a log has seen."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

#: An outlier lies this many times the range of the central 98% beyond that range.
_REACH = 10
_SAMPLE = 20_000
#: A value lies beyond a logged range if it passes it by this share of the range.
_MARGIN = 0.01
_OUTERMOST = 20


def outlier_bounds(values: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest value of a column that would not be an outlier. Gaps are ignored."""
    values = values[~np.isnan(values)].astype(np.float64)
    sample = np.random.default_rng(0).choice(values, _SAMPLE) if len(values) > _SAMPLE else values
    if not len(sample):
        return -np.inf, np.inf
    low, high = np.quantile(sample, 0.01, method="higher"), np.quantile(sample, 0.99, method="lower")
    # Where nearly all values are the same, as with a rare reward, the others are what is typical.
    others = np.abs(values[values != low] - low)
    width = high - low if high > low or not len(others) else np.median(others)
    return float(low - _REACH * width), float(high + _REACH * width)


def standardiser(sample: Tensor) -> Callable[[Tensor], Tensor]:
    """Standardises each column by the ordinary values of this sample, and clips what lies far beyond those."""
    low, high = torch.tensor([outlier_bounds(column) for column in sample.numpy().T]).T
    ordinary = sample.where((sample >= low) & (sample <= high), sample.median(0).values).double()
    std, mean = torch.std_mean(ordinary, 0, correction=0)
    # A rare flag would be blown up by its own small std.
    std = std.maximum((ordinary.amax(0) - ordinary.amin(0)) / 8).where(std > 0, 1)
    return lambda values: ((values - mean.float()) / std.float()).clamp(-_REACH, _REACH)


class LoggedRange(nn.Module):
    """The range of each column of a log, and how far past it a model's predictions may go.

    That is twice the width of the outermost few values, and at most a tenth of the range. So where values pile up
    at a bound, as a tank's level does at 0, the bound holds.
    """

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        low, high = values.aminmax(dim=0)
        count = min(_OUTERMOST, len(values) // 10 + 1)
        inner = [values.topk(count, 0, largest).values[-1] for largest in (False, True)]
        span = high - low
        self.lowest = nn.Buffer(low - (2 * (inner[0] - low)).minimum(span / 10))
        self.highest = nn.Buffer(high + (2 * (high - inner[1])).minimum(span / 10))
        self.low, self.high = nn.Buffer(low - _MARGIN * span), nn.Buffer(high + _MARGIN * span)

    def bounded(self, values: Tensor) -> Tensor:
        return values.clamp(self.lowest, self.highest)

    def beyond(self, values: Tensor) -> Tensor:
        return (values < self.low) | (values > self.high)
