"""`estimate_return`: the return of any policy, from a log alone."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ding_ext.acting.actor import Actor
from ding_ext.acting.agent import Agent
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.errors import DataError, SettingError
from ding_ext.estimates.comparison import Comparison, in_episodes, quietly
from ding_ext.estimates.limits import Bounds
from ding_ext.estimates.objective import Objective
from ding_ext.estimates.results import Return
from ding_ext.gpu import gpu_works
from ding_ext.settings import USUAL_DISCOUNT, Settings, reading_of
from ding_ext.spec.spec import NO_REWARDS

_COMPARISONS: weakref.WeakKeyDictionary[OfflineDataset, dict[Any, Comparison]] = weakref.WeakKeyDictionary()


def estimate_return(
    policy: Any,
    dataset: OfflineDataset,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    against: Any = None,
    limits: Mapping[str, float] | None = None,
) -> Return:
    """Estimate a policy's mean return from the starts of the log's episodes; for a log of costs, its cost.

    `policy` is what `load_policy` gives, or any function from a batch of raw observations to actions or to their
    probabilities. For a table with named columns, that batch is a DataFrame. A function with a parameter named
    `state` returns `(actions, state)`. `horizon` is by default the length of the log's episodes.

    The result has `value`, a 95% interval from `low` to `high`, `trusted`, and the `warnings` that say why not.
    Its `improvement` has the same and a `verdict`, for the gain over `against`: another policy or function, a
    constant action, or by default the log. The first call on a dataset fits models of it, which later calls use again.

    Its `limits` have the mean a step of each column that the policy, the dataset or the argument `limits` puts a limit
    on, with an interval and a `status`. The last of those three to name a column gives its limit.
    """
    if not isinstance(dataset, OfflineDataset):
        raise DataError(
            f"estimate_return takes an OfflineDataset, as load_dataset returns, not a {type(dataset).__name__}."
        )
    if not dataset.log.spec.objective.rewarded:
        raise DataError(NO_REWARDS)
    policy, against = _actor_of(policy), _actor_of(against)
    if not isinstance(policy, Actor) and not callable(policy):
        raise SettingError(f"A policy is what load_policy gives, or a function, not a {type(policy).__name__}.")
    data = in_episodes(dataset, None if horizon is None else Objective.of(dataset, horizon, 1, 1).horizon)
    trained_with = adapter_of(policy.algorithm).gamma if isinstance(policy, Actor) else USUAL_DISCOUNT
    objective = Objective.of(data, horizon, discount, trained_with)
    if limits:
        data = data.with_limits({**data.log.spec.objective.bounds, **reading_of({"limits": limits}).limits})
    bounds = Bounds(data, policy.processor.spec.objective.bounds if isinstance(policy, Actor) else {})
    known, key = _COMPARISONS.setdefault(dataset, {}), (data.log.stretch, *bounds.data.log.spec.objective.bounds)
    if key not in known:
        device = torch.device("cuda" if gpu_works() else "cpu")
        known[key] = Comparison(bounds.data, Settings(), device, quietly, None)
    found = bounds.applied(known[key].judge(policy, objective, against, None if against is None else "the baseline"))
    found = found.as_cost() if dataset.log.spec.objective.cost else found
    return Return(**vars(found.policy), improvement=found)


def _actor_of(policy: Any) -> Any:
    agent = getattr(policy, "__self__", policy)  # its `predict` stands for it
    return agent.actor if isinstance(agent, Agent) else getattr(policy, "predict", policy)
