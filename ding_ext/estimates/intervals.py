"""A 95% interval for a mean over episodes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_RESAMPLES, _AT_ONCE = 1000, 50


def interval(values: Tensor, seed: int, more: float = 0.0) -> tuple[float, float, float]:
    """The mean, low and high. `more` is the half-width of an independent error, which widens both sides.

    Each end is the farther of the percentile and the studentised bootstrap's. Importance weights are so skewed that
    the percentile interval alone misses too often on the high side.
    """
    generator, count, mean = torch.Generator().manual_seed(seed), len(values), values.mean()
    moments = [
        torch.std_mean(values[torch.randint(count, (_AT_ONCE, count), generator=generator)], dim=1, correction=0)
        for _ in range(_RESAMPLES // _AT_ONCE)
    ]
    spreads, means = (torch.cat(each) for each in zip(*moments, strict=True))
    spread, ends = values.std(correction=0), values.new_tensor([0.025, 0.975])
    studentised = torch.where(spreads > 1e-6 * spread, (mean - means) / spreads * spread, 0)
    reach = torch.stack([(means - mean).quantile(ends), studentised.quantile(ends)])
    below, above = (math.hypot(float(each), more) for each in (reach[:, 0].min(), reach[:, 1].max()))
    return float(mean), float(mean) - below, float(mean) + above
