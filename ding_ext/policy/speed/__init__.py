"""Speeds up one policy object, with the same mathematics and the same state_dict.

Everything here is a shadow: it is in place during an update, and gone afterwards.
"""

from ding_ext.policy.speed.acceleration import Acceleration, quick_passes, steps_straight_after_backward

__all__ = ["Acceleration", "quick_passes", "steps_straight_after_backward"]
