"""Checkpoints of several runs as candidates: spending real episodes on those that may be the best, and ranking them."""

import math
from collections.abc import Sequence

import numpy as np

from ding_ext.estimates.results import Estimate
from ding_ext.evaluation.ranking import PLAYED, best_first
from ding_ext.models.fitting import Stages
from ding_ext.run.assessment import Assessment
from ding_ext.run.trained import load_policy
from ding_ext.sweep.plan import Plan

_EPISODES_EACH = 5
#: Standard errors of optimism, as in Unifloral (Jackson and others, 2025).
_OPTIMISM = 2.0


def beliefs(priors: Sequence[Estimate], played: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate's mean return and its standard error, from a Gaussian prior and the episodes so far.

    The episodes also test the estimates, which may all be off by one amount, and by one factor that may be negative.
    """
    known = [each.value for each in priors if each.value is not None]
    centres = np.array([np.mean(known or [0]) if each.value is None else each.value for each in priors], float)
    counts = np.array([len(each) for each in played])
    means = np.array([np.mean(each) if each else 0 for each in played])
    seen = counts > 0
    scale = max(np.ptp([*centres, *means[seen]]), 0.05 * np.abs(centres).max(), 1e-9)
    widths = np.array([((each.high or 0) - (each.low or 0)) / 4 if each.trusted else scale for each in priors])
    if not known:
        widths[:] = 100 * scale
    # Until episodes repeat, their noise is taken from the spread of the candidates.
    squares = sum(float(np.square(np.subtract(each, np.mean(each))).sum()) for each in played if each)
    noise = (squares + (scale / 4) ** 2) / (counts.sum() - seen.sum() + 1)
    offsets = centres - centres.mean()
    prior = np.diag(np.maximum(widths, scale / 10) ** 2) + scale**2 + np.outer(offsets, offsets)
    gains = np.linalg.solve(prior[np.ix_(seen, seen)] + np.diag(noise / counts[seen]), prior[seen])
    return centres + (means - centres)[seen] @ gains, np.sqrt(prior.diagonal() - (gains * prior[seen]).sum(0))


def next_to_play(priors: Sequence[Estimate], played: Sequence[Sequence[float]]) -> int:
    """Of the leader and the rival with the highest upper bound, the one that is less certain."""
    means, errors = beliefs(priors, played)
    leader, bounds = int(means.argmax()), means + _OPTIMISM * errors
    bounds[leader] = -math.inf
    return max((leader, int(bounds.argmax())), key=lambda each: errors[each])


def ranked(candidates: Sequence[Assessment], returns: Sequence[Sequence[float]]) -> list[Assessment]:
    """Best first. `returns` has, for each candidate, those of the episodes that a sweep played with it."""
    scores = [each.scores for each in candidates]
    if any(returns):
        means, errors = beliefs([each.reward_estimate for each in candidates], returns)
        cautious = means - errors  # so that a candidate with few episodes does not win by luck
        scores = [{**each, PLAYED: value} for each, value in zip(scores, cautious, strict=True)]
    elif not all(PLAYED in each for each in scores):  # a run is no better for having had an environment
        scores = [{name: value for name, value in each.items() if name != PLAYED} for each in scores]
    return [candidates[index] for index in best_first(scores)[0]]


def play(plan: Plan, candidates: Sequence[Assessment], stage: Stages) -> None:
    """Play what is left of the sweep's episodes. Each return is saved at once, as a real one cannot be had again."""
    if plan.env is None:
        return
    budget = plan.episodes or _EPISODES_EACH * len(candidates)
    advance = stage("Playing", budget)
    while sum(map(len, plan.played.values())) < budget:
        returns = [plan.played.get(each.key, []) for each in candidates]
        index = next_to_play([each.reward_estimate for each in candidates], returns)
        candidate = candidates[index]
        actor = load_policy(candidate.run, candidate.names[0]).actor
        steps = actor.play(plan.env, [len(returns[index])])
        weights = candidate.result.objective.weights
        earned = sum(weight * step["reward"] for weight, (_, step) in zip(weights, steps, strict=False))
        plan.played[candidate.key] = [*returns[index], float(earned)]
        plan.save()
        advance()
