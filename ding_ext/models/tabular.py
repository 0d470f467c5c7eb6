"""Cross-fitted models of one-step decisions: each row is predicted by models that did not see it.

A model starts as a constant. A linear model and boosted trees are each added only as far as they lower the
out-of-fold loss, and only if they do so by more than chance. So features that are noise cost nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import minimize_scalar
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV

from ding_ext.data.episodes.columns import blocks
from ding_ext.models.outliers import outlier_bounds

#: From features and actions to a number for each row.
Predictor = Callable[[np.ndarray, np.ndarray], np.ndarray]
#: Fits a predictor to features, actions, targets and weights.
Learner = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], Predictor]

FOLDS = 3
#: No model is fitted to fewer rows, and only this many discrete actions get linear models of their own.
FEWEST_ROWS, MOST_ARMS = 20, 32
#: One fit reads at most this many values, which bounds its time and memory.
_MOST_VALUES = 4_000_000
_MOST_PRODUCTS, _BINS, _SAMPLE = 256, 200, 4000
_PENALTIES = np.logspace(-1, 5, 7)


@dataclass(frozen=True)
class Contexts:
    """The rows of a log, in a random order. Row i is in fold i % FOLDS."""

    #: (N, features) float32, on a scale of about 1.
    features: np.ndarray
    #: (N,) positive, with a mean of 1.
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.weights)

    def splits(self, rows: np.ndarray, width: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each fold: the places in `rows` to learn from, and those to predict."""
        most = max(_MOST_VALUES // max(width, self.features.shape[1]), 10_000)
        for fold in range(FOLDS):
            held_out = rows % FOLDS == fold
            yield np.flatnonzero(~held_out)[:most], np.flatnonzero(held_out)

    def predicted(self, predict: Predictor, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        parts = blocks(len(rows), 32 * self.features.shape[1])
        return np.concatenate([np.zeros(0), *(predict(self.features[rows[part]], actions[part]) for part in parts)])


def step_size(losses: Callable[[float], np.ndarray], weights: np.ndarray) -> float:
    """The step towards a new model, from 0 to 1, with the least out-of-fold loss. 0 if chance could explain the gain.

    At the best step, a gain of one standard error is a slope of two.
    """
    step = float(minimize_scalar(lambda step: weights @ losses(step), bounds=(0, 1), options={"xatol": 1e-3}).x)
    gains = weights * (losses(0) - losses(step))
    return step if gains.sum() > np.sqrt(len(gains)) * gains.std() else 0.0


def boosted_trees(features: np.ndarray, actions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Predictor:
    """For targets that are flags, it predicts their chance."""
    discrete, classifies = actions.ndim == 1, targets.dtype == bool
    # scikit-learn takes minutes to find weighted quantiles, unless the values are few already.
    edges = np.quantile(_side_by_side(features[:_SAMPLE], actions[:_SAMPLE]), np.linspace(0, 1, _BINS), axis=0).T

    def binned(given: np.ndarray, taken: np.ndarray) -> np.ndarray:
        columns = list(map(np.searchsorted, edges, _side_by_side(given, taken).T))
        # Discrete actions are numbered from the most frequent, so the rarest share a category.
        return np.array([*columns[:-1], taken.clip(max=_BINS)] if discrete else columns, np.float64).T

    trees = (HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor)(
        learning_rate=0.2,
        max_iter=100,
        max_leaf_nodes=12,
        min_samples_leaf=FEWEST_ROWS,
        l2_regularization=1.0,
        categorical_features=[features.shape[1]] if discrete else None,
        early_stopping=True,
        validation_fraction=0.2,
        n_iter_no_change=4,
        tol=1e-4 * float(targets.var()),
        random_state=0,
    )
    trees.fit(binned(features, actions), targets, sample_weight=weights if np.ptp(weights) else None)
    if classifies:
        return lambda given, taken: trees.predict_proba(binned(given, taken))[:, 1]
    return lambda given, taken: trees.predict(binned(given, taken))


def _side_by_side(features: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.column_stack([features, actions])


class Regression:
    """The mean of a target, given a row's features and an action: (N,) indices, or (N, parts) standardised numbers."""

    def __init__(self, contexts: Contexts, actions: np.ndarray, targets: np.ndarray) -> None:
        self._contexts, weights, rows = contexts, contexts.weights, np.arange(len(contexts))
        targets = targets.clip(*outlier_bounds(targets))
        self._mean = float(np.average(targets, weights=weights))
        self._scale = float(targets.std()) or 1.0
        self._range = targets.min(), targets.max()
        #: Each stage's step size, and its predictor for each fold.
        self._stages: list[tuple[float, list[Predictor]]] = []
        # Each fold's models are fitted to what its earlier stages have left.
        left = np.tile((targets - self._mean) / self._scale, (FOLDS, 1))
        own = rows % FOLDS, rows
        for learner in _learners(actions) if len(rows) >= 2 * FEWEST_ROWS and np.ptp(targets) else ():
            predictors = [
                learner(contexts.features[seen], actions[seen], left[fold, seen], weights[seen])
                for fold, (seen, _) in enumerate(contexts.splits(rows))
            ]
            change = self._out_of_fold(predictors, rows, actions)
            if step := step_size(partial(_squared_errors, left[own], change), weights):
                self._stages.append((step, predictors))
                if learner is not boosted_trees:  # the last stage
                    left -= step * np.stack([contexts.predicted(each, rows, actions) for each in predictors])

    def __call__(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        changes = (step * self._out_of_fold(predictors, rows, actions) for step, predictors in self._stages)
        return np.clip(self._mean + self._scale * sum(changes, np.zeros(len(rows))), *self._range)

    @property
    def is_constant(self) -> bool:
        return not self._stages

    def at(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """For features that are not the log's, by the first fold's models."""
        changes = (step * predictors[0](features, actions) for step, predictors in self._stages)
        return self._mean + self._scale * sum(changes, np.zeros(len(features)))

    def _out_of_fold(self, predictors: Sequence[Predictor], rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        found = np.zeros(len(rows))
        for predict, (_, held_out) in zip(predictors, self._contexts.splits(rows), strict=True):
            found[held_out] = self._contexts.predicted(predict, rows[held_out], actions[held_out])
        return found


def _squared_errors(left: np.ndarray, change: np.ndarray, step: float) -> np.ndarray:
    return np.square(left - step * change)


def _learners(actions: np.ndarray) -> list[Learner]:
    if actions.ndim == 1:
        return [_arm_means, _shared_slopes, _own_slopes, boosted_trees]
    return [partial(_ridge_on, _side_by_side), partial(_ridge_on, _second_order), boosted_trees]


def _ridge(inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> RidgeCV:
    return RidgeCV(_PENALTIES).fit(inputs.astype(np.float64), targets, weights if np.ptp(weights) else None)


def _means_by_arm(values: np.ndarray, actions: np.ndarray, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Each is drawn towards 0 by one row's weight."""
    sums = np.zeros((actions.max() + 2, *values.shape[1:]))
    np.add.at(sums, actions, (values.T * weights).T)
    means = (sums.T / (np.bincount(actions, weights, len(sums)) + 1)).T
    return lambda taken: means[taken.clip(max=len(means) - 1)]


def _arm_means(features: np.ndarray, actions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Predictor:
    means = _means_by_arm(targets, actions, weights)
    return lambda _, taken: means(taken)


def _shared_slopes(features: np.ndarray, actions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Predictor:
    """Centring within each arm fits the slopes as if jointly with the arms' means."""
    centres = _means_by_arm(features, actions, weights)
    return _ridge_on(lambda given, taken: given - centres(taken), features, actions, targets, weights)


def _own_slopes(features: np.ndarray, actions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Predictor:
    slopes, intercepts = np.zeros((MOST_ARMS + 1, features.shape[1])), np.zeros(MOST_ARMS + 1)
    for arm in np.flatnonzero(np.bincount(actions)[:MOST_ARMS] >= FEWEST_ROWS):
        own = actions == arm
        model = _ridge(features[own], targets[own], weights[own])
        slopes[arm], intercepts[arm] = model.coef_, model.intercept_

    def predict(given: np.ndarray, taken: np.ndarray) -> np.ndarray:
        arms = taken.clip(max=MOST_ARMS)
        return np.einsum("nf,nf->n", given, slopes[arms]) + intercepts[arms]

    return predict


def _ridge_on(
    inputs: Predictor, features: np.ndarray, actions: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> Predictor:
    model = _ridge(inputs(features, actions), targets, weights)
    return lambda given, taken: inputs(given, taken) @ model.coef_ + model.intercept_


def _second_order(features: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """With the squares, and if they are few, the products of the action's parts with all inputs."""
    inputs = _side_by_side(features, actions)
    few = inputs.shape[1] * actions.shape[1] <= _MOST_PRODUCTS
    return np.column_stack([inputs, inputs**2, *(inputs * part[:, None] for part in actions.T if few)])
