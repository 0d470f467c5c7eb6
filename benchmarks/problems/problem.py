"""A log, the policies that are judged on it, and the way to their true returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

#: A function as `estimate_return` takes it: it gives actions or their probabilities, and may keep a state.
Policy = Callable[..., Any]
#: A policy's return in each of many episodes, with the same random numbers for every policy; or its exact mean.
#: A cost counts as a negative reward.
Returns = Callable[[Policy], np.ndarray | float]
#: The name of a function that has learned the noise of the very rows that judge it, which no estimator is told.
PEEKED = "fitted on this log"


@dataclass(frozen=True)
class Log:
    """A table, a file or arrays. It is kept raw, so that each version of the product reads it for itself."""

    source: pd.DataFrame | Path | dict[str, np.ndarray]
    #: Arguments of `load_dataset`.
    reading: dict[str, Any] = field(default_factory=dict)

    @property
    def is_cost(self) -> bool:
        return "cost" in self.reading.get("columns", {})

    def load(self) -> Any:
        from ding_ext import OfflineDataset, load_dataset

        if isinstance(self.source, dict):
            return OfflineDataset.from_arrays(**self.source)
        return load_dataset(self.source, **self.reading)


@dataclass(frozen=True)
class Training:
    """A policy that the product trains, on nine tenths of the log."""

    algorithm: str
    steps: int
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class Problem:
    log: Log
    horizon: int = 1
    discount: float = 1.0
    #: Whether the logging policy tries other actions often enough that a real gain should be found.
    explores: bool
    #: With none, the baseline is the mean return of the log's own episodes.
    logger: Policy | None
    policies: dict[str, Policy | Training]
    returns: Returns
