"""The export of a policy that acts on its last steps. It keeps no state, so its caller passes those steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ding_ext.acting.agent import Agent
from ding_ext.algorithms.acting import usable
from ding_ext.tree import Tree, map_tree


class AfterSteps(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._actor: Any = agent._actor
        self._processor, self.model = agent._processor, agent._algorithm.model

    def forward(
        self,
        obs: Tree,
        past_action: Tensor,
        return_to_go: Tensor,
        timestep: Tensor,
        length: Tensor,
        action_mask: Tensor | None = None,
    ) -> Tensor:
        processor = self._processor
        if action_mask is None and (masks := processor.mask_in(obs)) is not None:
            action_mask = masks.gather(1, (length - 1)[:, None, None].expand(-1, 1, masks.shape[2]))[:, 0]
        action = past_action if processor.actions.discrete else processor.actions.encode(past_action.clone())
        steps = {"obs": processor(map_tree(torch.clone, obs), 2), "timestep": timestep}
        steps.update(action=action.reshape(*timestep.shape, -1), return_to_go=return_to_go)
        outputs = self._actor.after(steps, length)
        if action_mask is not None:
            outputs = outputs.masked_fill(~usable(action_mask), -torch.inf)
        return processor.actions.decode(outputs.argmax(1) if processor.actions.discrete else outputs)


def with_steps(description: dict[str, Any], agent: Agent) -> dict[str, Any]:
    """From the description of one observation's inputs."""
    processor, settings, actor = agent._processor, agent._settings, agent._actor
    (window, target), count = actor.aim(), len(processor.obs_shapes)  # type: ignore[attr-defined]
    action = {"type": "int64", "shape": [window], "labels": agent.actions}
    if not processor.actions.discrete:
        action = {"type": "float32", "shape": [window, *(processor.actions.shape or [])]}
    steps = [
        *({**each, "shape": [window, *each["shape"]]} for each in description["inputs"][:count]),
        {"name": "past_action", **action},
        {"name": "return_to_go", "type": "float32", "shape": [window]},
        {"name": "timestep", "type": "int64", "shape": [window]},
        {"name": "length", "type": "int64", "shape": []},
    ]
    history = {
        "target_return": float(target),
        "reward_scale": settings.reward_scale,
        "reward_shift": settings.reward_shift,
    }
    return {**description, "inputs": [*steps, *description["inputs"][count:]], "history": history}


def example(agent: Agent, one_step: Callable[[int], tuple[Tree, ...]]) -> tuple[tuple[Tree, ...], np.ndarray]:
    """Return the inputs for episodes of every length up to the window's, and what the agent does after them."""
    processor, (window, target) = agent._processor, agent._actor.aim()  # type: ignore[attr-defined]
    steps, taken, to_go = [one_step(seed) for seed in range(window)], list[Tensor](), [float(target)]
    for index, (obs, *mask) in enumerate(steps):
        seen = processor(map_tree(torch.clone, obs))
        earned = torch.full((len(seen),), target / window / 2) if index else None
        taken.append(agent._actor(seen, earned, mask[0] if mask else processor.mask_in(obs)))
        to_go.append(to_go[-1] - target / window / 2)
    rows = torch.arange(len(taken[0]))
    last, logged = (window - 1 - rows) % window, torch.stack([processor.actions.decode(each) for each in taken], 1)
    obs, *masks = (map_tree(lambda *parts: torch.stack(parts, 1), *each) for each in zip(*steps, strict=True))
    past = torch.stack(taken, 1) if processor.actions.discrete else logged
    times = torch.tensor(to_go[:-1]).repeat(len(rows), 1), torch.arange(window).repeat(len(rows), 1)
    return (obs, past, *times, last + 1, *(each[rows, last] for each in masks)), logged[rows, last].numpy()
