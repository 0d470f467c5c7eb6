"""How varied a log's continuous actions are, once the state has predicted them."""

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.tree import leaves

_ROWS, _RANDOM_FEATURES, _WIDEST_PART = 4000, 400, 1000


def unexplained_share(dataset: OfflineDataset) -> float:
    """The share of the actions' variance that the observations leave unexplained: about 1 for random actions.

    It is the leave-one-out error of a ridge regression on random features. Pictures are not looked at.
    """
    log = dataset.log
    counted = np.flatnonzero(dataset.row_weights)
    if len(counted) < 2:
        return 1.0
    rows = dataset.log_rows(counted[np.linspace(0, len(counted) - 1, min(len(counted), _ROWS)).astype(np.int64)])
    parts = [part for part in leaves(log.columns["obs"]).values() if np.prod(part.shape[1:]) <= _WIDEST_PART]
    actions = _standardised(log.columns["action"].take(rows).numpy())
    if not parts or not actions.any():
        return 1.0
    inputs = np.column_stack([*(_standardised(part.take(rows).numpy()) for part in parts), np.ones(len(rows))])
    directions = np.random.default_rng(0).normal(0, inputs.shape[1] ** -0.5, (inputs.shape[1], _RANDOM_FEATURES))
    features = np.column_stack([inputs, (inputs @ directions).clip(0)])
    solver = np.linalg.solve(features.T @ features + np.eye(features.shape[1]), features.T)
    leverages = (features * solver.T).sum(1, keepdims=True)
    errors = (actions - features @ (solver @ actions)) / (1 - leverages)
    return min(float(np.square(errors).sum() / np.square(actions).sum()), 1.0)


def _standardised(values: np.ndarray) -> np.ndarray:
    """(rows, values), with 0 for a gap."""
    values = np.ma.masked_invalid(values.reshape(len(values), -1).astype(np.float64))
    return ((values - values.mean(0)) / values.std(0)).filled(0)
