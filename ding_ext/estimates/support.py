"""Whether a log of episodes can speak for a policy at all: its exploration, its overlap, and the range it has seen."""

import math

import numpy as np
import torch

from ding_ext.estimates.difference import Valued
from ding_ext.models.encoded import EncodedLog

#: The share of a continuous action's spread that must be left once the state and its history have predicted it.
_LEAST_EXPLORATION = 0.05
#: The shares of a trusted policy's steps, beyond the logging policy's own: on which the members disagree, and whose
#: action the logger never takes.
_MOST_DISPUTED, _MOST_OUTSIDE = 0.5, 0.25
#: It may go beyond a logged range this many times as often as held-out episodes do, and on this share of steps more.
_TIMES_BEYOND, _MOST_BEYOND = 3, 0.001
_MORE_VARIETY = "A log with more varied actions would help, or a policy that keeps nearer to this one."


def doubts(log: EncodedLog, exploration: float, own: Valued, logging: Valued, role: str, behind: float) -> list[str]:
    """The reasons not to trust the estimate of a policy, which is at least that far `behind` its rival."""
    if exploration < _LEAST_EXPLORATION:
        return [
            f"The logger hardly explored: the state and its history predict all but {exploration:.1%} of its actions' "
            "spread, so the log cannot show what another action does. Add some random noise to them, and log again."
        ]
    found, played, outside = [], own.played, own.correction.share_outside
    if outside - logging.correction.share_outside > _MOST_OUTSIDE:
        found.append(f"In {outside:.0%} of its steps the {role} takes an action that the log never takes there.")
    if played.share_out_of_distribution - logging.played.share_out_of_distribution > _MOST_DISPUTED:
        found.append(f"The learned models disagree on {played.share_out_of_distribution:.0%} of the {role}'s steps.")

    excess = played.shares_beyond - _TIMES_BEYOND * np.maximum(logging.played.shares_beyond, _held_out_beyond(log))
    places = [each for each in np.argsort(-excess)[:3] if excess[each] > _MOST_BEYOND]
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


def _held_out_beyond(log: EncodedLog) -> np.ndarray:
    """For each part of a state, and the reward: the share of steps beyond the range of all the other episodes."""
    values = torch.cat([log.steps.next_state, log.steps.reward[:, None]], 1)
    both = torch.stack([values, -values])
    holds_the_most = log.episodes[:, None] == log.episodes[both.argmax(1, keepdim=True)]
    most_of_others = both.masked_fill(holds_the_most, -math.inf).amax(1, keepdim=True)
    return (both > most_of_others).any(0).float().mean(0).numpy()
