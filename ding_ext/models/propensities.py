"""Cross-fitted models of the policy that logged one-step decisions.

A `Logger` gives the chance that the logged action of a row *matches* a given one: equals it if actions are discrete,
and lies in a small box around it if they are continuous. A mixed action matches in its labels and in its numbers.
"""

import warnings
from abc import ABC, abstractmethod
from functools import partial

import numpy as np
from scipy.special import expit, logit, ndtr
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from ding_ext.data.episodes.columns import blocks
from ding_ext.models.tabular import FEWEST_ROWS, MOST_ARMS, Contexts, Regression, boosted_trees, step_size

_LEAST_CHANCE = 1e-9
#: Inverse penalties for the logistic model. Each is tried only if the one before it has helped.
_LOOSENESS = 0.01, 1.0, 100.0
#: In standard deviations: continuous actions this close are the same, and rounding to this step leaves no gap.
_SAME, _FINE_STEP = 0.01, 0.25


class Logger(ABC):
    #: Whether any feature moves `log_odds`.
    uses_features = False

    def __init__(self, contexts: Contexts, actions: np.ndarray) -> None:
        self._contexts, self._actions = contexts, actions

    @abstractmethod
    def matches(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Whether each row's logged action matches the given one."""

    @abstractmethod
    def chance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The chance of a match, by a model that was fitted once for the log."""

    @abstractmethod
    def log_odds(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Of a match, for features that are not the log's. Masks are left out."""

    def volume(self, actions: np.ndarray) -> np.ndarray:
        """What turns a logged probability, or density, into the chance of matching each action."""
        return np.ones(len(actions))

    def chance_for_policy(
        self, rows: np.ndarray, actions: np.ndarray, shares: np.ndarray, is_scored: np.ndarray
    ) -> np.ndarray:
        """The chance of a match for a policy that takes these actions with these probabilities.

        Trees refine `chance` just where the policy needs it, which is one binary problem however many actions there
        are. A policy may have learned the logged actions of rows that are not scored, so those borrow other rows'.
        """
        spare = np.flatnonzero(~is_scored)
        borrowed = np.random.default_rng(0).choice(len(rows), len(spare), p=shares / shares.sum())
        order = np.argsort(np.append(rows, spare), kind="stable")
        all_rows = np.append(rows, spare)[order]
        all_actions = np.concatenate([actions, actions[borrowed]])[order]
        weights = np.append(shares, np.ones(len(spare)))[order] * self._contexts.weights[all_rows]
        return self._refined(all_rows, all_actions, weights)[np.argsort(order)[: len(rows)]]

    def _refined(self, rows: np.ndarray, actions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        contexts, matches, prior = self._contexts, self.matches(rows, actions), self.chance(rows, actions)
        found = np.zeros(len(rows))

        def inputs(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return np.column_stack([contexts.features[rows[pairs]], prior[pairs]]), actions[pairs]

        for seen, held_out in contexts.splits(rows):
            if min(matches[seen].sum(), (~matches[seen]).sum()) < FEWEST_ROWS:
                return prior
            predict = boosted_trees(*inputs(seen), matches[seen], weights[seen])
            for part in blocks(len(held_out), 32 * contexts.features.shape[1]):
                found[held_out[part]] = predict(*inputs(held_out[part]))
        before, after = (np.where(matches, each, 1 - each) for each in (prior, found))
        step = step_size(partial(_log_losses, before, after), weights)
        return np.where(prior > 0, prior + step * (found - prior), 0)


class DiscreteLogger(Logger):
    """Actions are numbered from the most frequent. The rare ones form one class, which they divide by their shares."""

    def __init__(self, contexts: Contexts, actions: np.ndarray, count: int, mask: np.ndarray | None) -> None:
        super().__init__(contexts, actions)
        self._mask, weights, rows = mask, contexts.weights, np.arange(len(contexts))
        common = min(int((np.bincount(actions) >= FEWEST_ROWS).sum()), MOST_ARMS)
        self._classes = np.arange(count).clip(max=common)
        taken = np.bincount(actions, weights, count)
        if mask is not None:
            offered = sum(weights[part] @ mask[part] for part in blocks(len(rows), 8 * count))
            taken = taken / (offered + _LEAST_CHANCE)
        totals = np.bincount(self._classes, taken)
        self._within = taken / totals[self._classes].clip(_LEAST_CHANCE)
        #: (N, classes) the share of each class that the mask allows.
        self._allowed = np.ones((1, len(totals)))
        if mask is not None:
            members = np.eye(len(totals))[self._classes] * self._within[:, None]
            self._allowed = np.concatenate([mask[part] @ members for part in blocks(len(rows), 8 * count)])
        self._table = self._normalised(np.tile(totals, (len(rows), 1)))
        self._models: list[tuple[float, LogisticRegression]] = []
        self._fit_linear(rows, self._classes[actions])

    def _fit_linear(self, rows: np.ndarray, classes: np.ndarray) -> None:
        features, weights = self._contexts.features, self._contexts.weights
        splits = list(self._contexts.splits(rows, 4 * self._table.shape[1]))
        if any(np.bincount(classes[seen], minlength=2)[1:].sum() < FEWEST_ROWS / 2 for seen, _ in splits):
            return
        for looseness in _LOOSENESS:
            table = np.zeros_like(self._table)
            for seen, held_out in splits:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", ConvergenceWarning)  # the out-of-fold loss judges the fit
                    model = LogisticRegression(C=looseness, max_iter=50, tol=1e-3)
                    model.fit(features[seen], classes[seen], weights[seen])
                table[held_out[:, None], model.classes_] = model.predict_proba(features[held_out])
            table = self._normalised(table)
            step = step_size(partial(_log_losses, self._table[rows, classes], table[rows, classes]), weights)
            if not step:
                return
            self._table += step * (table - self._table)
            self._models = [*((share * (1 - step), each) for share, each in self._models), (step, model)]
            self.uses_features = True

    def _normalised(self, table: np.ndarray) -> np.ndarray:
        return table / (table * self._allowed).sum(1, keepdims=True).clip(_LEAST_CHANCE)

    def matches(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self._actions[rows] == actions

    def chance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        chances = (self._table[rows, self._classes[actions]] * self._within[actions]).clip(max=1)
        return chances if self._mask is None else chances * self._mask[rows, actions]

    def log_odds(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        table = np.tile(self._table.mean(0) * (1 - sum(share for share, _ in self._models)), (len(actions), 1))
        for share, model in self._models:
            table[:, model.classes_] += share * model.predict_proba(features)
        return _log_odds(table[np.arange(len(actions)), self._classes[actions]] * self._within[actions])


class ContinuousLogger(Logger):
    """Actions are (N, parts), standardised. The box is measured by what is left of them once features predict them."""

    def __init__(self, contexts: Contexts, actions: np.ndarray, given: int = 0) -> None:
        """The first `given` columns of any action are not its own, but help to predict the rest."""
        known, actions = np.hsplit(actions, [given])
        super().__init__(contexts, actions)
        rows, self._given = np.arange(len(contexts)), given
        self._models = [Regression(contexts, known, part) for part in actions.T]
        self.uses_features = not all(model.is_constant for model in self._models)
        self._means = np.column_stack([model(rows, known) for model in self._models])
        variances = np.average(np.square(actions - self._means), 0, contexts.weights)
        self._std = np.sqrt(variances).clip(1e-3)
        # It shrinks faster than is best for the squared error, so that smoothing adds less bias than noise.
        self._reach = 2 * self._std * len(rows) ** (-1 / (3 + max(np.count_nonzero(variances), 1)))
        self._low, self._high = actions.min(0), actions.max(0)
        self._levels = [np.unique(part, return_counts=True) for part in actions.T]

    def matches(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        actions = actions[:, self._given :]
        return (np.abs(self._actions[rows] - actions) <= self._reach).all(1) & ~self._in_gap(actions)

    def chance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        known, actions = np.hsplit(actions, [self._given])
        means = np.column_stack([model(rows, known) for model in self._models]) if self._given else self._means[rows]
        return self._in_box(np.abs(actions - means)) * ~self._in_gap(actions)

    def log_odds(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        known, actions = np.hsplit(actions, [self._given])
        means = np.column_stack([model.at(features, known) for model in self._models])
        return _log_odds(self._in_box(np.abs(actions - means)))

    def volume(self, actions: np.ndarray) -> np.ndarray:
        actions = actions[:, self._given :]
        sides = np.minimum(actions + self._reach, self._high) - np.maximum(actions - self._reach, self._low)
        return sides[:, self._high > self._low].clip(_LEAST_CHANCE).prod(1)

    def _in_gap(self, actions: np.ndarray) -> np.ndarray:
        """Whether a part lies between or beyond a few set values, such as list prices. Those say nothing of it."""
        found = np.zeros(len(actions), bool)
        for part, (values, counts), reach in zip(actions.T, self._levels, self._reach, strict=True):
            edges, places = np.r_[-np.inf, values, np.inf], np.searchsorted(values, part)
            below, above = part - edges[places], edges[places + 1] - part
            recurs = counts[places - (below < above)] > 1
            found |= recurs & (np.minimum(below, above) > _SAME) & (below + above > max(reach, _FINE_STEP))
        return found

    def _in_box(self, distances: np.ndarray) -> np.ndarray:
        sides = ndtr((self._reach - distances) / self._std) - ndtr((-self._reach - distances) / self._std)
        return sides.prod(1).clip(1e-300)


class MixedLogger(Logger):
    """Actions are (N, width): one-hots, then standardised numbers. A match's chance is that of the combination of
    labels, times that of the numbers given those labels.
    """

    def __init__(self, contexts: Contexts, actions: np.ndarray, labels: int, mask: np.ndarray | None) -> None:
        """The one-hots are `labels` wide, and the mask is for the first."""
        super().__init__(contexts, actions)
        self._width = labels
        combinations, counts = np.unique(actions[:, :labels], axis=0, return_counts=True)
        #: (combinations, labels) from the most frequent.
        self.combinations = combinations[np.argsort(-counts, kind="stable")]
        self._numbered = {each.tobytes(): place for place, each in enumerate(self.combinations > 0)}
        #: (N,) each row's place among them.
        self.logged = self._combination(actions)
        if mask is not None:
            mask = mask[:, np.append(self.combinations.argmax(1), 0)]
        self._of_labels = DiscreteLogger(contexts, self.logged, len(combinations) + 1, mask)
        self._of_numbers = ContinuousLogger(contexts, actions, labels) if actions.shape[1] > labels else None
        self.uses_features = self._of_labels.uses_features or bool(self._of_numbers and self._of_numbers.uses_features)

    def _combination(self, actions: np.ndarray) -> np.ndarray:
        """Those that the log never takes share one more place, whose chance is 0."""
        distinct, inverse = np.unique(actions[:, : self._width] > 0, axis=0, return_inverse=True)
        places = [self._numbered.get(each.tobytes(), len(self._numbered)) for each in distinct]
        return np.array(places, np.int64)[inverse.reshape(-1)]

    def matches(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        same = self._of_labels.matches(rows, self._combination(actions))
        return same if self._of_numbers is None else same & self._of_numbers.matches(rows, actions)

    def chance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        chances = self._of_labels.chance(rows, self._combination(actions))
        return chances if self._of_numbers is None else chances * self._of_numbers.chance(rows, actions)

    def log_odds(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        of_labels = self._of_labels.log_odds(features, self._combination(actions))
        if self._of_numbers is None:
            return of_labels
        return _log_odds(expit(of_labels) * expit(self._of_numbers.log_odds(features, actions)))

    def volume(self, actions: np.ndarray) -> np.ndarray:
        return super().volume(actions) if self._of_numbers is None else self._of_numbers.volume(actions)


def _log_odds(chances: np.ndarray) -> np.ndarray:
    return logit(chances.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE))


def _log_losses(before: np.ndarray, after: np.ndarray, step: float) -> np.ndarray:
    """From the chances that two models give to what was observed."""
    return -np.log((before + step * (after - before)).clip(_LEAST_CHANCE))
