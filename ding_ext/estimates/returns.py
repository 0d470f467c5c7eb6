"""`estimate_return`: the return of any policy, from a log alone."""

import contextlib
import weakref
from typing import Any

import torch

from ding_ext.acting.agent import Agent
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.errors import DataError
from ding_ext.estimates.comparison import Comparison, in_episodes, quietly
from ding_ext.estimates.objective import Objective
from ding_ext.estimates.results import Estimate, Improvement
from ding_ext.gpu import gpu_works
from ding_ext.settings import USUAL_DISCOUNT, Settings
from ding_ext.spec.spec import NO_REWARDS
from ding_ext.training.dry_run import dry_run

_COMPARISONS: weakref.WeakKeyDictionary[OfflineDataset, dict[Any, Comparison]] = weakref.WeakKeyDictionary()


def estimate_return(
    policy: Any, dataset: OfflineDataset, *, horizon: int | None = None, discount: float | None = None
) -> Estimate:
    """Estimate a policy's mean return from the starts of the log's episodes; for a log of costs, its cost.

    `policy` is what `load_policy` gives, or any function from a batch of raw observations to actions. For a table
    with named columns, that batch is a DataFrame. `horizon` is by default the length of the log's episodes.

    The result has `value`, a 95% interval from `low` to `high`, `trusted`, and the `warnings` that say why not.
    The first call on a dataset fits models of it, which later calls use again.
    """
    found = compare(policy, dataset, horizon, discount).policy
    return found.as_cost() if dataset.log.spec.objective.cost else found


def compare(
    policy: Any, dataset: OfflineDataset, horizon: int | None = None, discount: float | None = None
) -> Improvement:
    if not isinstance(dataset, OfflineDataset):
        raise DataError(
            f"estimate_return takes an OfflineDataset, as load_dataset returns, not a {type(dataset).__name__}."
        )
    if not dataset.log.spec.objective.rewarded:
        raise DataError(NO_REWARDS)
    agent = getattr(policy, "__self__", policy)  # its `predict` stands for it
    actor = agent.actor if isinstance(agent, Agent) else None
    data = in_episodes(dataset, None if horizon is None else Objective.of(dataset, horizon, 1, 1).horizon)
    objective = Objective.of(data, horizon, discount, adapter_of(actor.algorithm).gamma if actor else USUAL_DISCOUNT)
    known = _COMPARISONS.setdefault(dataset, {})
    if data.log.stretch not in known:
        device = torch.device("cuda" if gpu_works() else "cpu")
        known[data.log.stretch] = Comparison(data, Settings(), device, quietly, None)
    with dry_run(actor.algorithm.policy) if actor else contextlib.nullcontext(), torch.no_grad():
        return known[data.log.stretch].judge(actor or policy, objective)[0]
