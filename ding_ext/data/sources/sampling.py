"""Runs a user's sampler: checks what it draws, shares that out among the learners, and reports back to it."""

from typing import Any

import numpy as np
import torch

from ding_ext.data.sources.scaling import Peers
from ding_ext.errors import DataError, RunError, SettingError
from ding_ext.protocols import Sampler
from ding_ext.upload import send


class Sampling:
    """Every learner draws the rows of all, and hears the priorities of all. So their samplers stay equal."""

    def __init__(self, sampler: Sampler, size: int, seed: int) -> None:
        if isinstance(sampler, type) or not callable(getattr(sampler, "sample", None)):
            raise SettingError(
                "A sampler is an object with a method sample(size, count, random), such as PrioritisedSampler(). "
                f"This is {sampler!r:.60}."
            )
        self._sampler = sampler
        self._name = type(sampler).__name__
        self._size = size
        self.random = np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed).spawn(1)[0]))
        #: This learner's rows of the last batch, until their priorities have come.
        self._waiting: np.ndarray | None = None

    def draw(self, batch_size: int, rank: int, learners: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return one learner's rows, and their weights if the sampler gives any."""
        count = batch_size * learners
        drawn = self._sampler.sample(self._size, count, self.random)
        index, weights = drawn if isinstance(drawn, tuple) and len(drawn) == 2 else (drawn, None)
        index = _array(index)
        if index.shape != (count,) or index.dtype.kind not in "iu":
            raise DataError(f"{self._name}.sample must give {count} row numbers, not {index.dtype}{list(index.shape)}.")
        if index.min() < 0 or index.max() >= self._size:
            worst = index.min() if index.min() < 0 else index.max()
            raise DataError(f"{self._name}.sample gave row {worst}, and the rows are 0 to {self._size - 1}.")
        own = slice(rank * batch_size, (rank + 1) * batch_size)
        self._waiting = index[own].astype(np.int64)
        if weights is not None:
            weights = _array(weights)
            if weights.shape != (count,) or not 0 <= weights.min() <= weights.max() < np.inf:
                raise DataError(f"{self._name}.sample must give {count} weights that are finite and not negative.")
            weights = weights[own].astype(np.float32)
        return self._waiting.copy(), weights

    def report(self, priority: Any, peers: Peers, has_more_rows: bool) -> None:
        """Pass on the last batch's priorities. `has_more_rows` says that rows of another source follow ours."""
        index = self._waiting
        self._waiting = None
        if index is None or not hasattr(self._sampler, "update"):
            return
        if priority is None:
            raise RunError(
                f"{self._name} needs a priority for each row, and the update gives none. Use an algorithm with a "
                'critic, or put one number for each row under "priority" in what the update returns.'
            )
        priority = _array(priority).reshape(-1)
        if len(priority) < len(index) or (len(priority) > len(index) and not has_more_rows):
            raise RunError(f"The update gives {len(priority)} priorities for {len(index)} rows. Give one for each.")
        priority = priority[: len(index)]
        if peers.count > 1:
            shared = np.zeros((2, peers.count, len(index)))
            shared[:, peers.rank] = index, priority
            peers.all_reduce(torch.from_numpy(shared.reshape(-1)))
            index = shared[0].reshape(-1).astype(np.int64)
            priority = shared[1].reshape(-1)
        self._sampler.update(index, priority)


def weighted(rows: Any, weights: np.ndarray | None) -> Any:
    """Multiply the rows' `weight` by a sampler's. Every step of a window gets that of its row."""
    if weights is None:
        return rows
    if not isinstance(rows, dict):
        raise DataError("The sampler gives weights, and rows that are tuples have no place for them. Name the columns.")
    weight = torch.from_numpy(weights)
    own = rows.get("weight", rows.get("mask") if "timestep" in rows else None)
    if own is not None:
        weight = own * send(weight, own.device).view(-1, *[1] * (own.ndim - 1))
    rows["weight"] = weight
    return rows


def _array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
