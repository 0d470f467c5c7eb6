"""Checkpoints of several runs as candidates: playing episodes with them, and ranking them."""

from collections.abc import Callable, Sequence

from ding_ext.evaluation.ranking import PLAYED, best_first
from ding_ext.run.assessment import Assessment
from ding_ext.run.trained import load_policy
from ding_ext.sweep.bandit import beliefs, next_to_play
from ding_ext.sweep.plan import Plan

_EPISODES_EACH = 5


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


def play(plan: Plan, candidates: Sequence[Assessment], stage: Callable[[str, int], Callable[[], None]]) -> None:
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
