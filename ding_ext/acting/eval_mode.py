"""An `Actor` behind DI-engine's `eval_mode`, so that its `interaction_evaluator` plays in the log's units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ding_ext.acting.actor import Actor
from ding_ext.acting.rollout import State
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.batches import as_dict
from ding_ext.errors import SettingError
from ding_ext.tree import stack_rows


class EvalMode:
    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._remembers = actor.remembers or bool(actor.processor.history)
        #: By environment. Their episodes begin at different times, so each has a batch of its own.
        self._states: dict[int, State] = {}

    def forward(self, data: Mapping[int, Any]) -> dict[int, dict[str, Any]]:
        """From each environment's id and observation to its id and action."""
        self._actor.algorithm.model.eval()
        if (pictures := adapter_of(self._actor.algorithm).pictures) is not None:
            pictures.encoder.eval()
        rows = {env: obs if isinstance(obs, torch.Tensor | np.ndarray) else as_dict(obs) for env, obs in data.items()}
        if self._remembers:
            actions = [self._act(env, obs) for env, obs in rows.items()]
        else:  # a timestep above 0 leaves a recurrent policy's own state as it is
            actions = list(self._actor.act(stack_rows(list(rows.values()), np.stack), State())[0])
        arrays = map(np.atleast_1d, actions)
        return {
            env: {"action": action if action.dtype.kind == "U" else torch.from_numpy(action)}
            for env, action in zip(rows, arrays, strict=True)
        }

    def reset(self, data_id: list[int] | None = None) -> None:
        """At the end of those environments' episodes, or of all."""
        if not self._actor.greedy.window:
            adapter_of(self._actor.algorithm).reset_own_eval_mode(data_id)
        self._states = {env: state for env, state in self._states.items() if data_id is not None and env not in data_id}

    def _act(self, env: int, obs: Any) -> np.ndarray:
        reward = None
        if self._actor.greedy.target_return is not None:
            if not isinstance(obs, dict) or obs.keys() != {"obs", "reward"}:
                raise SettingError(
                    "This policy needs its rewards. Wrap the environment in DI-engine's AllinObsWrapper."
                )
            obs, reward = obs["obs"], obs["reward"]
        action, self._states[env] = self._actor.act(stack_rows([obs], np.stack), self._states.get(env), reward)
        return action[0]
