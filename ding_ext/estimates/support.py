"""Whether a log of episodes can speak for a policy at all: its exploration, its overlap, and the range it has seen."""

import math

import numpy as np
import torch

from ding_ext.estimates.correction import Corrector
from ding_ext.estimates.difference import Valued
from ding_ext.estimates.objective import Objective, covered_steps, steps_counted
from ding_ext.estimates.results import Estimate
from ding_ext.models.encoded import EncodedLog
from ding_ext.models.learned import LearnedModels
from ding_ext.models.world import Rollouts

#: The share of a continuous action's spread that must be left once the state and its history have predicted it.
#: A clone misses a tenth of it even where the logger is a network that draws nothing.
_LEAST_EXPLORATION = 0.15
#: The shares of a trusted policy's steps, beyond the logging policy's own: on which the members disagree, and whose
#: action the logger never takes.
_MOST_DISPUTED, _MOST_OUTSIDE = 0.5, 0.25
#: It may go beyond a logged range this many times as often as held-out episodes do, and on this share of steps more.
_TIMES_BEYOND, _MOST_BEYOND = 3, 0.001
#: Of the models' errors with what should leave no trace in them.
_MOST_CORRELATION = 0.2
#: An episode that outlives the log's longest is taken to go on for at most this many times as long.
_LONGER = 10
#: If this share of the episodes have the greatest length, that is a true limit.
_AT_A_LIMIT = 0.05
#: Where the logger hardly explored, a policy may be chosen if at most this share of its actions are unusual for it.
_MOST_UNUSUAL = 0.1
#: In a choice, a step beyond the logged range counts as losing this many times the whole span of the rewards.
_PRICE_BEYOND = 10
_MORE_VARIETY = "A log with more varied actions would help, or a policy that keeps nearer to this one."


def lack_of_exploration(corrector: Corrector) -> list[str]:
    if corrector.exploration < _LEAST_EXPLORATION:
        return [
            f"The logger hardly explored: the state and its history predict all but {corrector.exploration:.1%} of its "
            "actions' spread, so the log cannot show what another action does. Add some noise to them, and log again."
        ]
    return []


def signs_of_bias(corrector: Corrector, logging: Valued) -> tuple[list[str], float | None]:
    """Return the doubts, and what a choice takes off every estimate for them. None if no figure can be put on them."""
    delayed, hidden = corrector.unexplained(logging.correction)
    if hidden.correlation > _MOST_CORRELATION:
        return [
            "The logged probabilities show that the decisions went by something that is not logged, and that bears on "
            "the outcomes. Log it as a feature. Until then only importance sampling is sound: see evaluate --verbose."
        ], None
    if delayed.correlation > _MOST_CORRELATION:
        return [
            "Earlier actions go with later outcomes in a way that the learned models miss. Add a feature that carries "
            "their effect, such as a running total."
        ], delayed.effect
    return [], 0.0


def outlives_the_log(
    log: EncodedLog, objective: Objective, own: Rollouts, other: Rollouts, gain: Estimate
) -> list[str]:
    """Where episodes end by themselves, the longest in the log is no true limit, and what follows it may decide."""
    lengths = log.data.episode_lengths
    has_limit = covered_steps(log.data) < math.inf or np.mean(lengths == lengths.max()) > _AT_A_LIMIT
    if has_limit or objective.horizon != lengths.max():
        return []
    steps = min(1 / (1 - objective.discount + 1e-9), _LONGER * objective.horizon)
    rest = steps * (own.share_cut_off * own.returns.mean() - other.share_cut_off * other.returns.mean())
    value, below, above = gain.margins
    if not (value - below > 0 > value + rest or value + above < 0 < value + rest):
        return []
    return [
        f"This counts {objective.horizon:,} steps, as the log's longest episode has. The policy's episodes often go on "
        "longer, and what they earn then could turn the verdict. Give the true limit: --horizon N."
    ]


def outgrows_the_log(models: LearnedModels, objective: Objective, own: Rollouts) -> list[str]:
    """Where outcomes go by the age, the log cannot say what they are at a greater one."""
    if 0 not in models.clocks or not own.share_cut_off:  # the first clock is the age
        return []
    if len(objective.weights) <= (oldest := int(steps_counted(models.log.data)[0].max())):
        return []
    return [
        f"Outcomes change with an episode's age, and none in the log is over {oldest:,} steps. Lower the --horizon."
    ]


def doubts(
    log: EncodedLog, own: Valued, logging: Valued, usual_beyond: np.ndarray, role: str, behind: float
) -> list[str]:
    """The reasons not to trust the estimate of one policy, which is at least that far `behind` its rival."""
    found, played = _lack_of_overlap(own, logging, role), own.played
    excess = _excess(own, logging, usual_beyond)
    places = [each for each in np.argsort(-excess)[:3] if excess[each]]
    # A loss stands if even the log's whole range of rewards, on each step out there, would not make up for it.
    steps_beyond = min(played.shares_beyond.sum(), 1) * float(played.visits.sum())
    if places and behind < steps_beyond * log.reward_span:
        named = ", ".join(f"{log.names[each]} in {played.shares_beyond[each]:.1%}" for each in places)
        gain = float((played.returns - logging.played.returns).mean())
        found.append(
            f"The {role} goes beyond the range that the log has seen: {named} of its steps. "
            f"If nothing changes out there, it gains {gain:+.4g} over the log."
        )
    return [*found[:-1], f"{found[-1]} {_MORE_VARIETY}"] if found else []


def at_risk(corrector: Corrector, own: Valued, logging: Valued, usual_beyond: np.ndarray) -> float | None:
    """What a choice takes off a policy's estimate for the doubts about it. None if no figure can be put on them.

    A running total, such as a distance, is not priced: a faster policy gets further with it.
    """
    is_bold = corrector.exploration < _LEAST_EXPLORATION and own.correction.share_unusual > _MOST_UNUSUAL
    if is_bold or _lack_of_overlap(own, logging, "policy"):
        return None
    log, excess = corrector.models.log, _excess(own, logging, usual_beyond)
    changes = (log.steps.next_state - log.steps.state)[log.steps.done == 0, : log.coding.numbers]
    if len(changes) > 1 and log.coding.numbers:
        excess[: log.coding.numbers] *= (changes.mean(0).abs() < changes.std(0)).numpy()
    return _PRICE_BEYOND * log.reward_span * min(float(excess.sum()), 1) * float(own.played.visits.sum())


def _lack_of_overlap(own: Valued, logging: Valued, role: str) -> list[str]:
    found, outside, disputed = [], own.correction.share_outside, own.played.share_out_of_distribution
    if outside - logging.correction.share_outside > _MOST_OUTSIDE:
        found.append(f"In {outside:.0%} of its steps the {role} takes an action that the log never takes there.")
    if disputed - logging.played.share_out_of_distribution > _MOST_DISPUTED:
        found.append(f"The learned models disagree on {disputed:.0%} of the {role}'s steps.")
    return found


def _excess(own: Valued, logging: Valued, usual_beyond: np.ndarray) -> np.ndarray:
    """For each part of a state, and the reward: the share of steps beyond its range, over what is allowed."""
    excess = own.played.shares_beyond - _TIMES_BEYOND * np.maximum(logging.played.shares_beyond, usual_beyond)
    return excess * (excess > _MOST_BEYOND)


def held_out_beyond(log: EncodedLog) -> np.ndarray:
    """For each part of a state, and the reward: the share of steps beyond the range of all the other episodes."""
    values = torch.cat([log.steps.next_state, log.steps.reward[:, None]], 1)
    both = torch.stack([values, -values])
    holds_the_most = log.episodes[:, None] == log.episodes[both.argmax(1, keepdim=True)]
    most_of_others = both.masked_fill(holds_the_most, -math.inf).amax(1, keepdim=True)
    return (both > most_of_others).any(0).float().mean(0).numpy()
