"""Builds a policy from its type: defaults for each algorithm, and shapes from the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ding.model.template.decision_transformer import DecisionTransformer
from ding.policy import BCQPolicy, BehaviourCloningPolicy, DiscreteCQLPolicy, DTPolicy, EDACPolicy, Policy, TD3BCPolicy
from ding.utils import POLICY_REGISTRY, import_module
from torch import nn

from ding_ext.data.dataset import OfflineDataset
from ding_ext.data.scaling import action_range
from ding_ext.errors import SettingError, suggestion
from ding_ext.policy.iql import IQLPolicy
from ding_ext.policy.mends import CQLPolicy

Config = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """What the data says about the policy that it needs."""

    obs_shape: int | list[int]
    #: The number of discrete actions, of each part if there are several; or the size of a continuous one.
    action_shape: int | list[int]
    discrete: bool
    returns: np.ndarray

    @classmethod
    def of(cls, dataset: OfflineDataset, obs_shape: list[int]) -> Task:
        high = action_range(dataset)[1]
        discrete = high.dtype.kind != "f"
        actions = (high + 1).tolist() if discrete else high.size
        return cls(
            math.prod(obs_shape) if len(obs_shape) < 2 else obs_shape, actions, discrete, dataset.episode_returns
        )


def _shapes(task: Task) -> Config:
    return {"model": {"obs_shape": task.obs_shape, "action_shape": task.action_shape}}


def _bc_needs(task: Task) -> Config:
    needs = {**_shapes(task), "continuous": not task.discrete}
    if not task.discrete:
        needs["loss_type"] = "mse_loss"
        needs["model"]["action_space"] = "regression"
    return needs


def _dt_needs(task: Task) -> Config:
    model = {"state_dim": task.obs_shape, "act_dim": task.action_shape, "continuous": not task.discrete}
    return {
        "model": {**model, "n_blocks": 3, "h_dim": 128, "context_len": 20, "n_heads": 1, "drop_p": 0.1},
        "rtg_target": float(task.returns.max()),
        "evaluator_env_num": 1,
        "clip_grad_norm_p": 0.25,
        "state_mean": 0.0,  # DI-engine takes a config without these for Atari's
        "state_std": 1.0,
    }


def _bc_defaults(task: Task) -> Config:
    encoder = [256, 256] if isinstance(task.obs_shape, int) else [32, 64, 64, 256]
    discrete = {"encoder_hidden_size_list": encoder, "dueling": False}
    return {
        "model": discrete if task.discrete else {"actor_head_hidden_size": 256},
        "learn": {"batch_size": 256, "optimizer": "Adam", "learning_rate": 1e-3, "weight_decay": None},
    }


def _td3_bc_defaults(task: Task) -> Config:
    # The update adds the paper's noise to the target action whatever `noise` says; True would add it twice.
    return {"learn": {"learning_rate_actor": 3e-4, "learning_rate_critic": 3e-4, "noise": False}}


def _cql_defaults(task: Task) -> Config:
    # The paper samples 10 actions of each kind for its penalty, and that is nearly all of an update's cost.
    return {"learn": {"min_q_weight": 5.0, "num_actions": 4}}


def _discrete_cql_defaults(task: Task) -> Config:
    return {
        "discount_factor": 0.99,
        "model": {"encoder_hidden_size_list": [256, 256] if isinstance(task.obs_shape, int) else [32, 64, 64, 256]},
        # The TD loss adds up 32 quantiles at a mean weight of a half, so this penalty is 4 times a plain TD error.
        "learn": {"batch_size": 64, "learning_rate": 1e-4, "target_update_freq": 2000, "min_q_weight": 64.0},
    }


def _bcq_defaults(task: Task) -> Config:
    return {
        "model": {
            name: [256, 256] for name in ("actor_head_hidden_size", "critic_head_hidden_size", "vae_hidden_dims")
        },
        "learn": {"learning_rate_q": 1e-3, "learning_rate_policy": 1e-3, "learning_rate_vae": 1e-3},
    }


def _edac_defaults(task: Task) -> Config:
    # DI-engine's critics have one hidden layer unless told, and its targets lack the paper's entropy term.
    return {"model": {"critic_head_layer_num": 2, "ensemble_num": 5}, "learn": {"eta": 1.0, "with_q_entropy": True}}


def _dt_defaults(task: Task) -> Config:
    # Half the paper's width and context, which trains several times as fast on a CPU.
    return {
        "model": {"h_dim": 64, "context_len": 10},
        "rtg_scale": float(np.abs(task.returns).max()) or 1.0,
        "warmup_steps": 1000,
        "learning_rate": 1e-3,
    }


@dataclass(frozen=True)
class Algorithm:
    policy: type
    discrete: bool
    continuous: bool
    #: Whether DI-engine's model for it takes images, which it does only with discrete actions.
    images: bool = False
    #: What the policy cannot be built without.
    needs: Callable[[Task], Config] = _shapes
    #: What serves offline training better than DI-engine's own defaults.
    defaults: Callable[[Task], Config] = lambda task: {}


ALGORITHMS = {
    "bc": Algorithm(BehaviourCloningPolicy, True, True, True, _bc_needs, _bc_defaults),
    "td3_bc": Algorithm(TD3BCPolicy, False, True, defaults=_td3_bc_defaults),
    "iql": Algorithm(IQLPolicy, False, True),
    "cql": Algorithm(CQLPolicy, False, True, defaults=_cql_defaults),
    "discrete_cql": Algorithm(DiscreteCQLPolicy, True, False, True, defaults=_discrete_cql_defaults),
    "bcq": Algorithm(BCQPolicy, False, True, defaults=_bcq_defaults),
    "edac": Algorithm(EDACPolicy, False, True, defaults=_edac_defaults),
    "dt": Algorithm(DTPolicy, True, True, needs=_dt_needs, defaults=_dt_defaults),
}


def algorithm_named(kind: str, import_names: list[str]) -> Algorithm:
    """One of ours, or else any policy in DI-engine's registry."""
    try:
        import_module(import_names)
    except ImportError as error:
        raise SettingError(f"policy.import_names cannot be imported: {error}.") from None
    if kind in ALGORITHMS:
        return ALGORITHMS[kind]
    if kind not in POLICY_REGISTRY:
        raise SettingError(f"There is no policy {kind!r}.{suggestion(kind, ALGORITHMS)} Ours: {', '.join(ALGORITHMS)}.")
    policy = POLICY_REGISTRY.get(kind)
    for algorithm in ALGORITHMS.values():
        if issubclass(policy, algorithm.policy):
            return Algorithm(policy, algorithm.discrete, algorithm.continuous, algorithm.images, algorithm.needs)
    return Algorithm(policy, True, True, True)


def require_fit(kind: str, algorithm: Algorithm, discrete: bool) -> None:
    if not (algorithm.discrete if discrete else algorithm.continuous):
        fitting = [name for name, each in ALGORITHMS.items() if (each.discrete if discrete else each.continuous)]
        raise SettingError(
            f"The data has {'discrete' if discrete else 'continuous'} actions, which {kind} cannot learn. "
            f"These can: {', '.join(fitting)}. If the actions' stored type misleads, pass --discrete or --continuous."
        )


def build(policy_class: type[Policy], cfg: Mapping[str, Any], model: nn.Module | None = None) -> Policy:
    """`cfg` is the config's policy part. The collect mode is left out, as several offline policies crash on it."""
    policy_cfg: Any = cfg
    if issubclass(policy_class, DTPolicy):
        # Its eval mode cannot start on the None that dizoo's configs hold. We normalise with our own figures anyway.
        policy_cfg.update({name: 1.0 * (name == "state_std") for name in ("state_mean", "state_std") if name in cfg})
        if model is None and "type" not in cfg["model"]:  # its default model names a module that does not exist
            model = DecisionTransformer(**cfg["model"])
    return policy_class(policy_cfg, model=model, enable_field=["learn", "eval"])
