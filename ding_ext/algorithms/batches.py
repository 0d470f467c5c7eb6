"""What an algorithm needs in a batch, and the forms that batches come in."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import treetensor.torch as ttorch
from ding.utils.data import default_collate
from torch import Tensor
from treevalue import TreeValue
from treevalue.tree.common import TreeStorage

from ding_ext.data.dataset.views import Batch
from ding_ext.errors import DataError
from ding_ext.spec.spec import MASK, NEXT_MASK

TRANSITION = ("obs", "action", "reward", "next_obs", "done")
#: An online batch has this column: the share of each row's behaviour regularisation that annealing has left.
PULL = "online_pull"


@dataclass(frozen=True)
class BatchSpec:
    #: Those that an update cannot do without.
    columns: tuple[str, ...] = TRANSITION
    #: Adds `next_action`, the logged action at `next_obs`, and `next_action_known`, which is 0 where the log has none.
    next_action: bool = False
    #: Makes each row this many consecutive steps, with `mask`, `timestep` and `return_to_go`. It has `next_obs`
    #: and `discount` only with `next_action`, or for a recurrent algorithm.
    window: int | None = None
    #: Gives one-dimensional continuous actions as (B,), not (B, 1).
    flat_actions: bool = False
    #: Adds `time`: the rank of the episode's time within the whole log, in [-1, 1]. Zeros if the log has no times.
    time: bool = False


def require_columns(spec: BatchSpec, present: Collection[str], who: str) -> None:
    wanted = [*spec.columns, "next_action"] if spec.next_action else spec.columns
    left_out = ["next_obs"] if spec.window and not spec.next_action else []
    if missing := [name for name in wanted if name not in present and name not in left_out]:
        derived = set(missing) <= {"next_obs", "done", "next_action"}
        advice = "An OfflineDataset works those out itself, and a stream's `read` may return one."
        raise DataError(
            f"{who} needs a column {', '.join(missing)}, and the data has {', '.join(present)}. "
            + (advice if derived else "Give it a dataset whose rows have them.")
        )


def require_kind(action: Any, discrete: bool | None, who: str) -> None:
    if torch.is_tensor(action) and action.is_floating_point() == discrete:
        needs, has = ("discrete", "continuous") if discrete else ("continuous", "discrete")
        raise DataError(
            f"{who} is set up for {needs} actions, but the data's are {has}. "
            "`ding-ext settings` lists the kind of action that each algorithm takes."
        )


def treetensor(batch: Batch) -> ttorch.Tensor:
    """Built on its storage: `ttorch.Tensor(a_dict)` takes milliseconds, as it prints every tensor to itself."""
    return ttorch.Tensor(_storage(batch))


def treetensors(batches: Iterable[Batch], nested: bool) -> Iterable[ttorch.Tensor]:
    """For the fetcher, where every microsecond counts."""
    return map(ttorch.Tensor, map(_storage if nested else TreeStorage, batches))


def _storage(batch: Batch) -> TreeStorage:
    return TreeStorage({key: _storage(value) if type(value) is dict else value for key, value in batch.items()})


def as_dict(data: Any) -> Batch:
    """Return a treetensor, a mapping or DI-engine's list of rows as a dict of columns."""
    if isinstance(data, TreeValue):
        return data.json()
    if isinstance(data, Mapping):
        return dict(data)
    batch = default_collate(data, cat_1dim=False)
    if torch.is_tensor(batch.get("action")) and not batch["action"].is_floating_point():
        batch["action"] = flat(batch["action"])
    return batch


def flat(actions: Any) -> Any:
    """Return (B, 1) as (B,), and anything else as it is."""
    return actions[:, 0] if torch.is_tensor(actions) and actions.shape[1:] == (1,) else actions


def of_action(values: Tensor, action: Tensor) -> Tensor:
    """Return the (B,) values of the given actions, from the (B, actions) values of all."""
    return values.gather(1, action.reshape(-1, 1)).squeeze(1)


def mask_forbidden(values: Tensor, batch: Batch, at_next_obs: bool = False) -> Tensor:
    """Return (B, actions) values or logits, with -1e9 for the actions that the mask forbids.

    The logged action always counts as allowed. A row that allows nothing stays finite.
    """
    if (mask := batch.get(NEXT_MASK if at_next_obs else MASK)) is None:
        return values
    if mask.shape != values.shape:
        raise DataError(f"The mask has shape {list(mask.shape)}, and the policy's values {list(values.shape)}.")
    forbidden = mask == 0 if at_next_obs else (mask == 0).scatter(1, batch["action"].reshape(-1, 1), False)
    return values.masked_fill(forbidden, -1e9)


def aligned(values: Any) -> Any:
    """Copy a tensor that is not on a 64-byte boundary. BLAS may round otherwise there, and resuming would differ."""
    return values.clone() if isinstance(values, Tensor) and values.data_ptr() % 64 else values


def completed_transitions(batch: Batch, spec: BatchSpec, gamma: float, ignore_done: bool) -> Batch:
    """Give actions their axis, and add `next_action_known` and `discount`, in place."""
    for name in ("action", "next_action"):
        if name in batch and batch[name].ndim == 1 and batch[name].is_floating_point() and not spec.flat_actions:
            batch[name] = batch[name][:, None]
    if "next_action" in batch and "next_action_known" not in batch:
        batch["next_action_known"] = torch.ones(len(batch["next_action"]), device=batch["next_action"].device)
    if "done" in spec.columns:
        if ignore_done:
            batch["done"] = torch.zeros_like(batch["done"])
        batch["reward"], batch["discount"] = reward_and_discount(batch, gamma)
    return batch


def completed_windows(batch: Batch, gamma: float, ignore_done: bool) -> Batch:
    """Add (B, T) `discount`, and a `weight` by which a mean over all steps is the mean over the real ones."""
    real = batch["mask"].float()
    batch = {**batch, "weight": batch.get("weight", 1) * real / real.mean()}
    if "next_obs" in batch and "done" in batch:
        batch["discount"] = gamma * (real if ignore_done else real * (1 - batch["done"]))
    return batch


def reward_and_discount(batch: Batch, gamma: float) -> tuple[Tensor, Tensor]:
    """(B,) each: the discounted sum of DI-engine's (B, n) rewards, and the factor for the value of `next_obs`."""
    reward = batch["reward"]
    discount = batch.get("value_gamma", gamma ** reward[0].numel()) * (1 - batch["done"].float().reshape(-1))
    if reward.ndim > 1:
        reward = reward.float() @ gamma ** torch.arange(reward.shape[1], device=reward.device).float()
    return reward, discount
