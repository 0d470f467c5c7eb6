"""The inputs by which an export takes a policy's history: `past_obs`, `past_action` and `past_length`, which come last.

Past actions are as the export itself gives actions. An ONNX file that has columns by name has their past ones so too.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ding_ext.acting.actor import Actor
from ding_ext.spec.features import Category, Feature
from ding_ext.spec.labels import are_texts
from ding_ext.spec.parts import stored_values
from ding_ext.spec.processor import Processor
from ding_ext.tree import Tree, leaves, map_named, map_tree

ACTION, LENGTH = "past_action", "past_length"


def action_columns(processor: Processor) -> list[Feature]:
    """Those of an action that an ONNX file takes as text, or part by part; none if it takes one array of numbers."""
    space = processor.spec.action
    if space.is_text:
        return [Category("action", categories=space.choices)]
    parts = zip(space.parts, space.labels, strict=True) if space.by_name and not processor.actions.chunk else ()
    return [Category(name, categories=labels) if are_texts(labels) else Feature(name) for name, labels in parts]


def descriptions(actor: Actor, obs: list[dict[str, Any]], onnx: bool) -> list[dict[str, Any]]:
    """`obs` describes the inputs of the present observation."""
    processor = actor.processor
    if not processor.history:
        return []
    action = processor.actions.describe_output(actor.labels, with_text=onnx)
    shape = list(_choices(processor).shape[1:]) if processor.actions.discrete else processor.actions.shape or []
    actions = [{**part, "shape": []} for part in action.get("parts", [])] or [
        {**action, "name": "action", "shape": shape}
    ]
    steps = [{**each, "shape": [processor.history, *each["shape"]]} for each in (*obs, *actions)]
    steps = [{**each, "name": f"past_{each['name']}"} for each in steps]
    return [*steps, {"name": LENGTH, "type": "int64", "shape": []}]


def as_inputs(history: Tree, processor: Processor) -> dict[str, Tensor]:
    """From an actor's history."""
    action = _choices(processor)[history["action"]] if _has_choices(processor) else history["action"]
    return {**leaves(history["obs"], "past_obs"), ACTION: action, LENGTH: history["length"]}


def from_inputs(given: Mapping[str, Tensor], obs: Tree, processor: Processor) -> tuple[Tree, list[Tensor]]:
    """Return the history, which nests as `obs` does, and flags for whether any of its real steps is unreadable."""
    length = given[LENGTH]
    padding = torch.arange(processor.history - 1, -1, -1) >= length[:, None]

    def real(steps: Tensor) -> Tensor:
        return steps.masked_fill(padding.view(-1, processor.history, *[1] * (steps.ndim - 2)), 0)

    past = map_tree(real, map_named(lambda name, _: given[name], obs, "past_obs"))
    wrong = [processor.unreadable(name, part).any() for name, part in leaves(past, "obs").items()]
    action = real(given[ACTION])
    if _has_choices(processor):
        choices = _choices(processor)[..., None].flatten(1)
        matches = (action[..., None].flatten(2)[:, :, None] == choices).all(3)
        action, unknown = matches.float().argmax(2), [~matches.any(2)]
    elif processor.actions.discrete:
        unknown = [(action < 0) | (action >= len(_choices(processor)))]
    else:
        labelled = [(place, labels) for place, labels in enumerate(processor.spec.action.labels) if labels]
        unknown = [~action.isfinite()]
        unknown += [(action[..., place, None] != torch.tensor(stored_values(each))).all(2) for place, each in labelled]
    wrong += [(real(flags.float()) > 0).any() for flags in unknown]
    wrong.append(((length < 0) | (length > processor.history)).any())
    return {"obs": past, "action": action, "length": length}, wrong


def _has_choices(processor: Processor) -> bool:
    """Whether the export gives something else than the index of a discrete action."""
    return bool(processor.spec.action.choices) and not processor.spec.action.is_text


def _choices(processor: Processor) -> Tensor:
    """(labels, ...) what the export gives for each discrete action."""
    assert processor.spec.history is not None
    if _has_choices(processor):
        return processor.actions.decode(torch.arange(processor.spec.history.labels))
    return torch.zeros(processor.spec.history.labels, *processor.actions.shape or [])
