"""The returns that a benchmark's runs played as they trained, and their statistics over seeds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
from scipy import stats

from ding_ext.evaluation.ranking import PLAYED
from ding_ext.run import layout
from ding_ext.sweep.plan import Plan, Trial

_RESAMPLES = 10_000
#: The interquartile mean leaves out the best and the worst quarter of the seeds (Agarwal and others, 2021).
STATISTICS: dict[str, Callable[..., np.ndarray]] = {
    "mean": np.mean,
    "iqm": partial(stats.trim_mean, proportiontocut=0.25),
}


def summary(returns: np.ndarray) -> dict[str, float]:
    """Each statistic of one return for each seed, with its 95% percentile bootstrap interval. One seed gives none."""
    found: dict[str, float] = {}
    for name, statistic in STATISTICS.items():
        low = high = np.nan
        if len(returns) > 1:
            options = {"n_resamples": _RESAMPLES, "method": "percentile", "random_state": 0}
            low, high = stats.bootstrap((returns,), statistic, **options).confidence_interval
        found.update({name: float(statistic(returns)), f"{name}_low": float(low), f"{name}_high": float(high)})
    return found


@dataclass(frozen=True)
class Experiment:
    """A policy and its settings, over seeds."""

    name: str
    #: The mean return of each evaluation: a row for each update, and a column for each seed that finished.
    returns: pd.DataFrame

    @cached_property
    def final(self) -> dict[str, float]:
        """Of each run's last evaluation. The best one would be too high, as the same episodes would have chosen it."""
        return {"seeds": len(self.returns.columns), **summary(self.returns.ffill().iloc[-1].to_numpy())}

    @cached_property
    def curve(self) -> pd.DataFrame:
        """At the updates where every run was evaluated."""
        shared = self.returns.dropna()
        return pd.DataFrame([summary(row) for row in shared.to_numpy()], shared.index, list(summary(np.zeros(1))))


@dataclass(frozen=True)
class Results:
    plan: Plan
    #: By their mean, best first.
    experiments: list[Experiment]
    #: The names of the runs that have no final return, and are left out.
    missing: list[str]

    @classmethod
    def of(cls, plan: Plan) -> "Results":
        by_name: dict[str, dict[int, pd.Series]] = {}
        missing = []
        for trial in plan.trials:
            if (returns := _returns(plan, trial)) is None:
                missing.append(trial.name)
            else:
                by_name.setdefault(trial.title, {})[trial.seed] = returns
        experiments = [
            Experiment(name, pd.DataFrame(seeds).rename_axis(index="update", columns="seed"))
            for name, seeds in by_name.items()
        ]
        return cls(plan, sorted(experiments, key=lambda each: -each.final["mean"]), missing)


def _returns(plan: Plan, trial: Trial) -> pd.Series | None:
    key = f"eval/{PLAYED}"
    played = {each["train_iter"]: each[key] for each in layout.records(plan.folder / trial.name) if key in each}
    returns = pd.Series(played, dtype=float).sort_index()
    return returns if plan.is_trained(trial) and len(returns) and np.isfinite(returns.iloc[-1]) else None
