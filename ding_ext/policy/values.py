"""What a policy's own critic thinks of actions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from ding.policy import BCQPolicy, DDPGPolicy, DQNPolicy, SACPolicy

from ding_ext.data.tree import Tree
from ding_ext.policy.iql import IQLPolicy

#: From (B, ...) actions to their (B,) values.
Critic = Callable[[torch.Tensor], torch.Tensor]


def has_critic(policy: Any) -> bool:
    """An update of the user's own may call its model in any way, so that its critic is not known."""
    if not getattr(getattr(policy, "_forward_learn", None), "__module__", "").startswith(("ding.", "ding_ext.")):
        return False
    if isinstance(policy, DQNPolicy):
        return not isinstance(policy._cfg.model.get("action_shape"), list | tuple)
    return isinstance(policy, DDPGPolicy | SACPolicy | BCQPolicy | IQLPolicy)


def critic_at(policy: Any, obs: Tree) -> Critic:
    """The value of any actions at these observations: the mean over critics, or over quantiles."""
    if isinstance(policy, DQNPolicy):
        table = policy._model(obs)["logit"]
        return lambda actions: table.gather(1, actions.reshape(-1, 1)).squeeze(1)

    def critic(actions: torch.Tensor) -> torch.Tensor:
        values = policy._model({"obs": obs, "action": actions.reshape(len(actions), -1)}, mode="compute_critic")
        values = values["q_value"]
        values = torch.stack(values) if isinstance(values, list) else values
        return values.reshape(-1, len(actions)).mean(0)

    return critic
