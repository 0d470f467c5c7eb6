"""Self-normalised doubly robust scores for one-step decisions, and intervals for their paired differences."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.stats import pearson3, qmc
from sklearn.isotonic import IsotonicRegression

from ding_ext.data.episodes.columns import blocks
from ding_ext.estimates.results import Estimate
from ding_ext.estimates.sensitivity import hidden_bias
from ding_ext.models.propensities import ContinuousLogger, DiscreteLogger, Logger, MixedLogger
from ding_ext.models.tabular import FOLDS, Contexts, Regression

#: A region lacks overlap if it has at most this many matches, and the region beside it has this many times more.
_FEW_MATCHES, _CONTRAST = 4, 10
_FEWEST_EFFECTIVE = 10
#: Logged propensities are contradicted if the mean weight is this far from 1, and by this many standard errors.
_MOST_MISFIT, _MISFIT_ERRORS = 0.1, 4
_GRID, _MOST_GRID, _MOST_PAIRS = 16, 64, 100_000
#: In standard deviations of a number: another label is further off than any other number.
_LABELS_APART = 100


@dataclass(frozen=True)
class Choice:
    """What a policy does in each scored row. It takes the logged action with chance `agreement`, and else `other`.

    For a policy that gives probabilities, `other` is one draw from the rest, which keeps every estimate unbiased.
    """

    agreement: np.ndarray
    other: np.ndarray
    #: The policy's own probability of `other`.
    other_chance: np.ndarray

    def differs_from(self, rival: Choice) -> np.ndarray:
        same_other = (self.other == rival.other).reshape(len(self.other), -1).all(1)
        return (self.agreement != rival.agreement) | ~(same_other | (self.agreement == 1))


@dataclass(frozen=True)
class Scores:
    """(rows,) each. The weighted mean of `values` is the estimate."""

    values: np.ndarray
    #: The importance weight, and the square that it is expected to have.
    ratios: np.ndarray
    expected_squares: np.ndarray
    #: The chance of an action of which the log says nothing here. Its value is taken to be the logged reward.
    unknown: np.ndarray
    #: How much of its importance weight stands in for rows that did not match.
    stands_in: np.ndarray
    #: What the reward model adds for the distance between matching continuous actions.
    smoothing: np.ndarray
    #: Each is the end of a sentence that starts with whose actions they are.
    faults: tuple[str, ...] = ()

    @classmethod
    def known(cls, values: np.ndarray, ratio: float) -> Scores:
        zeros = np.zeros(len(values))
        return cls(values, zeros + ratio, zeros + ratio, zeros, zeros, zeros)


class Decisions:
    """A log of one-step decisions with its models. Actions are as `Regression` takes them."""

    def __init__(
        self,
        contexts: Contexts,
        actions: np.ndarray,
        rewards: np.ndarray,
        propensities: np.ndarray | None,
        count: int,
        mask: np.ndarray | None,
        labels: int = 0,
    ) -> None:
        """There are `count` discrete actions, or 0. A continuous action's propensity is its density.

        A mixed action begins with one-hots that are `labels` wide. Its propensity is their chance times a density.
        """
        self.actions, self.weights, self._contexts = actions, contexts.weights, contexts
        self.propensities, self._count, self._mask = propensities, count, mask
        self.fit(rewards)
        self.logger: Logger
        if labels:
            self.logger = MixedLogger(contexts, actions, labels, mask)
        else:
            self.logger = (
                DiscreteLogger(contexts, actions, count, mask) if count else ContinuousLogger(contexts, actions)
            )

    def fit(self, rewards: np.ndarray) -> None:
        self.rewards, self._model = rewards, Regression(self._contexts, self.actions, rewards)
        self._predicted = self._model(np.arange(len(rewards)), self.actions)
        self.residuals = rewards - self._predicted

    def of_outcome(self, values: np.ndarray) -> Decisions:
        """The same decisions and logger, with another column as their rewards."""
        other = copy.copy(self)
        other.fit(values)
        return other

    def choice_of(self, rows: np.ndarray, actions: np.ndarray) -> Choice:
        """Of a policy that takes these actions for certain."""
        agreement = 1.0 * (actions == self.actions[rows]) if self._count else np.zeros(len(rows))
        return Choice(agreement, actions, np.ones(len(rows)))

    def scores(self, scored: np.ndarray, choice: Choice) -> Scores:
        """For the rows with these numbers. It works on pairs of a row and an action that the policy may take there."""
        shares = np.append(choice.agreement, 1 - choice.agreement)
        taken = shares > 0
        shares = shares[taken]
        places = np.tile(np.arange(len(scored)), 2)[taken]
        actions = np.concatenate([self.actions[scored], choice.other])[taken]
        rows = scored[places]
        weights, matches = self.weights[rows], self.logger.matches(rows, actions)
        chances = self.logger.chance_for_policy(rows, actions, shares, np.isin(np.arange(len(self.rewards)), scored))
        covered = ~lacks_overlap(chances, matches, shares)

        def by_row(values: np.ndarray) -> np.ndarray:
            return np.bincount(places, values, len(scored))

        if not covered.any():
            return replace(Scores.known(self.rewards[scored], 1), unknown=by_row(shares * ~matches))
        fitted = _calibrated(chances, matches, weights * shares * covered)
        chances = fitted if self.propensities is None else self.propensities[rows] * self.logger.volume(actions)
        inside = shares * covered
        ratios = inside * matches / chances
        if_matched = np.append(choice.agreement, choice.other_chance)[taken] * covered / fitted
        mean_ratio = float(weights @ ratios / (weights @ inside))
        # A sample that lacks the rare large weights understates their variance.
        variance = max(weights**2 @ (ratios - inside) ** 2, weights**2 @ (inside * (if_matched - inside)))
        faults = _faults(weights * ratios, mean_ratio, np.sqrt(variance) / (weights @ inside))

        ratios /= mean_ratio
        residuals, predicted = self.residuals[rows], self._model(rows, actions)
        correction = float((weights * ratios) @ residuals / (weights @ inside))
        values = inside * (predicted + correction) + ratios * (residuals - correction)
        outside = shares - inside
        return Scores(
            by_row(values + outside * self.rewards[rows]),
            by_row(ratios + outside),
            by_row(inside * if_matched + outside),
            by_row(outside * ~matches),
            by_row((ratios - inside).clip(0)),
            by_row(ratios * (predicted - self._predicted[rows])),
            faults,
        )

    def difference(
        self, scored: np.ndarray, own: Scores, rival: Scores, differ: np.ndarray
    ) -> tuple[Estimate, Estimate]:
        """The mean of one policy's scores less another's, which is 0 wherever they do not `differ`.

        It comes with the interval of sampling alone, and with one that also allows any logged reward for the actions
        of which the log says nothing.
        """
        shares = self.weights[scored] / self.weights[scored].sum()
        gains = (own.values - rival.values) * differ
        value, counted = float(shares @ gains), shares * differ
        low, high = self.rewards.min(), self.rewards.max()
        # A weight that depends on the reward, as thinning gives, is that of the rows with such a reward.
        extremes = [
            (end - np.average(self.rewards, weights=self.weights)) * self.weights[self.rewards == end].mean()
            for end in (low, high)
        ]
        unseen = (
            np.outer([_typical_ratio(own, counted), -_typical_ratio(rival, counted)], extremes).ravel()
            / self.weights[scored].sum()
        )
        terms = shares * (gains - value)
        # The reward model alone vouches for the slope inside a box, so its part may be wrong by all of itself.
        smoothing = abs(float(counted @ (own.smoothing - rival.smoothing)))
        below, above = _margin(-terms, -unseen) + smoothing, _margin(terms, unseen) + smoothing
        sampled = Estimate().with_margins(value, below, above)
        fall, rise = self.rewards[scored] - low, high - self.rewards[scored]
        below += float(counted @ (own.unknown * fall + rival.unknown * rise))
        above += float(counted @ (own.unknown * rise + rival.unknown * fall))
        return sampled, sampled.with_margins(value, below, above)

    def overturning_odds(
        self, scored: np.ndarray, gain: Estimate, own: Scores, rival: Scores, differ: np.ndarray
    ) -> float | None:
        counted = self.weights[scored] * differ / self.weights[scored].sum()
        weights = np.append(counted * own.stands_in, counted * rival.stands_in)
        residuals = self.residuals[scored]
        return hidden_bias(gain, np.append(residuals, -residuals), float(weights.sum()), weights)

    def best_constant(self, scored: np.ndarray) -> tuple[np.ndarray, Choice, Choice]:
        """The action that is best on the whole log, its choice, and the choice that is fair to score.

        In that one, each fold takes the action that is best on the other rows, so the winner's luck is not counted.
        Where a mask forbids an action, the next best is taken.
        """
        rows, grid = np.arange(len(self.rewards)), self._grid[0]
        ranking = self._ranking(np.ones(len(rows), bool))
        actions = self._first_allowed(scored, ranking)
        fair = actions.copy()
        for fold in range(FOLDS):
            own = scored % FOLDS == fold
            fair[own] = self._first_allowed(scored[own], self._ranking(~np.isin(rows, scored[own])))
        return grid[ranking[0]], self.choice_of(scored, grid[actions]), self.choice_of(scored, grid[fair])

    def _first_allowed(self, rows: np.ndarray, ranking: np.ndarray) -> np.ndarray:
        if self._mask is None:
            return np.full(len(rows), ranking[0])
        return ranking[self._allowed(rows)[:, ranking].argmax(1)]

    def _allowed(self, rows: np.ndarray | slice) -> np.ndarray:
        """(rows, grid) flags. A mixed action's first one-hot says which of the mask's flags is its own."""
        assert self._mask is not None
        flags = self._mask[rows]
        return flags if self._count else flags[:, self._grid[0][:, : flags.shape[1]].argmax(1)]

    def _ranking(self, used: np.ndarray) -> np.ndarray:
        """Places in the grid, by a doubly robust estimate from these rows less its standard error."""
        grid, nearest, advantages, inverses = self._grid
        weights = (self.weights * used)[: len(advantages), None]
        weights = weights if self._mask is None else weights * self._allowed(slice(len(advantages)))
        ratios = self.weights * used * inverses
        total, sums, squares = (
            np.bincount(nearest, each, len(grid)) for each in (ratios, ratios * self.residuals, ratios**2)
        )
        with np.errstate(invalid="ignore"):  # an action with no rows comes last
            direct = (weights * advantages).sum(0) / weights.sum(0)
            return np.argsort(-direct - (sums - self.residuals.std() * np.sqrt(squares)) / total, kind="stable")

    @cached_property
    def _grid(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The constant actions; each row's nearest; their (some rows, actions) predicted advantages over the logged
        action; and each row's inverse propensity.
        """
        rows, grid, nearest = np.arange(len(self.rewards)), np.arange(self._count), self.actions
        if isinstance(self.logger, MixedLogger):  # the usual combinations of labels, each over its own numbers
            usual = range(min(len(self.logger.combinations), _GRID))
            width = self.logger.combinations.shape[1]
            grid = np.concatenate([_spread_over(self.actions[self.logger.logged == each], width) for each in usual])
            lengths = np.where(np.arange(grid.shape[1]) < width, _LABELS_APART, 1)
            nearest = _nearest(self.actions * lengths, grid * lengths)
        elif not self._count:
            grid = _spread_over(self.actions)
            nearest = _nearest(self.actions, grid)
        some = rows[: max(min(_MOST_PAIRS // len(grid), 5000), 100)]
        predicted = self._model(some.repeat(len(grid)), np.concatenate([grid] * len(some)))
        chances = self.logger.chance(rows, self.actions) if self.propensities is None else self.propensities
        advantages = predicted.reshape(len(some), -1) - self._predicted[some, None]
        return grid, nearest, advantages, 1 / chances.clip(chances.mean() / len(rows))


def _spread_over(actions: np.ndarray, alike: int = 0) -> np.ndarray:
    """Some actions that cover the quantiles of these, whose first `alike` columns do not vary."""
    if not (parts := actions.shape[1] - alike):
        return actions[:1]
    levels = np.vstack([qmc.Halton(parts, scramble=False).random(min(_GRID * parts, _MOST_GRID)), [1] * parts])
    levels = np.pad(levels, [(0, 0), (alike, 0)])
    columns = [np.quantile(*each, method="nearest") for each in zip(actions.T, levels.T, strict=True)]
    return np.unique(np.column_stack(columns), axis=0)


def _nearest(actions: np.ndarray, grid: np.ndarray) -> np.ndarray:
    parts = blocks(len(actions), 8 * len(grid))
    return np.concatenate([(np.square(grid).sum(1) - 2 * actions[part] @ grid.T).argmin(1) for part in parts])


def lacks_overlap(chances: np.ndarray, matches: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Flags for the pairs where the logger gives the policy's action next to no chance.

    In the order of that chance, they are the longest prefix with next to no matches: a few at most, and far fewer than
    as many of the pairs that follow have. So a thin but even exploration of many actions is no lack of overlap.
    """
    if not matches.any():
        return ~matches
    levels, places = np.unique(chances, return_inverse=True)
    mass, matched = (np.bincount(places, each).cumsum() for each in (shares, shares * matches))
    # A match whose importance weight is under 1 is that much less evidence.
    evidence = np.bincount(places, matches * shares / np.maximum(shares, chances)).cumsum()
    following = np.interp(2 * mass, mass, matched) - matched + (2 * mass - mass[-1]).clip(0)
    is_empty = (evidence <= _FEW_MATCHES) & (following >= _CONTRAST * (matched + 1))
    return chances <= levels[is_empty].max(initial=0)


def _calibrated(chances: np.ndarray, matches: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The rate of matches among pairs with a like chance, by isotonic regression. It keeps weights from exploding."""
    rates = IsotonicRegression(out_of_bounds="clip").fit(chances, 1.0 * matches, weights).predict(chances)
    return rates.clip(rates[rates > 0].min(initial=1))


def _faults(weights: np.ndarray, mean_ratio: float, error: float) -> tuple[str, ...]:
    if abs(mean_ratio - 1) > max(_MOST_MISFIT, _MISFIT_ERRORS * error):
        return (
            f"actions have importance weights that average {mean_ratio:.2g}, not 1, so the log contradicts its "
            "propensities. Each must be the chance of the action that was logged, and no action's rows may be missing.",
        )
    if (effective := weights.sum() ** 2 / (weights @ weights)) < _FEWEST_EFFECTIVE:
        return (f"actions are seldom logged: the effective sample size is {effective:.1f}. Log them more often.",)
    return ()


def _typical_ratio(scores: Scores, counted: np.ndarray) -> float:
    """The importance weight of the match that stands for a random row: as seen, or as expected if that is more."""
    if not counted.any():
        return 0.0
    return float(max(counted @ scores.ratios**2, counted @ scores.expected_squares) / counted.sum())


def _margin(terms: np.ndarray, unseen: np.ndarray) -> float:
    """How far the 95% interval of a sum reaches above it, from its centred terms.

    It is the Bayesian bootstrap's, by its first three cumulants, with half a row for each `unseen` term that would
    raise the sum. For the rate of a rare event that is Jeffreys's bound, which holds even if no event has been seen.
    """
    shift, variance, third = (np.sum(terms**power) + np.sum(unseen.clip(0) ** power) / 2 for power in (1, 2, 3))
    if not variance > 0:
        return 0.0
    return max(float(pearson3.ppf(0.975, 2 * third / variance**1.5, shift, np.sqrt(variance))), 0)
