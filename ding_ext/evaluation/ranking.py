"""An evaluation's metrics, and the one rule that ranks checkpoints and runs by them.

A candidate is ranked by the best evidence there is: the return that it played, then its estimated return, then its
likeness to the log. The user may put any metric before those.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from ding_ext.errors import DataError, SettingError, suggestion
from ding_ext.evaluation.metrics import ALL_EPISODES, SUCCESSES

#: For each metric, its mean over a unit and the number of rows or episodes behind it.
Means = dict[str, tuple[float, float]]
SQUARE = "episode_return squared"
PLAYED = "episode_return"
#: The verdict's estimate if it is trusted, and the low end of its interval even if it is not.
ESTIMATE, LOW_END = "estimate", "estimate_low"
#: During training no estimate is checked, so there these rank only if the user asks.
_ESTIMATES = (ESTIMATE, LOW_END, "fqe")
_LIKENESS = ("action_match", "energy_score", "action_error", "total_loss")
_LOWER_IS_BETTER = {"loss", "error", "distance", "gap", "std"}


def metrics_of(units: Iterable[Means]) -> dict[str, float]:
    """Means over all rows and episodes."""
    sums: dict[str, tuple[float, float]] = {}
    for means in units:
        for name, (mean, weight) in means.items():
            total, count = sums.get(name, (0.0, 0.0))
            sums[name] = (total + mean * weight, count + weight) if weight else (total, count)
    metrics = {name: total / count if count else math.nan for name, (total, count) in sums.items()}
    if SQUARE in metrics:
        metrics["episode_return_std"] = math.sqrt(max(metrics.pop(SQUARE) - metrics["episode_return"] ** 2, 0))
    for source in [name.removesuffix(ALL_EPISODES) for name in metrics if name.endswith(ALL_EPISODES)]:
        metrics[f"{source}soft_opc"] = metrics.pop(source + SUCCESSES) - metrics.pop(source + ALL_EPISODES)
    return metrics


def ranking(best_by: str | None, names: Iterable[str]) -> tuple[str, int]:
    """Return which of an evaluation's metrics decides, and 1 if higher is better or -1 if lower is."""
    names = list(names)
    if best_by is None:
        modules = {name.partition("/")[0] for name in names if "/" in name and not re.match(r"source_\d+/", name)}
        shared = [name for name in names if all(f"{module}/{name}" in names for module in modules)] or names
        losses = [name for name in shared if "loss" in name]
        best_by = next((name for name in (PLAYED, *_LIKENESS, *losses, *shared) if name in shared), None)
        if best_by is None:
            raise DataError(
                "The policy gives no actions and no output with 'loss' in its name, so it cannot be scored."
            )
    name = best_by.lstrip("+-")
    if name not in names:
        raise SettingError(
            f"There is no metric {name} to rank by.{suggestion(name, names)} There are: {', '.join(names)}."
        )
    words = re.split(r"[\W_]+", name.rpartition("/")[2])
    usually = name.endswith("energy_score") or not _LOWER_IS_BETTER.isdisjoint(words)
    lower = best_by[0] == "-" or (best_by[0] != "+" and usually)
    return name, -1 if lower else 1


def best_first(scores: Sequence[Mapping[str, float]], best_by: str | None = None) -> tuple[list[int], str, int]:
    """Return the candidates' indices in order, the metric that decides, and its sign. Estimates must be as rewards.

    A candidate that lacks a metric comes after those that have it. Ties go to the next best evidence, and then
    keep their order.
    """
    names = list(dict.fromkeys(name for each in scores for name in each))
    evidence = [ranking(name, names) for name in (PLAYED, *_ESTIMATES, *_LIKENESS) if name in names]
    if best_by is not None or not evidence:
        evidence.insert(0, ranking(best_by, names))
    keys = [[-sign * each[name] if name in each else math.inf for name, sign in evidence] for each in scores]
    return sorted(range(len(scores)), key=keys.__getitem__), *evidence[0]


def value_of(metrics: Mapping[str, float], best_by: str | None) -> float:
    """Higher is better. A metric that could not be had never wins."""
    name, sign = ranking(best_by, metrics)
    return -math.inf if math.isnan(metrics[name]) else sign * metrics[name]
