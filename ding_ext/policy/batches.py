"""The form of batch that each of DI-engine's policies needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import treetensor.torch as ttorch
from ding.policy import BCQPolicy, BehaviourCloningPolicy, DDPGPolicy, DQNPolicy, DTPolicy, SACPolicy
from ding.utils.data import default_collate
from torch.utils._pytree import tree_map_only
from treevalue import TreeValue
from treevalue.tree.common import TreeStorage

from ding_ext.data.tree import map_tree
from ding_ext.data.views import Batch, View, Wanted
from ding_ext.errors import DataError, SettingError
from ding_ext.policy.access import device_of
from ding_ext.settings import discount_of, lookup, settings_of, whole_number


def treetensor(batch: dict[str, Any]) -> ttorch.Tensor:
    """Built on its storage: `ttorch.Tensor(a_dict)` takes milliseconds, as it prints every tensor to itself."""
    return ttorch.Tensor(_storage(batch))


def treetensors(batches: Iterable[dict[str, Any]], nested: bool) -> Iterable[ttorch.Tensor]:
    """For the fetcher, where every microsecond counts."""
    return map(ttorch.Tensor, map(_storage if nested else TreeStorage, batches))


def _storage(batch: dict[str, Any]) -> TreeStorage:
    return TreeStorage({key: _storage(value) if type(value) is dict else value for key, value in batch.items()})


class Arrangement:
    """What a config says about batches. The fetcher applies it, so that DI-engine's own trainer is served too."""

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        kind, settings = lookup(cfg, "policy.type"), settings_of(cfg)
        self._flat_actions = kind in ("td3_bc", "td3", "ddpg")
        self._window = lookup(cfg, "policy.model.context_len", "policy.context_len") if kind == "dt" else None
        self._return_scale = lookup(cfg, "policy.rtg_scale", default=1)
        self._n_step = 1 if self._window else whole_number("policy.nstep", lookup(cfg, "policy.nstep", default=1))
        view = View(settings.frame_stack, self._n_step, discount_of(cfg) if self._n_step > 1 else None, self._window)
        self.wanted = Wanted(view, settings.reward_scale, settings.reward_shift)

    def __call__(self, batch: Batch) -> Batch | list[torch.Tensor]:
        if self._window and "return_to_go" in batch:
            return _sequence(batch, self._return_scale)
        if self._flat_actions and "action" in batch:
            batch["action"] = _flat(batch["action"])
        if self._n_step > 1 and "value_gamma" in batch and batch["reward"].ndim == 1:
            # DI-engine wants a reward for each step, and discounts and adds them: the sum, then zeros.
            batch["reward"] = torch.nn.functional.pad(batch["reward"][:, None], (0, self._n_step - 1))
        return batch


def for_policy(policy: Any, data: Any) -> Any:
    """Any fetcher's batch as this policy needs it. A policy of an unknown family gets it as it is."""
    if isinstance(policy, DTPolicy):
        data = _sequence(as_dict(data), policy.rtg_scale) if isinstance(data, TreeValue | Mapping) else data
        return [_aligned(part.to(device_of(policy))) for part in data]
    if not isinstance(policy, BehaviourCloningPolicy | DDPGPolicy | SACPolicy | BCQPolicy | DQNPolicy):
        return treetensor(tree_map_only(torch.Tensor, _aligned, data.json())) if isinstance(data, TreeValue) else data
    if isinstance(data, list) and isinstance(data[0], torch.Tensor):
        raise DataError(f"{type(policy).__name__} needs rows that are dicts of obs, action and so on, not tuples.")
    batch = map_tree(_aligned, as_dict(data))
    require_columns(policy, batch)
    _check_actions(policy, batch["action"])
    if isinstance(policy, BehaviourCloningPolicy):
        # It squeezes every axis of the actions. A row twice has the same mean loss, and keeps the batch's axis.
        return map_tree(_twice, batch) if len(batch["action"]) == 1 else batch
    if not isinstance(policy, DQNPolicy):
        _as_one_step(policy, batch)
    if isinstance(policy, DDPGPolicy):
        batch["action"] = _flat(batch["action"])
    if batch.get("weight") is not None:
        batch["weight"] = batch["weight"].reshape((-1, 1) if isinstance(policy, BCQPolicy) else -1)
    return treetensor({key: value for key, value in batch.items() if value is not None})


def as_dict(data: Any) -> Batch:
    """A treetensor, a mapping or DI-engine's list of rows as a dict of columns."""
    if isinstance(data, TreeValue):
        return data.json()
    if isinstance(data, Mapping):
        return dict(data)
    batch = default_collate(data, cat_1dim=False)
    if torch.is_tensor(batch.get("action")) and not batch["action"].is_floating_point():
        batch["action"] = _flat(batch["action"])
    return batch


def one_step_reward(reward: torch.Tensor, gamma: float) -> torch.Tensor:
    """(B,) from DI-engine's (B, n) rewards."""
    return reward if reward.ndim == 1 else reward @ gamma ** torch.arange(reward.shape[1], device=reward.device)


def _as_one_step(policy: Any, batch: Batch) -> None:
    """These policies know nothing of n steps, and discount by gamma * (1 - done): `done` can carry the rest."""
    reward, gamma = batch["reward"], policy._gamma
    steps = 1 if reward.ndim == 1 else reward.shape[1]
    if (steps == 1 and "value_gamma" not in batch) or not gamma:
        return
    if policy._cfg.learn.get("ignore_done"):
        raise SettingError("policy.nstep needs policy.learn.ignore_done=False. Time limits are bootstrapped anyway.")
    batch["reward"] = one_step_reward(reward, gamma)
    batch["done"] = 1 - (1 - batch["done"].float()) * (batch.pop("value_gamma", gamma**steps) / gamma)


def require_columns(policy: Any, batch: Batch) -> None:
    for name in (
        "obs",
        "action",
        *(() if isinstance(policy, BehaviourCloningPolicy) else ("reward", "next_obs", "done")),
    ):
        if name not in batch:
            raise DataError(
                f"{type(policy).__name__} needs a column {name}, and the batch has {', '.join(batch)}. "
                "An OfflineDataset works out next_obs and done itself, and a stream's `read` may return one."
            )


def _check_actions(policy: Any, actions: Any) -> None:
    discrete = isinstance(policy, DQNPolicy) or not policy._cfg.get("continuous", True)
    if torch.is_tensor(actions) and actions.is_floating_point() == discrete:
        needs, has, fitting = ("discrete", "continuous", "TD3+BC, IQL, CQL, BCQ and EDAC")
        if not discrete:
            needs, has, fitting = (has, needs, "DiscreteCQL")
        raise DataError(
            f"{type(policy).__name__} is set up for {needs} actions, but the data's are {has}. "
            f"Those suit {fitting}, and BC and DT with `continuous` set to match."
        )


def _sequence(batch: Batch, return_scale: float) -> list[torch.Tensor]:
    if "return_to_go" not in batch:
        raise DataError("Decision Transformer needs windows. Set policy.type to 'dt', or pass dataset.windows(length).")
    actions = batch["action"] if batch["action"].ndim > 2 else batch["action"][..., None]
    return [batch["timestep"], batch["obs"], actions, batch["return_to_go"] / return_scale, batch["mask"].long()]


def _flat(actions: Any) -> Any:
    """(B,) for one-dimensional actions. TD3+BC's actor drops that axis, and (B, 1) would make its loss (B, B)."""
    return actions[:, 0] if torch.is_tensor(actions) and actions.shape[1:] == (1,) else actions


def _twice(values: Any) -> Any:
    return torch.cat([values, values]) if torch.is_tensor(values) else values


def _aligned(values: Any) -> Any:
    """BLAS can round differently at another alignment, and a batch's place in its chunk changes on resuming."""
    return values.clone() if isinstance(values, torch.Tensor) and values.data_ptr() % 64 else values
