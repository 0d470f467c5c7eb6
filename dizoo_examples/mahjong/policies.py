"""The agent and the rank predictor, as DI-engine policies."""

from __future__ import annotations

import math
from typing import Any

import torch
from ding.policy import Policy
from ding.utils import MODEL_REGISTRY, POLICY_REGISTRY
from ding.utils.data import default_collate
from torch import Tensor
from torch.nn.functional import cross_entropy

from dizoo_examples.mahjong.networks import QNetwork, RankNetwork

MODEL_REGISTRY.register("mahjong_q", QNetwork)
MODEL_REGISTRY.register("mahjong_rank", RankNetwork)


class _Supervised(Policy):
    """One loss, and Adam at a rate that falls along a cosine. Neither policy bootstraps or collects."""

    config: dict[str, Any] = {}

    def losses(self, data: Any) -> dict[str, Tensor]:
        raise NotImplementedError

    def _init_learn(self) -> None:
        self._learn_model, self._updates = self._model, 0
        self._optimizer = torch.optim.Adam(self._model.parameters(), self._cfg.learn.learning_rate)

    def _forward_learn(self, data: Any) -> dict[str, Tensor]:
        learn, losses = self._cfg.learn, self.losses(data)
        done = min(self._updates / learn.decay_steps, 1)
        self._optimizer.param_groups[0]["lr"] = learn.learning_rate * (0.51 + 0.49 * math.cos(math.pi * done))
        self._optimizer.zero_grad()
        losses["total_loss"].backward()
        self._optimizer.step()
        self._updates += 1
        return losses

    def _init_eval(self) -> None:
        self._eval_model = self._model

    def _offline_only(self, *_: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} learns from logs alone.")

    _init_collect = _forward_collect = _forward_eval = _process_transition = _get_train_sample = _offline_only


@POLICY_REGISTRY.register("mahjong_rank")
class RankPolicy(_Supervised):
    config = dict(type="mahjong_rank", learn=dict(batch_size=64, learning_rate=2e-3, decay_steps=300))

    def default_model(self) -> tuple[str, list[str]]:
        return "mahjong_rank", [__name__]

    def losses(self, data: Any) -> dict[str, Tensor]:
        """Every prefix of every game predicts its final ordering."""
        logits, played = self._model(data["features"]), data["played"]
        return {"total_loss": cross_entropy(logits[played], data["ordering"][:, None].expand_as(played)[played])}


@POLICY_REGISTRY.register("mahjong")
class MahjongPolicy(_Supervised):
    """Conservative Q-learning of each round's reward. Observations are `{"observation", "action_mask"}`."""

    config = dict(
        type="mahjong",
        discount_factor=1.0,
        learn=dict(batch_size=256, learning_rate=8e-3, decay_steps=2500, min_q_weight=5.0, next_rank_weight=0.2),
    )

    def default_model(self) -> tuple[str, list[str]]:
        return "mahjong_q", [__name__]

    def losses(self, data: Any) -> dict[str, Tensor]:
        learn, output = self._cfg.learn, self._model(data["obs"])
        taken = output["q"].gather(1, data["action"][:, None]).squeeze(1)
        value = (taken - self._cfg.discount_factor ** data["steps_to_done"] * data["reward"]).square().mean() / 2
        conservative = (output["q"].logsumexp(1) - taken).mean()
        rank = cross_entropy(output["next_rank"], data["next_rank"])
        total = value + learn.min_q_weight * conservative + learn.next_rank_weight * rank
        return {"total_loss": total, "value_loss": value, "conservative_loss": conservative, "next_rank_loss": rank}

    @torch.no_grad()
    def act(self, obs: dict[str, Tensor]) -> Tensor:
        return self._model(obs)["q"].argmax(1)

    def _forward_eval(self, data: dict[int, Any]) -> dict[int, Any]:
        actions = self.act(default_collate(list(data.values())))
        return {key: {"action": action} for key, action in zip(data, actions, strict=True)}


def unforced_match(policy: MahjongPolicy, batch: Any) -> Tensor:
    """Whether the policy makes the logged move, for each row where there was more than one to choose from."""
    return (policy.act(batch["obs"]) == batch["action"])[batch["obs"]["action_mask"].sum(1) > 1]
