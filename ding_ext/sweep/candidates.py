"""Checkpoints of several runs as candidates: spending real episodes on those that may be the best, and ranking them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ding_ext.acting.environments import EnvSource
from ding_ext.algorithms.grids import CLONE
from ding_ext.estimates.results import Estimate
from ding_ext.evaluation.ranking import PLAYED, best_first
from ding_ext.models.fitting import Stages
from ding_ext.modules import SOLE
from ding_ext.run.assessment import Assessment, Assessor
from ding_ext.run.choice import cautious_scores, is_credible, limit_rank, limits_first
from ding_ext.run.trained import load_policy
from ding_ext.sweep.plan import Plan, Trial

#: Each costs a paired comparison with the clone.
_MOST_CHALLENGERS = 4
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


def ranked(candidates: Sequence[Assessment], returns: Sequence[Sequence[float]] = ()) -> list[Assessment]:
    """Best first. `returns` has, for each candidate, those of the episodes that a sweep played with it."""
    if len(candidates) < 2:
        return list(candidates)
    scores = list(map(cautious_scores, candidates))
    if any(returns):
        means, errors = beliefs([each.reward_estimate for each in candidates], returns)
        cautious = means - errors  # so that a candidate with few episodes does not win by luck
        scores = [{**each, PLAYED: value} for each, value in zip(scores, cautious, strict=True)]
    elif not all(PLAYED in each for each in scores):  # a run is no better for having had an environment
        scores = [{name: value for name, value in each.items() if name != PLAYED} for each in scores]
    return limits_first([candidates[index] for index in best_first(scores)[0]])


def beats(challenger: Assessment, incumbent: Assessment, assessor: Assessor) -> bool:
    """Whether the challenger is credibly better. Its gain is to be credible over the incumbent, in a paired comparison;
    or else over the log, and then it must not seem to lose to an incumbent that has an estimate to go by.
    """
    own = challenger.result
    if not own.can_be_chosen or not incumbent.result.can_be_chosen:
        return is_credible(own)
    paired = replace(assessor, against=f"{incumbent.run}:{incumbent.names[0]}")
    data = assessor.logs.of(challenger.run, SOLE)
    gain = paired.assess(challenger.run, SOLE, data, challenger.names[0])[0].result
    return is_credible(gain) or (is_credible(own) and (gain.value or 0) > 0)


def chosen_first(plan: Plan, candidates: Sequence[Assessment], assessor: Assessor) -> tuple[list[Assessment], str]:
    """Return the ranking with the choice at its head, and the reason for that choice."""
    order = ranked(candidates, [plan.played.get(each.key, []) for each in candidates])
    level = [each for each in order if limit_rank(each, len(order)) == limit_rank(order[0], len(order))]
    winner, why = _best_of(plan, level, assessor)
    if len(level) < len(order):
        why = (
            f"It is one of the {len(level)} that keep the limits best. {why}"
            if level[1:]
            else "It keeps the limits best."
        )
    return [winner, *(each for each in order if each is not winner)], why


def _best_of(plan: Plan, order: Sequence[Assessment], assessor: Assessor) -> tuple[Assessment, str]:
    if any(plan.played.get(each.key) for each in order) or all(PLAYED in each.scores for each in order):
        return order[0], "It earned the most in the environment."
    if all(each.result.value is None for each in order):
        return order[0], "The log supports no estimate, so it is the one most like the log."
    clone = next((each for each in order if _is_clone(plan.trial_of(each.run))), None)
    if clone is None:
        return order[0], "It has the highest cautious estimate."
    challengers = [each for each in order if not _is_clone(plan.trial_of(each.run))][:_MOST_CHALLENGERS]
    winner = next((each for each in challengers if beats(each, clone, assessor)), clone)
    if winner is clone:
        return clone, "It is a clone of the log, and no other is credibly better."
    return winner, "It has the highest cautious estimate of those that probably beat a clone of the log."


def _is_clone(trial: Trial) -> bool:
    return trial.policy == CLONE and "offline.keep_best" not in trial.settings


def play(plan: Plan, candidates: Sequence[Assessment], stage: Stages, env: EnvSource | None = None) -> None:
    """Play what is left of the sweep's episodes. Each return is saved at once, as a real one cannot be had again.

    `env` stands in for the plan's. For `train` they are whole and undiscounted, as those of its evaluations are.
    """
    if (env := env or plan.env) is None:
        return
    budget = plan.episodes or plan.episodes_each * len(candidates)
    advance = stage("Playing", budget)
    while sum(map(len, plan.played.values())) < budget:
        returns = [plan.played.get(each.key, []) for each in candidates]
        index = next_to_play([each.reward_estimate for each in candidates], returns)
        candidate = candidates[index]
        actor = load_policy(candidate.run, candidate.names[0]).actor
        steps = actor.play(env, [len(returns[index])])
        weights = itertools.repeat(1.0) if plan.chooses else candidate.result.objective.weights
        earned = sum(weight * step["reward"] for weight, (_, step) in zip(weights, steps, strict=False))
        plan.played[candidate.key] = [*returns[index], float(earned)]
        plan.save()
        advance()
