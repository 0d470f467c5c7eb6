"""Starts a policy from a run's weights, with its own settings."""

from collections.abc import Collection
from typing import Any

import torch

from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.config.plain import encode, flatten
from ding_ext.spec.processor import Processor
from ding_ext.training.state import State, capture, restore

_BUDGET = "_algorithm.budget."


def take_weights(algorithm: Algorithm, saved: dict[str, Any]) -> None:
    """Load the networks and the processor alone. Optimisers and schedules start afresh."""
    sides = {False: saved["state"]["weights"], True: capture(algorithm.policy)["weights"]}  # the limits may differ
    weights = {name: value for own, side in sides.items() for name, value in side.items() if (_BUDGET in name) == own}
    restore(algorithm.policy, {"weights": weights, "gradients": {}, "objects": {}})
    adapter_of(algorithm).processor = Processor.from_state(saved["scaler"])


def take_state(algorithm: Algorithm, saved: dict[str, Any]) -> None:
    """Load the whole state, except learning rates, the layers' options, and what holds a setting that now differs."""
    then, now = (
        flatten({"learn": cfg.get("learn") or {}}) for cfg in (saved["config"]["policy"], encode(algorithm.cfg))
    )
    changed = [(then[name], now[name]) for name in then.keys() & now.keys() if then[name] != now[name]]
    state: State = saved["state"]
    objects = _keeping_own_settings(state["objects"], capture(algorithm.policy)["objects"], changed)
    restore(algorithm.policy, {**state, "objects": objects, "layers": {}, "requires_grad": {}})
    adapter_of(algorithm).processor = Processor.from_state(saved["scaler"])
    if (stored := saved["config"]["policy"].get("schema")) or "schema" in algorithm.cfg:
        algorithm.cfg["schema"] = stored


def _keeping_own_settings(saved: Any, own: Any, changed: Collection[tuple[Any, Any]]) -> Any:
    """Return the saved state, with the policy's own value wherever the two are a (saved, own) pair in `changed`."""
    if isinstance(saved, dict) and isinstance(own, dict):
        if saved.keys() == {"moments", "groups"} or "base_lrs" in saved:  # an optimiser, or its scheduler
            return {**saved, **{name: own[name] for name in ("groups", "base_lrs") if name in own}}
        return {key: _keeping_own_settings(value, own.get(key), changed) for key, value in saved.items()}
    if isinstance(saved, tuple) and isinstance(own, tuple) and len(saved) == len(own):
        return tuple(_keeping_own_settings(*pair, changed) for pair in zip(saved, own, strict=True))
    plain = not isinstance(saved, torch.Tensor) and not isinstance(own, torch.Tensor)
    return own if plain and (saved, own) in changed else saved
