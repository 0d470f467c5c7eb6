"""The id under which a served log records a policy."""

import zlib

from ding_ext.acting.actor import Actor
from ding_ext.training.state import digest


def policy_id(actor: Actor) -> str:
    """Twelve hexadecimal digits, which follow from its weights and its features, and not from where it is kept."""
    names = ",".join(each.name for each in actor.processor.spec.features)
    return f"{digest(actor.algorithm.policy):08x}{zlib.crc32(names.encode()) >> 16:04x}"
