"""What makes a log unfit to learn from, though every cell is sound: copies, leaks, and a logger that never explores."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.columns import Column
from ding_ext.spec.images import is_grid
from ding_ext.tree import Tree, leaves

#: The rows that are looked at, the most features, and the fewest rows that show anything.
_ROWS, _FEATURES, _FEWEST_ROWS = 20_000, 256, 50
#: A feature with up to this many values is judged by the mean outcome at each.
_FEW_VALUES = 20


@dataclass(frozen=True)
class Sample:
    dataset: OfflineDataset
    #: (n,) rows of the log, in order; (n, features) with gaps filled; and (n, parts).
    rows: np.ndarray
    features: np.ndarray
    actions: np.ndarray
    names: list[str]
    #: Whether the features are all of the observation.
    is_whole: bool

    @classmethod
    def of(cls, dataset: OfflineDataset) -> "Sample | None":
        """Runs of neighbouring rows. None for a log that is too small, or has nothing but pictures."""
        log, count = dataset.log, min(len(dataset), _ROWS)
        firsts = np.linspace(0, len(dataset) - count // 20, 20).astype(np.int64)
        rows = dataset.log_rows(
            np.unique(firsts[:, None] + np.arange(count // 20)) if count == _ROWS else np.arange(count)
        )
        parts = _numbers(log.columns["obs"])
        names = [f"{name}[{place}]" for name, each in parts.items() for place in range(int(np.prod(each.shape[1:])))]
        if log.spec.table:
            names = [
                f"{each.name}[{place}]" if each.shape else each.name
                for each in log.spec.features
                for place in range(each.size)
            ]
        if count < _FEWEST_ROWS or not parts or log.spec.is_featureless:
            return None
        actions = log.columns["action"].take(rows).numpy().reshape(len(rows), -1).astype(np.float64)
        is_whole = len(names) <= _FEATURES and len(parts) == len(leaves(log.columns["obs"]))
        return cls(dataset, rows, _matrix(log.columns["obs"], rows), actions, names[:_FEATURES], is_whole)


def _numbers(obs: Tree) -> dict[str, Column]:
    return {name: each for name, each in leaves(obs, "obs").items() if not is_grid(each.shape[1:], each.dtype)}


def _matrix(obs: Tree, rows: np.ndarray) -> np.ndarray:
    blocks = np.array_split(rows, len(rows) // 500 + 1)
    parts = [
        np.concatenate([each.take(block).numpy().reshape(len(block), -1)[:, :_FEATURES].copy() for block in blocks])
        for each in _numbers(obs).values()
    ]
    values = np.concatenate(parts, axis=1, dtype=np.float64)[:, :_FEATURES]
    return np.where(np.isnan(values), np.nan_to_num(np.fmin.reduce(values)) - 1, values)


def copies(sample: Sample) -> Iterator[str]:
    """In a small world equal rows are chance. Here nearly every observation that recurs has the same outcome too."""
    log = sample.dataset.log
    outcome = np.column_stack([sample.actions, log.rewards[sample.rows], _matrix(log.columns["next_obs"], sample.rows)])
    rows, states = (len(np.unique(each, axis=0)) for each in (np.hstack([sample.features, outcome]), sample.features))
    repeated = len(sample.rows) - rows
    if (
        sample.is_whole
        and 100 * repeated >= len(sample.rows)
        and 4 * states > len(sample.rows)
        and 10 * (rows - states) < repeated
    ):
        yield (
            f"{repeated / len(sample.rows):.0%} of the transitions are exact copies of others. If they were logged "
            "once, remove the copies, or map an episode and a step column: held-out rows may otherwise be trained on."
        )


def leaks(sample: Sample) -> Iterator[str]:
    log, features = sample.dataset.log, sample.features
    rewards, episodes = log.rewards[sample.rows].astype(np.float64), log.episode_of(sample.rows)
    advice = "If it is known only after the decision, take it out of the features."
    if len(log.sizes) == len(log.rewards):
        found = (_explained(features, rewards) > 0.8) | _decides(features, rewards)
        what = "the reward"
    else:
        # A reward that follows from the state is no leak, and the state after the step then tells it at least as well.
        steps = np.flatnonzero((np.diff(episodes) == 0) & (np.diff(sample.rows) == 1))
        following = _matrix(log.columns["next_obs"], sample.rows)
        now, after = (
            _explained(np.diff(each, axis=0)[steps], np.diff(rewards)[steps]) for each in (features, following)
        )
        found = (now > 0.9) & (now > after) & (_explained(features, rewards) > 0.9)
        what = "the reward"
        if not found.any() and len(firsts := np.unique(episodes, return_index=True)[1]) >= _FEWEST_ROWS:
            found = _explained(features[firsts], log.returns[episodes[firsts]]) > 0.97
            found &= (np.diff(features, axis=0)[steps] == 0).all(0)
            what = "its episode's return"
    for place in np.flatnonzero(found)[:8]:
        yield f"Column {sample.names[place]} gives {what} away. {advice}"


def _explained(features: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """For each feature, the share of the outcome's variance that it explains."""
    found = np.zeros(features.shape[1])
    if len(outcome) < _FEWEST_ROWS or not outcome.var():
        return found
    for place, values in enumerate(features.T):
        levels, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(levels) > min(_FEW_VALUES, len(values) // 10):
            found[place] = np.corrcoef(values, outcome)[0, 1] ** 2
        else:
            found[place] = (np.bincount(inverse, outcome) / counts)[inverse].var() / outcome.var()
    return found


def _decides(features: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """For each feature, whether a rare reward always comes when it is above its least value, as with money spent."""
    paid, above = rewards != np.median(rewards), features > features.min(0)
    if not 0 < paid.mean() < 0.5:
        return np.zeros(features.shape[1], bool)
    return ~(above & ~paid[:, None]).any(0) & (paid.mean() ** above.sum(0) < 1e-12)


def copied_actions(sample: Sample) -> Iterator[str]:
    spec, varied = sample.dataset.log.spec, np.ptp(sample.actions, axis=0) > 0
    labels = [getattr(each, "categories", ()) for each in spec.features for _ in range(each.size)] if spec.table else []
    twins = []
    for action in sample.actions.T[varied]:
        alike = np.isclose(sample.features, action[:, None], rtol=1e-5, atol=0).mean(0) > 0.99
        twins += [place for place in np.flatnonzero(alike) if not labels or labels[place] == spec.action.choices][:1]
    if twins and len(twins) == varied.sum():
        yield (
            f"The action is a copy of {', '.join(sample.names[place] for place in twins[:8])}, so a clone of the log "
            "would stand still. Take that out of the features, or log the command that was given and not its result."
        )


def lack_of_exploration(sample: Sample, discrete: bool) -> Iterator[str]:
    """A tree or a linear model that predicts the held-out actions shows that the features decide them."""
    from sklearn import linear_model, tree

    features = (sample.features - sample.features.mean(0)) / (sample.features.std(0) + 1e-12)
    actions = np.unique(sample.actions, axis=0, return_inverse=True)[1].reshape(-1) if discrete else sample.actions
    held = np.random.default_rng(0).random(len(actions)) < 0.25
    if len(actions) < 4 * _FEWEST_ROWS or not np.ptp(actions[~held], axis=0).any():
        return
    models = [linear_model.LinearRegression(), tree.DecisionTreeRegressor(max_depth=12, random_state=0)]
    if discrete:
        linear = [linear_model.LogisticRegression(C=1e4, max_iter=200)] if actions.max() < _FEW_VALUES else []
        models = [tree.DecisionTreeClassifier(max_depth=12, random_state=0), *linear]
    for model in models:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a model that has not converged only fails to show it
            score = model.fit(features[~held], actions[~held]).score(features[held], actions[held])
        guess = np.bincount(actions[held]).max() / held.sum() if discrete else 0
        if 1 - score < (min(0.01, (1 - guess) / 20) if discrete else 0.001):
            yield (
                "The logger never explores: its actions follow from the features. The log cannot show what other "
                "actions would earn, so it serves for cloning. To improve on it, log some actions chosen at random."
            )
            return
