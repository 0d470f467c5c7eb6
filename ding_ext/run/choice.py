"""Which of a run's checkpoints to deploy, and why, in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import ndtri

from ding_ext.estimates.results import Improvement
from ding_ext.evaluation.ranking import ESTIMATE, LOW_END, PLAYED, best_first
from ding_ext.run.assessment import Assessment
from ding_ext.settings import ESTIMATORS

#: A policy is taken only if it is 95% sure, which is this many standard errors, to lose less than this share.
_SURE, _BEARABLE_LOSS = 1.645, 0.05


def _lower_bound(gain: Improvement, errors: float) -> float:
    """The improvement less that many standard errors, and what is at risk. Allowing for a choice changes nothing."""
    value, below, _ = gain.margins
    return value - (gain.at_risk or 0) + errors * below / float(ndtri(0.025 / gain.candidates))


def is_credible(gain: Improvement) -> bool:
    """Whether to act on a gain. It need not be proven, if it is probable and a loss would be small."""
    if not gain.can_be_chosen:
        return False
    return _lower_bound(gain, 1) > 0 and _lower_bound(gain, _SURE) > -_BEARABLE_LOSS * abs(gain.logged)


def cautious_scores(candidate: Assessment) -> dict[str, float]:
    """Its scores, where the estimate is the improvement less one standard error and what is at risk."""
    scores = {name: value for name, value in candidate.scores.items() if name != ESTIMATE}
    return {**scores, ESTIMATE: _lower_bound(candidate.result, 1)} if candidate.result.can_be_chosen else scores


def limit_rank(candidate: Assessment, among: int) -> tuple[bool, tuple[int, float]]:
    """Lower is better. Best is to keep the limits even by intervals that allow for a choice among that many."""
    return not candidate.result.among(among).keeps_limits, candidate.result.limit_rank


def limits_first(ranked: Sequence[Assessment]) -> list[Assessment]:
    return sorted(ranked, key=lambda each: limit_rank(each, len(ranked)))


@dataclass(frozen=True)
class Choice:
    #: Best first.
    ranked: list[Assessment]
    metric: str
    why: str


def choose(checkpoints: Sequence[Assessment], by: str | None) -> Choice:
    """Rank a run's checkpoints. Of equal ones, the latest goes first."""
    latest_first = sorted(checkpoints, key=lambda each: -each.train_iter)
    asked, note = (by or "").lstrip("+-"), ""
    if asked in (*ESTIMATORS, ESTIMATE) and not any(asked in each.scores for each in checkpoints):
        by, note = None, f" The log supports no {asked} estimate for any checkpoint."
    scores = [each.scores if by else cautious_scores(each) for each in latest_first]
    order, metric, sign = best_first(scores, by)
    ranked = [latest_first[index] for index in order]
    if not by and (within := limits_first(ranked))[0] is not ranked[0]:
        return Choice(within, metric, "Others may earn more, but do less well by the limits.")
    scored = [latest_first[index] for index in order if metric in scores[index]]
    if unscored := len(ranked) - len(scored):
        note += f" {unscored} with no {metric} to go by come last."
    return Choice(ranked, metric, _why(scored, metric, sign, cautious=not by) + note)


def _why(ranked: list[Assessment], metric: str, sign: int, cautious: bool) -> str:
    best, *others = ranked
    score, most = best.scores.get(metric, 0.0), "highest" if sign > 0 else "lowest"
    if metric == PLAYED:
        return f"It earned the {most} return in the environment, {score:.4g}."
    if metric == LOW_END:
        end = "high end of the estimated cost" if best.cost else "low end of the estimated return"
        return f"Going by the {end}, {-score if best.cost else score:.4g}, as an estimate in doubt is ranked."
    if metric not in best.every_estimate:
        why = f"It has the {most} {metric}, {score:.4g}."
        imitates = metric.startswith(("action_", "energy_"))
        return f"{why} That favours imitation of the log, and says little of return." if imitates else why
    own, *rivals = (each.every_estimate[metric] for each in ranked)
    most = "highest" if (sign > 0) != best.cost else "lowest"
    name = "estimate" if metric == ESTIMATE else f"{metric.upper()} estimate"
    why = f"It has the {most} {name} of {'cost' if best.cost else 'return'}, {own.value:.4g}."
    if cautious:
        why = f"It has the best estimate, {own.value:.4g}, once each is made worse by its standard error"
        why += "." if best.result.trusted else " and by the doubts about it."
    if close := sum((each.high or 0) >= (own.low or 0) and (each.low or 0) <= (own.high or 0) for each in rivals):
        why += f" Its interval overlaps those of {close} of the other {len(others)}, so the lead is not certain."
    return why
