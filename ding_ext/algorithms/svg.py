"""Stochastic value gradients (Heess and others, 2015) through a learned ensemble, with a critic at the horizon.

The actor starts as a clone of the log's policy. It then ascends the TD(lambda) return of rollouts from logged states,
as in SHAC (Xu and others, 2022) and Dreamer (Hafner and others, 2020). Gradients pass through continuous actions and
features, and discrete ones get the score-function estimator.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from ding.utils import squeeze
from torch import Tensor, nn

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import mask_forbidden, of_action
from ding_ext.algorithms.distributions import MixedPolicy
from ding_ext.algorithms.losses import with_total
from ding_ext.algorithms.networks import mlp, update_average
from ding_ext.algorithms.registry import register_algorithm
from ding_ext.algorithms.settings import DISCOUNT, LogInfo, Setting, learning_rate
from ding_ext.data.dataset.views import Batch
from ding_ext.models.ensemble import Rollout
from ding_ext.models.mixed import MixedActor
from ding_ext.spec.spec import MASK

#: The critic's outputs are multiplied by this, as values are many times a reward.
_VALUE_SCALE = 10.0
#: Continuous actions are compared by the KL divergence of two Gaussians around them, with this standard deviation.
_ACTION_STD = 0.1
#: The updates between two measurements of the limited columns.
_CONTROL_EVERY = 4
#: The default `clone_weight` of a log whose observations leave this share or more of its actions' variance unexplained.
_LEAST_CLONE_WEIGHT, _VARIED = 0.2, 1 / 3


def _clone_weight(log: LogInfo) -> float:
    """A departure is measured against the logger's own variance. And the less the logger tried, the more of the
    models' errors their members share, which no disagreement shows. Each of the two gives a factor.
    """
    share = _VARIED if log.discrete else min(max(log.unexplained_share(), _VARIED / 5), _VARIED)
    return round(_LEAST_CLONE_WEIGHT * (_VARIED / share) ** 2, 2)


class Numbers(nn.Module):
    """A deterministic actor for continuous actions. Its outputs are the actions."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.network, self.linear = mlp(*sizes), nn.Linear(sizes[0], sizes[-1])

    def forward(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        return (self.network(obs) + self.linear(obs)).tanh()

    def cloning_loss(self, batch: Batch) -> Tensor:
        return (self(batch["obs"]) - batch["action"]).square().mean(1)

    def sample(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        return self(obs)

    greedy = sample

    def against(self, clone: nn.Module, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Return each step's divergence from the `clone`, and the log probability of its discrete action."""
        return _gaussian_divergence(rollout.action - clone(*_acted_on(rollout))), torch.zeros_like(rollout.reward)


class Labels(nn.Module):
    """A softmax actor for discrete actions. Its outputs are log probabilities."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.network = mlp(*sizes)

    def forward(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        logits = self.network(obs)
        return (logits if mask is None else logits.masked_fill(~mask, -1e9)).log_softmax(-1)

    def cloning_loss(self, batch: Batch) -> Tensor:
        return -of_action(mask_forbidden(self.network(batch["obs"]), batch).log_softmax(1), batch["action"])

    @torch.no_grad()
    def sample(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        log_probs = self(obs, mask)
        return (log_probs - (-torch.rand_like(log_probs).log()).log()).argmax(1)

    def greedy(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        return self(obs, mask).argmax(1)

    def against(self, clone: nn.Module, rollout: Rollout) -> tuple[Tensor, Tensor]:
        cloned, own = (each(*_acted_on(rollout)) for each in (clone, self))
        return (own.exp() * (own - cloned)).sum(2), own.gather(2, rollout.action[..., None])[..., 0]


class Parts(MixedActor):
    """An actor for mixed actions. It draws their labels, and its numbers follow from those."""

    def cloning_loss(self, batch: Batch) -> Tensor:
        return -self.log_likelihood(batch["obs"], batch["action"], batch.get(MASK))

    def sample(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        return self(obs, mask, draws=True)[0]

    def greedy(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        return self(obs, mask)[0]

    def against(self, clone: nn.Module, rollout: Rollout) -> tuple[Tensor, Tensor]:
        taken = rollout.action.detach()
        (action, cloned), (_, own) = (each(*_acted_on(rollout), given=taken) for each in (clone, self))
        divergence = (own.exp() * (own - cloned)).sum(2) + _gaussian_divergence(rollout.action - action)
        return divergence, (taken[..., : self.labels] * own).sum(2)


def _gaussian_divergence(difference: Tensor) -> Tensor:
    return difference.square().sum(2) / (2 * _ACTION_STD**2)


def _acted_on(rollout: Rollout) -> tuple[Tensor, Tensor | None]:
    return rollout.obs[:-1], None if rollout.action_mask is None else rollout.action_mask[:-1]


class SVGModel(nn.Module):
    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
        discrete: bool,
        hidden_sizes: Sequence[int],
        label_counts: Sequence[int] = (),
    ) -> None:
        super().__init__()
        obs_size = squeeze(obs_shape)
        self.actor: Numbers | Labels | Parts
        if label_counts:
            self.actor = Parts(obs_size, hidden_sizes, label_counts, squeeze(action_shape))
        else:
            self.actor = (Labels if discrete else Numbers)(obs_size, *hidden_sizes, squeeze(action_shape))
        self.clone = copy.deepcopy(self.actor)
        self.critic = mlp(obs_size, *hidden_sizes, 1, layer_norm=True)
        for parameter in self.critic[-1].parameters():
            nn.init.zeros_(parameter)

    def value(self, obs: Tensor) -> Tensor:
        return _VALUE_SCALE * self.critic(obs)[..., 0]


@register_algorithm("svg")
class SVG(Algorithm):
    networks = SVGModel
    actions = "both"
    model_based = True
    keeps_limits = True
    settings = {
        "learn.cloning_updates": Setting(1000, "the first updates, which only clone the log's policy", at_least=0),
        "learn.rollouts": Setting(64, "rollouts for each learner in a later update", at_least=1),
        "learn.horizon": Setting(
            lambda log: min(log.longest_episode, 16),
            "steps in a rollout: 16, or the longest episode's",
            kind=int,
            at_least=1,
        ),
        "learn.td_lambda": Setting(0.95, "lower relies on the critic sooner in a rollout", at_least=0, at_most=1),
        "learn.pessimism": Setting(1.0, "the penalty for the ensemble's disagreement", at_least=0),
        "learn.clone_weight": Setting(
            _clone_weight,
            "the penalty for leaving the clone, times that disagreement: from 0.2 for varied actions, to 5",
            kind=float,
            at_least=0,
        ),
        "learn.range_weight": Setting(
            30.0, "the penalty for leaving the logged range of a feature or the reward", at_least=0
        ),
        "learn.limit_margin": Setting(3.0, "how far it stays inside each limit, in standard errors", at_least=0),
        "learn.learning_rate_actor": learning_rate(2e-3, "the actor and the clone"),
        "learn.learning_rate_critic": learning_rate(2e-3, "the critic"),
        "learn.discount_factor": DISCOUNT,
        "learn.average_rate": Setting(0.01, "how far the averaged weights, which act, move", above=0, at_most=1),
        "model.hidden_sizes": Setting([128, 128], "layer widths of each network"),
    }

    def set_up(self) -> None:
        learn, model = self.cfg.learn, self.model
        self.averaged = copy.deepcopy(model.actor)
        self.age = nn.ParameterList([nn.Parameter(torch.zeros((), device=self.device), requires_grad=False)])
        #: 1 until the actor has been improved. It is among the weights, so that `init_from` keeps an improved actor.
        self.copies_clone = nn.ParameterList([nn.Parameter(torch.ones((), device=self.device), requires_grad=False)])
        self.optimizer_clone = torch.optim.Adam(model.clone.parameters(), learn.learning_rate_actor)
        self.optimizer_actor = torch.optim.Adam(model.actor.parameters(), learn.learning_rate_actor, (0.7, 0.95))
        self.optimizer_critic = torch.optim.Adam(model.critic.parameters(), learn.learning_rate_critic, (0.7, 0.95))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return with_total({"cloning_loss": self.mean(self.model.clone.cloning_loss(batch), batch)})

    def update(self, batch: Batch) -> dict[str, Tensor]:
        model, learn = self.model, self.cfg.learn
        if self.after(learn.cloning_updates):
            metrics = self._improve()
            self.copies_clone[0].zero_()
        else:
            metrics = self.losses(batch)
            self.step(self.optimizer_clone, metrics["cloning_loss"])
            self.follow(model.actor, model.clone, self.copies_clone[0])
        update_average(self.averaged, model.actor, self.age[0], learn.average_rate)
        return metrics

    def _improve(self) -> dict[str, Tensor]:
        model, learn, ensemble = self.model, self.cfg.learn, self.ensemble
        rollout = ensemble.rollout(model.actor.sample, learn.rollouts, learn.horizon)
        divergence, log_prob = model.actor.against(model.clone, rollout)
        penalty = (
            learn.pessimism * (rollout.disagreement - ensemble.usual_disagreement).relu()
            + learn.clone_weight * rollout.disagreement * divergence
            + learn.range_weight * rollout.excess
        )
        alive = rollout.survival[:-1]
        share = alive / alive.sum()
        # The penalty is centred, or it would make ending an episode worth more.
        reward = rollout.reward - ensemble.reward_unit * (penalty - (share * penalty.detach()).sum())
        if rollout.limited is not None:
            # The charge is centred as well. It is for a mean a step, which a shorter episode does not lower.
            charge = rollout.limited @ ensemble.prices
            reward = reward - (charge - (share * charge.detach()).sum())
        discount = learn.discount_factor * (1 - rollout.termination)
        values = model.value(rollout.obs)
        returns = lambda_returns(reward, discount, values, log_prob + rollout.log_prob, learn.td_lambda)
        actor_loss = -returns[0].mean()
        self.step(self.optimizer_actor, actor_loss, max_norm=1.0)

        errors = model.value(rollout.obs[:-1].detach()) - returns.detach()
        critic_loss = (share * errors.square()).sum()
        self.step(self.optimizer_critic, critic_loss, max_norm=10.0)
        by_step = {"rollout_reward": rollout.reward, "disagreement": rollout.disagreement, "excess": rollout.excess}
        means = {name: (share * each).sum() for name, each in {**by_step, "divergence": divergence}.items()}
        if rollout.limited is not None and self.every(_CONTROL_EVERY):
            limited = ensemble.control_limits(self.averaged.greedy, learn.horizon, learn.limit_margin)
            for name, each in (("limited", limited), ("price", ensemble.prices)):
                means.update({f"{name}_{place}": value for place, value in enumerate(each)})
        return with_total({"actor_loss": actor_loss, "critic_loss": critic_loss, **means})

    def action_values(self, obs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return self.averaged(obs) if isinstance(self.averaged, Labels) else None

    def act(self, obs: Tensor) -> Tensor:
        return self.averaged.greedy(obs, None)


def lambda_returns(reward: Tensor, discount: Tensor, values: Tensor, log_prob: Tensor, share: float) -> Tensor:
    """Return the (steps, rows) TD(lambda) returns, where `share` is lambda and `values` have one more step.

    Their gradients include the score-function term of each step's discrete draws, with the critic as its baseline.
    """
    immediate, onward = reward + discount * (1 - share) * values[1:], discount * share
    scores, returns = log_prob - log_prob.detach(), [values[-1]]
    for now, factor, score, baseline in reversed([*zip(immediate, onward, scores, values.detach(), strict=False)]):
        total = now + factor * returns[-1]
        returns.append(total + score * (total.detach() - baseline))
    return torch.stack(returns[:0:-1])


class SVGAdapter(Adapter, of=SVG):
    algorithm: SVG
    offline_defaults = {"steps": 2500}
    reward_scaling = "standardise"
    takes_mixed = True

    def mixed_policy(self, obs: Tensor, mask: Tensor | None) -> MixedPolicy:
        return MixedPolicy(self.algorithm.averaged, obs, mask)

    @property
    def discrete(self) -> bool:
        return isinstance(self.model.actor, Labels)


SVGPolicy = SVG.policy_class
SVGPolicy.config["learn"]["clone_weight"] = _LEAST_CLONE_WEIGHT  # for a config that is made without a log
