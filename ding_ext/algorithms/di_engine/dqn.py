"""How DI-engine's DQN, and the policies that derive from it, act and value actions."""

from ding.policy import DQNPolicy
from torch import Tensor

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import of_action
from ding_ext.algorithms.registry import describes
from ding_ext.tree import Tree


@describes(DQNPolicy)
class DQN(Algorithm):
    actions = "discrete"

    def act(self, obs: Tree) -> Tensor:
        return self.policy._eval_model.forward(obs)["action"]

    def action_values(self, obs: Tree, mask: Tensor | None = None) -> Tensor | None:
        values = self.model(obs)["logit"]
        return None if isinstance(values, list) else values

    def q_values(self, obs: Tree, action: Tensor) -> Tensor | None:
        values = self.action_values(obs)
        return None if values is None else of_action(values, action)


class DQNAdapter(Adapter, of=DQN):
    takes_images = True
