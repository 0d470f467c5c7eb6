"""Cheap policies to judge, and the means to play any of them."""

import inspect

import numpy as np
import pandas as pd

from problems.problem import Policy, Returns


def chances(given: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(rows, labels) probabilities, from either those or the chosen labels."""
    given = np.asarray(given)
    return given if given.ndim == 2 else (given[:, None] == labels).astype(float)


def draw(probabilities: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return (random.random((len(probabilities), 1)) > probabilities.cumsum(1)[:, :-1]).sum(1)


def playing(policy: Policy) -> Policy:
    """A function of the observations alone, for one batch of episodes from their start."""
    if list(inspect.signature(policy).parameters)[1:] != ["state"]:
        return policy
    state = None

    def act(rows: pd.DataFrame) -> np.ndarray:
        nonlocal state
        actions, state = policy(rows, state=state)
        return actions

    return act


def constant(action: object) -> Policy:
    return lambda rows: np.array([action]).repeat(len(rows), 0)


def uniform(labels: np.ndarray) -> Policy:
    return constant(np.full(len(labels), 1 / len(labels)))


def mixed(first: Policy, second: Policy, share: float, labels: np.ndarray) -> Policy:
    """At each step it follows `second` with the probability `share`."""
    return lambda rows: (1 - share) * chances(first(rows), labels) + share * chances(second(rows), labels)


def exploring(policy: Policy, share: float, labels: np.ndarray) -> Policy:
    return mixed(policy, uniform(labels), share, labels)


def noisy(policy: Policy, noise: float, low: float = -1, high: float = 1) -> Policy:
    random = np.random.default_rng(0)

    def act(rows: np.ndarray) -> np.ndarray:
        actions = policy(rows)
        return (actions + random.normal(0, noise, actions.shape)).clip(low, high).astype(np.float32)

    return act


def graded(
    best: Policy, worst: Policy, usual: Policy, logger: Policy, labels: np.ndarray, returns: Returns
) -> dict[str, Policy]:
    """`best`, and mixtures that gain a tenth, lose a tenth, and all but tie though they act unlike the logger."""
    logged, shares = np.mean(returns(logger)), np.linspace(0, 1, 5)

    def gaining(gain: float, lower: Policy, higher: Policy) -> Policy:
        values = [np.mean(returns(mixed(lower, higher, share, labels))) for share in shares]
        share = np.interp(logged + gain * abs(logged), np.maximum.accumulate(values), shares)
        return mixed(lower, higher, share, labels)

    return {
        "good": best,
        "a tenth better": gaining(0.12, usual, best),
        "near tie": gaining(-0.01, worst, best),
        "a tenth worse": gaining(-0.1, worst, usual),
    }


def greedy(models: list, features: pd.DataFrame, labels: np.ndarray) -> Policy:
    """It takes the label whose model predicts the most. `features` are those that the models were fitted on."""
    names, encoded = features.columns, pd.get_dummies(features).columns

    def act(rows: pd.DataFrame) -> np.ndarray:
        inputs = numbers(pd.DataFrame(rows, columns=names), encoded)
        return labels[np.argmax([model.predict(inputs) for model in models], 0)]

    return act


def numbers(features: pd.DataFrame, columns: pd.Index | None = None) -> np.ndarray:
    """With categories as one-hot columns, and 0 for a gap."""
    return pd.get_dummies(features).reindex(columns=columns, fill_value=0).astype(float).fillna(0).to_numpy()
