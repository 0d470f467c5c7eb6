"""A policy's actions for a whole batch, in the policy's own units. Call these with dropout off."""

import math
from operator import itemgetter

import torch
from torch import Tensor
from torch.distributions import Categorical, Independent, Normal

from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.distributions import (
    ActionDistribution,
    Discrete,
    NoisyParts,
    TruncatedGaussian,
    epsilon_greedy,
)
from ding_ext.errors import SettingError
from ding_ext.settings import lookup
from ding_ext.tree import Tree, leaves, map_tree

#: For a policy with no distribution of its own.
DEFAULT_NOISE = 0.1


def acts_plainly(algorithm: Algorithm) -> bool:
    """Say whether acting is known to be a forward pass that changes nothing and draws no noise."""
    return acts_without_change(algorithm) and not adapter_of(algorithm).noise_size


def acts_without_change(algorithm: Algorithm) -> bool:
    homes = (type(algorithm).__module__, type(algorithm.model).__module__)
    return all(home.startswith(("ding.", "ding_ext.")) for home in homes) and adapter_of(algorithm).acts_as_declared


@torch.no_grad()
def greedy(algorithm: Algorithm, obs: Tree, mask: Tensor | None = None) -> Tensor | None:
    """Return (B, ...) actions, or None from a policy whose eval mode gives none."""
    if adapter_of(algorithm).label_counts:
        return adapter_of(algorithm).mixed_action(obs, None if mask is None else usable(mask))
    if adapter_of(algorithm).acts_as_declared:
        if mask is not None and (values := masked_values(algorithm, obs, mask)) is not None:
            return values.argmax(1)
        actions = algorithm.act(obs)  # a list, from a model with several discrete heads
        output = {"action": torch.stack(actions, dim=-1) if isinstance(actions, list) else actions}
    else:
        output = _eval_mode(algorithm, obs)
    if mask is None or "action" not in output:
        return output.get("action")
    actions, mask = output["action"], usable(mask).to(output["action"].device)
    if (legal := mask.gather(1, actions.reshape(-1, 1)).view_as(actions)).all():
        return actions
    if getattr(output.get("logit"), "shape", None) != mask.shape:
        raise SettingError(
            f"{adapter_of(algorithm).name} chose an action that is not allowed, and has no action_values to go by."
        )
    return actions.where(legal, output["logit"].masked_fill(~mask, -math.inf).argmax(1).view_as(actions))


def _eval_mode(algorithm: Algorithm, obs: Tree) -> dict[str, Tensor]:
    """DI-engine's contract for any policy: a dict from environment id to one observation."""
    rows = range(len(next(iter(leaves(obs).values()))))
    output = adapter_of(algorithm).own_eval_forward({row: map_tree(itemgetter(row), obs) for row in rows})
    first = output[0] if output else {}
    names = [
        name for name in ("action", "logit") if name in first and (name == "action" or torch.is_tensor(first[name]))
    ]
    return {name: torch.stack([torch.as_tensor(output[row][name]) for row in rows]) for name in names}


def usable(mask: Tensor) -> Tensor:
    """As flags. A row that allows nothing, as a terminal state's may, allows all."""
    mask = mask != 0
    return mask | ~mask.any(1, keepdim=True)


def masked_values(algorithm: Algorithm, obs: Tree, mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return algorithm.action_values(obs)
    values = algorithm.action_values(obs, mask := usable(mask))
    return None if values is None else values.masked_fill(~mask, -math.inf)


def values_of(algorithm: Algorithm, obs: Tree, actions: Tensor) -> Tensor | None:
    """Return the (B,) mean over the policy's critics, or None if it has none that is known."""
    rows = actions.shape[0]  # len() would fix an export's batch size
    try:
        values = algorithm.q_values(obs, actions.reshape(rows, -1) if actions.is_floating_point() else actions)
    except Exception:
        if adapter_of(algorithm).overrides("_forward_learn"):  # such an update may call its model in any way
            return None
        raise
    return None if values is None or values.numel() % rows else values.reshape(-1, rows).mean(0)


def action_count(algorithm: Algorithm) -> int:
    """Return the number of discrete actions, or 0 if the config does not give one number."""
    count = lookup(algorithm.cfg, "model.action_shape", "model.act_dim")
    return count if isinstance(count, int) else 0


@torch.no_grad()
def exploring(
    algorithm: Algorithm, obs: Tree, best: Tensor, noise: float | None, bounded: bool, mask: Tensor | None = None
) -> ActionDistribution:
    """With no `noise`, return the policy's own distribution if it has one. Otherwise add `noise` to its `best`
    actions: the chance of a uniformly random action, or a standard deviation.
    """
    bound, discrete = 1.0 if bounded else math.inf, not best.is_floating_point()
    if counts := adapter_of(algorithm).label_counts:
        mask = None if mask is None else usable(mask)
        if noise is None and (mixed := adapter_of(algorithm).mixed_policy(obs, mask)) is not None:
            return mixed
        return NoisyParts(best, counts, DEFAULT_NOISE if noise is None else noise, bound, mask)
    if discrete and (best.ndim > 1 or not action_count(algorithm)):
        raise SettingError("To explore, a discrete policy needs one number as its policy.model.action_shape.")
    own = algorithm.distribution(obs) if noise is None and adapter_of(algorithm).acts_as_declared else None
    if isinstance(own, Categorical):
        return Discrete(own.probs if mask is None else own.logits.masked_fill(~usable(mask), -math.inf).softmax(1))
    if isinstance(normal := own.base_dist if isinstance(own, Independent) else own, Normal):
        return TruncatedGaussian(normal.mean, normal.stddev, bound)
    if own is not None:
        return own
    noise = DEFAULT_NOISE if noise is None else noise
    if not discrete:
        return TruncatedGaussian(best, noise, bound)
    return epsilon_greedy(best, action_count(algorithm), noise, None if mask is None else usable(mask))
