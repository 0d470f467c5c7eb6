"""Behaviour cloning by flow matching. Where the demonstrations act in several ways, it draws one and not their mean."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ding_ext.algorithms.batches import BatchSpec
from ding_ext.algorithms.encoders import IMAGE_SETTINGS, EncodingModel, Images, features, with_encoder
from ding_ext.algorithms.flows import FLOW_STEPS, Flow, FromNoise, FromNoiseAdapter
from ding_ext.algorithms.networks import update_average
from ding_ext.algorithms.registry import register_algorithm
from ding_ext.algorithms.settings import Setting, learning_rate, width
from ding_ext.data.dataset.views import Batch
from ding_ext.tree import Tree


class FlowBCModel(EncodingModel):
    def __init__(
        self,
        obs_shape: Any,
        action_shape: int,
        width: int,
        blocks: int,
        images: Images | None = None,
        encoder: str | None = None,
        shift: int | None = None,
    ) -> None:
        super().__init__(obs_shape, images, encoder, shift)
        self.flow = Flow(self.obs_size, action_shape, width, blocks)


@register_algorithm("flow_bc")
class FlowBC(FromNoise):
    networks = FlowBCModel
    batch_spec = BatchSpec(columns=("obs", "action"))
    settings = {
        "learn.learning_rate": learning_rate(1e-3, "the network"),
        "learn.weight_decay": Setting(0.01, "AdamW's weight decay", at_least=0),
        "learn.average_rate": Setting(0.001, "how far the averaged weights, which act, move", above=0, at_most=1),
        "learn.flow_steps": FLOW_STEPS,
        "model.width": width(256, "the flow's layers"),
        "model.blocks": Setting(2, "the flow's residual blocks, of two layers each", at_least=1),
        **IMAGE_SETTINGS,
    }

    def set_up(self) -> None:
        learn = self.cfg.learn
        self.averaged = copy.deepcopy(self.model).eval()
        self.optimizer = torch.optim.AdamW(
            with_encoder(self.model, self.model.flow), learn.learning_rate, weight_decay=learn.weight_decay
        )
        # Among the weights, so that a run which starts from these does not take the average for a new one.
        self.age = nn.ParameterList([nn.Parameter(torch.zeros((), device=self.device), requires_grad=False)])

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        errors = self.model.flow.errors(features(self.model, batch["obs"]), batch["action"])
        return {"total_loss": self.mean(errors, batch)}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.step(self.optimizer, losses["total_loss"])
        update_average(self.averaged, self.model, self.age[0], self.cfg.learn.average_rate)
        return losses

    def act_with_noise(self, obs: Tree, noise: Tensor) -> Tensor:
        return self.averaged.flow.sample(features(self.averaged, obs), noise, self.cfg.learn.flow_steps)


class FlowBCAdapter(FromNoiseAdapter, of=FlowBC):
    offline_defaults = {"steps": 50_000}


FlowBCPolicy = FlowBC.policy_class
