"""What the other rows of its period or category say about a row, as features for the models of one-step decisions."""

import numpy as np
from scipy.stats import rankdata

from ding_ext.models.outliers import outlier_bounds
from ding_ext.models.tabular import FOLDS

_DAY, _HOURS_AT_ONCE = 86_400, 3
#: Short and long periods have about this many rows each, and there are at most this many of them.
_PERIOD_ROWS, _MOST_PERIODS = (24, 200), 2000
_MOST_ACTIONS = 4
#: Categories are sought in this many rows, and must predict by this many standard errors. The strongest few are kept.
_PROBES, _LEAST_ERRORS, _MOST_CATEGORIES = 20_000, 3, 8
#: What a line and a few ranges of several values each explain is no sign of a category.
_MOST_RANGES, _RANGE_VALUES = 8, 4


def time_features(times: np.ndarray, actions: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(N, features) float32, for rows in the order of `Contexts` and actions as `Regression` takes them.

    The rank of the time shows a drift, and for dates the weekday and the hour show the usual cycles. Any other swing,
    such as a sale or an outage, shows in the mean reward and actions of the same period's rows in the other folds.
    """
    ranks = (rankdata(times) - 1) / len(times)
    columns = [np.sqrt(12) * (ranks - 0.5)]
    for cycle in times // _DAY % 7, times % _DAY // (3600 * _HOURS_AT_ONCE):
        columns += [cycle == level for level in np.unique(cycle)[1:]]
    periods = [(ranks * min(len(times) / rows, _MOST_PERIODS)).astype(int) for rows in _PERIOD_ROWS]
    for signal in _signals(actions, rewards, weights):
        columns += [_means_in_other_folds(each, signal, weights) for each in periods]
    return np.column_stack(columns).astype(np.float32)


def category_features(
    features: np.ndarray, actions: np.ndarray, rewards: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(N, added) float32, and the column that each comes from. The arguments are as for `time_features`.

    A number whose values recur may be a category, such as a store's id. If that reading predicts, the column is
    target-encoded: by the mean reward and actions of the rows with the same value in the other folds.
    """
    signals = _signals(actions, rewards, weights)
    evidence = np.array([_evidence(column, signals[:, :_PROBES], weights[:_PROBES]) for column in features[:_PROBES].T])
    strongest = np.argsort(-evidence, kind="stable")[:_MOST_CATEGORIES]
    sources = strongest[evidence[strongest] > _LEAST_ERRORS]
    levels = [np.unique(features[:, source], return_inverse=True)[1] for source in sources]
    columns = [_means_in_other_folds(each, signal, weights) for each in levels for signal in signals]
    return np.array(columns, np.float32).reshape(-1, len(features)).T, sources.repeat(len(signals))


def _evidence(column: np.ndarray, signals: np.ndarray, weights: np.ndarray) -> float:
    """By how many standard errors a column's exact values predict a signal out of fold, beyond its size."""
    values, levels = np.unique(column, return_inverse=True)
    if not 2 < len(values) < len(column):
        return 0.0
    ranges = levels * min(len(values) // _RANGE_VALUES, _MOST_RANGES) // len(values)

    def within_ranges(each: np.ndarray) -> np.ndarray:
        return each - (np.bincount(ranges, weights * each) / np.bincount(ranges, weights))[ranges]

    line, found = within_ranges(column), 0.0
    for signal in signals:
        left = within_ranges(signal) - line * (weights * line @ signal) / (weights * line @ line)
        products = weights * left * _means_in_other_folds(levels, left, weights)
        # Each pair of rows counts twice, which doubles the variance.
        found = max(found, products.sum() / (np.sqrt(2 * products @ products) or 1))
    return found


def _signals(actions: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(signals, N) centred: the reward, and each part of the action or a flag for each of the most frequent."""
    parts = actions.T if actions.ndim > 1 else [actions == arm for arm in np.unique(actions)[:_MOST_ACTIONS]]
    signals = np.array([rewards.clip(*outlier_bounds(rewards)), *parts])
    return signals - np.average(signals, 1, weights)[:, None]


def _means_in_other_folds(groups: np.ndarray, centred: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of each row's group, drawn towards 0 by one row's weight, and scaled to a deviation of 1."""
    cells = groups * FOLDS + np.arange(len(groups)) % FOLDS
    sums, counts = (np.bincount(groups, x)[groups] - np.bincount(cells, x)[cells] for x in (weights * centred, weights))
    means = sums / (counts + 1)
    return means / (means.std() or 1)
