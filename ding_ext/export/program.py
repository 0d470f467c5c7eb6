"""The module that torch traces for an export, the description of its inputs, and examples of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ding_ext import torch_internals
from ding_ext.acting.actor import Actor, further_inputs
from ding_ext.acting.examples import example_observation
from ding_ext.acting.rollout import State
from ding_ext.algorithms.acting import masked_values, values_of
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.errors import DataError, SettingError
from ding_ext.export import history
from ding_ext.spec.spec import MASK
from ding_ext.training.traversal import find
from ding_ext.tree import Tree, leaves, map_tree, slice_rows

#: Why an export refuses a batch, as `predict` does.
REFUSALS = (
    "An observation has infinity, NaN inside an array, or a time that is not in seconds; or a history has such an "
    "observation, an action that the policy does not know, or a length out of range.",
    "A row's mask allows no action.",
)

DETAILS = ("familiar", "action_values", "q_value")


class Program(nn.Module):
    """It keeps no state, so the caller passes a policy's earlier steps, or its recurrent state."""

    def __init__(self, actor: Actor, raises: bool, details: Sequence[str]) -> None:
        """It gives the actions, any next state and the `details`; then, unless it `raises`, a flag for each refusal."""
        super().__init__()
        self._actor, self._details = actor, details
        self._ranges = actor.reference.ranges if details else None  # it is read from the checkpoint, so not in a trace
        self._greedy, self._raises = actor.greedy, raises
        self._names = [each["name"] for each in (*further_descriptions(actor), *_past(actor))]
        self.processor = actor.processor
        self.networks = nn.ModuleList(find(actor.algorithm.policy, nn.Module).values())

    def forward(self, obs: Tree, *further: Tensor) -> Any:
        given = dict(zip(self._names, further, strict=True))
        if (mask := self.processor.mask_in(obs)) is not None:
            given[MASK] = mask[torch.arange(mask.shape[0]), given["length"] - 1] if self._greedy.window else mask
        if self._greedy.window:
            obs = map_tree(lambda steps: _without_padding(steps, given["length"]), obs)
        unreadable = [self.processor.unreadable(name, part).any() for name, part in leaves(obs, "obs").items()]
        past, wrong = history.from_inputs(given, obs, self.processor) if self.processor.history else (None, [])
        unreadable += wrong
        refused = [torch.stack(unreadable).any(), *([~given[MASK].any(1).all()] if MASK in given else [])]
        for flag, reason in zip(refused, REFUSALS, strict=False) if self._raises else ():
            torch_internals.assert_in_graph(~flag, reason)
        inputs, memory = self._greedy.recalled(self._greedy.inputs(obs, past), given.get("state"))
        chosen = self._greedy(inputs, given)
        details = [self._detail(name, obs, inputs, chosen, given) for name in self._details]
        actions = self.processor.actions.decode(chosen)
        outputs = (actions, *([] if memory is None else [memory]), *details, *([] if self._raises else refused))
        return outputs if len(outputs) > 1 else actions

    def _detail(self, name: str, obs: Tree, inputs: Tree, chosen: Tensor, given: dict[str, Tensor]) -> Tensor:
        actor = self._actor
        if name == "familiar" and self._ranges is not None:
            last = (torch.arange(chosen.shape[0]), given["length"] - 1) if self._greedy.window else slice(None)
            return self._ranges.familiar(slice_rows(obs, last))
        if name == "action_values":
            values = masked_values(actor.algorithm, inputs, given.get(MASK))
        else:
            values = values_of(actor.algorithm, inputs, chosen)
        assert values is not None
        return actor.in_logs_unit(values).float()


def _without_padding(steps: Tensor, length: Tensor) -> Tensor:
    """Zeros after each row's last step, whatever the caller has put there."""
    padding = torch.arange(steps.shape[1]) >= length[:, None]
    return steps.masked_fill(padding.view(-1, steps.shape[1], *[1] * (steps.ndim - 2)), 0)


def details_of(actor: Actor) -> list[str]:
    """What it can give besides the action: `familiar`, and all discrete actions' values, or that of the chosen one."""
    state, names = _state(actor, 2, 1)[0], ["familiar", "action_values" if actor.greedy.discrete else "q_value"]
    try:
        _detail(actor, state, names[1])
    except (SettingError, DataError):
        return names[:1]
    return names


def _detail(actor: Actor, state: State, name: str) -> np.ndarray:
    """As the policy's own methods give it."""
    if name == "familiar":
        ranges = actor.reference.ranges
        return ~ranges.outside(ranges.values(state.obs)).any(1)
    assert state.action is not None
    return actor.values(state) if name == "action_values" else actor.q_values(state, actor.as_logged(state.action))


def describe(actor: Actor, onnx: bool, details: Sequence[str]) -> dict[str, Any]:
    """Its inputs and its output. Shapes leave out the batch's axis."""
    processor, spec, window = actor.processor, actor.processor.spec, actor.greedy.window
    number, steps = "float64" if spec.precise else "float32", [window] if window else []
    inputs = [{"name": name, "type": number, "shape": [*steps, *shape]} for name, shape in processor.obs_shapes.items()]
    if onnx and takes_columns(actor):
        inputs = [{**each.describe_input(), "type": "string" if each.is_text else number} for each in spec.features]
    elif spec.is_featureless:
        inputs[0]["note"] = "The policy has no features. Pass a zero for each action that you want."
    elif spec.table:
        inputs[0]["columns"] = [each.describe_input() for each in spec.features]
    output = {"name": "action", **processor.actions.describe_output(actor.labels, with_text=onnx)}
    if actor.chunk_steps:
        output["chunk_steps"] = actor.chunk_steps
    further = [*further_descriptions(actor), *history.descriptions(actor, inputs, onnx)]
    taken = {each["name"] for each in inputs}
    description: dict[str, Any] = {"version": 1, "inputs": [*inputs, *further], "output": output}
    if (memory := actor.greedy.memory) is not None:
        description["next_state"] = {"name": "next_state", "type": "float32", "shape": [memory.size]}
    for name in details:
        shape = [len(actor.labels)] if name == "action_values" else []
        description[name] = {"name": name, "type": "bool" if name == "familiar" else "float32", "shape": shape}
    for each in (*further, *outputs_in(description)):  # a table's column keeps its name, and ours gives way
        while each["name"] in taken:
            each["name"] += "_"
        taken.add(each["name"])
    if actor.greedy.target_return is not None:
        scaling = {"reward_scale": actor.settings.reward_scale, "reward_shift": actor.settings.reward_shift}
        description["history"] = {"target_return": float(actor.greedy.target_return), **scaling}
    return description


def _past(actor: Actor) -> list[dict[str, Any]]:
    """The traced program's inputs of a history."""
    obs = [{"name": name, "shape": shape} for name, shape in actor.processor.obs_shapes.items()]
    return history.descriptions(actor, obs, onnx=False)


def outputs_in(description: dict[str, Any]) -> list[dict[str, Any]]:
    """An ONNX file gives each of an action's named parts as an output of its own."""
    found = [description[key] for key in ("output", "next_state", *DETAILS) if key in description]
    return [*found[0].get("parts", found[:1]), *found[1:]]


def takes_columns(actor: Actor) -> bool:
    """Whether an ONNX file has an input for each of a table's columns. One of plain numbers keeps one, `obs`."""
    spec, has_history = actor.processor.spec, actor.processor.frames > 1 or actor.greedy.window > 0
    by_name = spec.table and (spec.has_text_or_gaps or spec.action.is_text or spec.precise)
    return by_name and not has_history and not spec.is_featureless


def further_descriptions(actor: Actor) -> list[dict[str, Any]]:
    """The inputs that follow the observation."""
    window, inputs = actor.greedy.window, list[dict[str, Any]]()
    if actor.greedy.target_return is not None:
        action = {"type": "float32", "shape": [window, *(actor.processor.actions.shape or [])]}
        if actor.processor.actions.discrete:
            action = {"type": "int64", "shape": [window], "labels": actor.labels}
        inputs.append({"name": "past_action", **action})
        inputs.append({"name": "return_to_go", "type": "float32", "shape": [window]})
        inputs.append({"name": "timestep", "type": "int64", "shape": [window]})
    if window:
        inputs.append({"name": "length", "type": "int64", "shape": []})
    if actor.processor.spec.has_mask_column:
        inputs.append({"name": MASK, "type": "bool", "shape": [len(actor.labels)], "actions": actor.labels})
    if size := adapter_of(actor.algorithm).noise_size:
        inputs.append({"name": "noise", "type": "float32", "shape": [size]})
    if (memory := actor.greedy.memory) is not None:
        initial = memory.initial(1)[0].tolist()
        inputs.append({"name": "state", "type": "float32", "shape": [memory.size], "initial": initial})
    return inputs


def _state(actor: Actor, rows: int, steps: int) -> tuple[State, Tensor | None]:
    """That many episodes after that many steps, and the noise that they acted from."""
    random, state = np.random.default_rng(rows), None
    size = adapter_of(actor.algorithm).noise_size
    noise = torch.tensor(random.normal(size=(rows, size)), dtype=torch.float32) if size else None
    for _ in range(steps):
        reward = np.full(rows, (actor.greedy.target_return or 0) / (2 * steps))
        if state is not None and actor.chunk_steps:
            state = replace(state, action=slice_rows(state.action, np.s_[:, 0]))
        state = actor.choose(actor.observe(example_observation(actor, rows, random), state, reward), noise)
    assert isinstance(state, State)
    return state, noise


def example(actor: Actor, rows: int, steps: int, details: Sequence[str] = ()) -> tuple[tuple[Tree, ...], list[Any]]:
    """Return inputs for that many episodes after that many steps, and the actor's outputs for them."""
    (state, noise), window = _state(actor, rows, steps), actor.greedy.window
    assert state.action is not None
    given = {"obs": state.obs, **further_inputs(state, window, noise)}
    for name in given.keys() - {"length", MASK, "noise"} if window else ():
        given[name] = map_tree(lambda part: torch.cat([part, *[part[:, -1:]] * (window - steps)], 1), given[name])
    wanted = state.action if state.action.is_floating_point() else actor.processor.actions.decode(state.action)
    outputs = [each.numpy() for each in (wanted, state.next_memory) if each is not None]
    outputs += [_detail(actor, state, name) for name in details]
    given.update(history.as_inputs(state.history, actor.processor) if actor.processor.history else {})
    return (given["obs"], *(given[each["name"]] for each in (*further_descriptions(actor), *_past(actor)))), outputs
