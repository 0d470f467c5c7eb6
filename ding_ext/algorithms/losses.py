"""Pieces of loss functions that several algorithms share."""

from torch import Tensor

from ding_ext.data.dataset.views import Batch
from ding_ext.errors import DataError


def times_rows(values: Tensor, factors: Tensor) -> Tensor:
    """Multiply each row by its factor. The rows are the first axis or, if its size differs, the one that fits."""
    spare = values.ndim - factors.ndim
    fitting = [axis for axis in range(spare + 1) if values.shape[axis : axis + factors.ndim] == factors.shape]
    first = fitting[0] if len(fitting) == 1 else 0
    if any(size not in (1, rows) for size, rows in zip(values.shape[first:], factors.shape, strict=False)):
        raise DataError(
            f"The batch's rows have the shape {tuple(factors.shape)}, and it is not clear where those are in values of "
            f"the shape {tuple(values.shape)}. Give self.mean and self.pull values with the rows first."
        )
    return values * factors.view(*factors.shape, *[1] * (spare - first))


def weighted_mean(values: Tensor, batch: Batch) -> Tensor:
    """Average (B, ...) values, with each row multiplied by the batch's `weight` if it has one."""
    weight = batch.get("weight")
    return (values if weight is None else times_rows(values, weight)).mean()


def normalised_mean(values: Tensor, batch: Batch) -> Tensor:
    """Return the mean of (B,) values over their mean absolute value, which passes no gradient."""
    size = weighted_mean(values.detach().abs(), batch)
    if "weight" in batch:
        size = (size / batch["weight"].mean().clamp(min=1e-12)).clamp(min=1e-12)
    return weighted_mean(values, batch) / size


def with_total(metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add `total_loss`, the sum of the metrics with "loss" in their names."""
    losses = [value for name, value in metrics.items() if "loss" in name]
    return {**metrics, "total_loss": sum(losses[1:], losses[0])}
