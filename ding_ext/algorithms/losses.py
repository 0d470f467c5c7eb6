"""Pieces of loss functions that several algorithms share."""

from torch import Tensor

from ding_ext.data.dataset.views import Batch


def weighted_mean(values: Tensor, batch: Batch) -> Tensor:
    """Average (B, ...) values, with each row multiplied by the batch's `weight` if it has one."""
    weight = batch.get("weight")
    if weight is not None:
        values = values * weight.view(*weight.shape, *[1] * (values.ndim - weight.ndim))
    return values.mean()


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
