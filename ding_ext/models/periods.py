"""What a row's time says about it, as features for the models of one-step decisions."""

import numpy as np
from scipy.stats import rankdata

from ding_ext.models.outliers import outlier_bounds
from ding_ext.models.tabular import FOLDS

_DAY, _HOURS_AT_ONCE = 86_400, 3
#: Short and long periods have about this many rows each, and there are at most this many of them.
_PERIOD_ROWS, _MOST_PERIODS = (24, 200), 2000
_MOST_ACTIONS = 4


def time_features(times: np.ndarray, actions: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(N, features) float32, for rows in the order of `Contexts` and actions as `Regression` takes them.

    The rank of the time shows a drift, and for dates the weekday and the hour show the usual cycles. Any other swing,
    such as a sale or an outage, shows in the mean reward and actions of the same period's rows in the other folds.
    """
    ranks, folds = (rankdata(times) - 1) / len(times), np.arange(len(times)) % FOLDS
    columns = [np.sqrt(12) * (ranks - 0.5)]
    for cycle in times // _DAY % 7, times % _DAY // (3600 * _HOURS_AT_ONCE):
        columns += [cycle == level for level in np.unique(cycle)[1:]]
    parts = actions.T if actions.ndim > 1 else [1.0 * (actions == arm) for arm in np.unique(actions)[:_MOST_ACTIONS]]
    for signal in rewards.clip(*outlier_bounds(rewards)), *parts:
        centred = weights * (signal - np.average(signal, weights=weights))
        for rows in _PERIOD_ROWS:
            periods = (ranks * min(len(times) / rows, _MOST_PERIODS)).astype(int)
            cells = periods * FOLDS + folds
            sums, counts = (np.bincount(periods, x)[periods] - np.bincount(cells, x)[cells] for x in (centred, weights))
            means = sums / (counts + 1)
            columns.append(means / (means.std() or 1))
    return np.column_stack(columns).astype(np.float32)
