"""Conservative Q-learning for discrete actions (Kumar, Zhou, Tucker and Levine, 2020), on quantile regression DQN."""

import numpy as np
import torch
from ding.policy import DiscreteCQLPolicy
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from ding_ext.algorithms.adapter import Outputs
from ding_ext.algorithms.batches import mask_forbidden
from ding_ext.algorithms.di_engine.own_updates import DQN, DQNAdapter
from ding_ext.algorithms.registry import describes
from ding_ext.algorithms.settings import DISCOUNT, ENCODER, N_STEP, LogInfo, ModelDefault, Setting, batch_size
from ding_ext.data.dataset.views import Batch
from ding_ext.spec.spec import NEXT_MASK

#: In steps: rewards this close together tell actions apart, and with those this far apart values rest on bootstrapping.
_DELAYS = 10, 50


def _by_reward_delay(dense: float, sparse: float, meaning: str, at_least: float) -> Setting:
    """The longer errors can compound between rewards, the more caution pays. With dense rewards it would drown them."""

    def default(log: LogInfo) -> float:
        share = np.interp(np.log(log.reward_delay), np.log(_DELAYS), [0, 1])
        return type(dense)(float(f"{dense * (sparse / dense) ** share:.2g}"))

    text = f"{meaning}: from {dense:g} for dense rewards to {sparse:g} for sparse ones"
    return Setting(default, text, kind=type(dense), at_least=at_least)


@describes(DiscreteCQLPolicy, "discrete_cql")
class DiscreteCQL(DQN):
    exploration_noise = 0.1
    settings = {
        "learn.batch_size": batch_size(64),
        # The TD loss adds up 32 quantiles at a mean weight of a half, so 64 is 4 times a plain TD error.
        "learn.min_q_weight": _by_reward_delay(0.1, 64.0, "the weight of the conservative penalty", at_least=0),
        "learn.learning_rate": _by_reward_delay(3e-4, 1e-4, "the learning rate of the network", at_least=0),
        "learn.target_update_freq": _by_reward_delay(
            200, 2000, "updates between copies to the target network", at_least=1
        ),
        "discount_factor": DISCOUNT,
        "nstep": N_STEP,
        "model.encoder_hidden_size_list": ENCODER,
        "model.num_quantiles": ModelDefault(32, "quantiles of each action's value", at_least=1),
    }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, action = self.policy, batch["action"].reshape(-1)
        output = policy._learn_model.forward(batch["obs"])
        quantiles = output["q"]  # (B, actions, N)
        with torch.no_grad():
            next_quantiles = policy._target_model.forward(batch["next_obs"])["q"]
            following = policy._learn_model.forward(batch["next_obs"])
            masked = NEXT_MASK in batch
            next_action = (
                mask_forbidden(following["logit"], batch, at_next_obs=True).argmax(1) if masked else following["action"]
            )
            target = batch["reward"][:, None] + batch["discount"][:, None] * _quantiles_of(next_quantiles, next_action)

        logged = _quantiles_of(quantiles, action)
        priorities = self.priorities(logged.mean(1), target.mean(1))
        predicted, target = torch.broadcast_tensors(logged[:, :, None], target[:, None])  # (B, N, N)
        side = (output["tau"] - (target <= predicted).float()).abs()
        errors = (smooth_l1_loss(predicted, target, reduction="none") * side).sum(2).mean(1)
        penalty = mask_forbidden(quantiles.mean(2), batch).logsumexp(1) - logged.mean(1)
        loss = self.mean(errors + policy._min_q_weight * self.pull(penalty, batch), batch)
        metrics = {"priority": errors, "q_target": next_quantiles.mean(), "q_value": quantiles.mean()}
        return {"total_loss": loss, **metrics, **priorities}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.step(self.policy._optimizer, losses["total_loss"])
        return losses


class DiscreteCQLAdapter(DQNAdapter, of=DiscreteCQL):
    reward_scaling = "standardise"

    def after_update(self, outputs: Outputs) -> Outputs:
        policy = self.policy
        policy._target_model.update(self.model.state_dict())  # it counts the updates between its copies
        return {"cur_lr": policy._optimizer.defaults["lr"], **outputs}


def _quantiles_of(quantiles: Tensor, action: Tensor) -> Tensor:
    """Return the (B, N) quantiles of each row's action, from (B, actions, N)."""
    return quantiles.gather(1, action.view(-1, 1, 1).expand(-1, 1, quantiles.shape[2]))[:, 0]
