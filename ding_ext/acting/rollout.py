"""The one loop that plays a policy, in an environment or in a learned model. It imports no algorithm."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from ding_ext.tree import Tree


@dataclass(frozen=True)
class State:
    """All that a policy remembers of a batch of episodes that began together. Values are as a log stores them."""

    #: (B, [steps,] [frames,] ...): the present observation, with the earlier ones that the policy looks at.
    obs: Tree = None
    mask: Tensor | None = None
    timestep: int = 0
    #: The earlier steps of a policy with `offline.history`, as `spec/history.py` lays them out.
    history: Tree = None
    #: (B, steps, ...) and (B, steps), for a policy that is prompted with a return.
    past_action: Tensor | None = None
    return_to_go: Tensor | None = None
    #: (B, chunk, ...): the chunk of actions that is being played.
    plan: Tensor | None = None
    #: (B, size): a recurrent policy's state before the present observation, and after it once an action is chosen.
    memory: Tensor | None = None
    next_memory: Tensor | None = None
    #: (B, ...): the action at the present step, once it is chosen. A discrete one is its index.
    action: Tensor | None = None
    #: (B,): its log probability, where that is known.
    log_prob: np.ndarray | None = None


class Acts(Protocol):
    def act(self, obs: Any, state: State | None, reward: Any = None, /) -> tuple[Any, State]:
        """A state of None starts new episodes. Otherwise `reward` is what the last actions earned."""


class World(Protocol):
    """A batch of episodes that run side by side."""

    def reset(self) -> Any:
        """Return their first observations."""

    def step(self, action: Any, /) -> tuple[Any, Any, bool]:
        """Return the next observations, the rewards, and whether all the episodes are over."""


def rollout(actor: Acts, world: World) -> Iterator[State]:
    """Play the episodes to their end. It yields the actor's state after each step."""
    obs, state, reward, over = world.reset(), None, None, False
    while not over:
        action, state = actor.act(obs, state, reward)
        obs, reward, over = world.step(action)
        yield state
