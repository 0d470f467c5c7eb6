"""A run's logged metrics as curves, and the order to show them in."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ding_ext.settings import ESTIMATORS

SHOWN_FIRST = 6
_FIRST = ("episode_return", "total_loss", "critic_loss", "td_error", "action_error", "action_match", "initial_value")
_UNDRAWN = ("value", "episode_return_std", *(f"{name}_{end}" for name in ESTIMATORS for end in ("low", "high")))
#: Only a loss means the same in training as in evaluation. A policy's own td_error, for one, does not.
_OWN = ", in training"


def series_of(records: Sequence[Mapping[str, Any]], module: str) -> dict[tuple[str, bool], np.ndarray]:
    """The (updates, values) of each curve, by its title and whether it is from evaluation."""
    series: dict[tuple[str, bool], list[tuple[int, float]]] = {}
    for section in ("train", "eval"):
        prefix = f"{section}/{module}/" if module else f"{section}/"
        for record in records:
            for key, value in record.items():
                name = key.removeprefix(prefix)
                if name != key and name not in _UNDRAWN and value is not None:
                    title = name + _OWN if section == "train" and "loss" not in name else name
                    series.setdefault((title, section == "eval"), []).append((record["train_iter"], value))
    # A training figure that never changes, such as a learning rate, makes a chart that says nothing.
    kept = [key for key, points in series.items() if key[1] or len(points) == 1 or np.ptp(points, axis=0)[1]]
    return {key: np.array(series[key]).T for key in kept}


def in_order(titles: Iterable[str]) -> list[str]:
    """The most telling first."""
    return sorted(titles, key=lambda name: (name.endswith(_OWN), name not in _FIRST, (*_FIRST, name).index(name), name))
