"""Data that is held elsewhere: Ray object refs and futures."""

from __future__ import annotations

import sys
from concurrent import futures
from typing import Any

from ding_ext.deadline import slices
from ding_ext.errors import describe, warn

_TIMEOUT = 300


def is_reference(value: Any) -> bool:
    ray = sys.modules.get("ray")  # whoever holds a ref has imported it
    return isinstance(value, futures.Future) or (ray is not None and isinstance(value, ray.ObjectRef))


def resolved(references: list[Any]) -> tuple[list[Any], list[str]]:
    """What they hold, with lists opened, and why each lost one was."""
    values, faults = [], []
    for reference in references:
        future = reference if isinstance(reference, futures.Future) else reference.future()
        try:
            any(futures.wait([future], wait).done for wait in slices(_TIMEOUT))
            value = future.result(0)
        except Exception as error:
            faults.append(describe(error).strip().rpartition("\n")[2])
        else:
            values += value if isinstance(value, list) else [value]
    if faults:
        warn(f"{len(faults)} of {len(references)} references are lost, and are skipped. The first: {faults[0]}")
    return values, faults
