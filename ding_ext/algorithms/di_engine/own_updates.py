"""DI-engine's policies that have no declared update, with how they act, or what their batches or configs need."""

from typing import Any

import numpy as np
import torch
from ding.policy import D4PGPolicy, DiscreteSACPolicy, DQFDPolicy, DQNPolicy, IBCPolicy, PDPolicy
from ding.policy.qgpo import QGPOPolicy
from ding.utils import STOCHASTIC_OPTIMIZER_REGISTRY
from easydict import EasyDict
from torch import Tensor

from ding_ext.algorithms.adapter import Adapter, Generic, GenericAdapter
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import TRANSITION, BatchSpec, of_action
from ding_ext.algorithms.di_engine.actor_critic import DDPG, DDPGAdapter
from ding_ext.algorithms.registry import describes
from ding_ext.data.dataset.views import Batch
from ding_ext.tree import Tree


@describes(IBCPolicy)
class ImplicitBC(Algorithm):
    batch_spec = BatchSpec(columns=("obs", "action"))

    def set_up(self) -> None:
        search = self.policy._stochastic_optimizer
        for name, kind in STOCHASTIC_OPTIMIZER_REGISTRY.items():
            if type(search) is kind:  # building it took the name out of the config, which checkpoints store
                self.cfg.model.stochastic_optim.type = name
        if getattr(search, "action_bounds", None) is None:  # DI-engine's entry script would set them
            ones = np.ones(self.cfg.model.action_shape)
            self.policy.set_statistic(EasyDict(action_bounds=np.stack([-ones, ones])))


@describes(D4PGPolicy)
class D4PG(DDPG):
    pass


class D4PGAdapter(DDPGAdapter, of=D4PG):
    def stock_columns(self, batch: Batch) -> Batch:
        """Unlike DDPG it takes n-step rewards."""
        return batch


@describes(DiscreteSACPolicy)
class DiscreteSAC(Algorithm):
    actions = "discrete"


class DiscreteSACAdapter(Adapter, of=DiscreteSAC):
    def stock_columns(self, batch: Batch) -> Batch:
        """It reads the logging policy's logits, and uses them in no loss."""
        return {"logit": torch.zeros(len(batch["action"]), self.cfg.model.action_shape), **batch}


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


@describes(DQFDPolicy)
class DQfD(DQN):
    batch_spec = BatchSpec(columns=(*TRANSITION, "next_obs_1", "done_1", "is_expert"))


class OwnColumns(Generic):
    """It takes a plain dict, of columns that no other algorithm has."""


@describes(PDPolicy)
class PlanDiffuser(OwnColumns):
    batch_spec = BatchSpec(columns=("trajectories", "condition_id", "condition_val"))


@describes(QGPOPolicy)
class QGPO(OwnColumns):
    batch_spec = BatchSpec(columns=("s", "a", "r", "s_", "d", "fake_a", "fake_a_"))


class OwnColumnsAdapter(GenericAdapter, of=OwnColumns):
    def stock_batch(self, data: Any) -> Any:
        return self.columns(data)
