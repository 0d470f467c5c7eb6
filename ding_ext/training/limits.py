"""What the trainer does about a log's limits: it says who does not keep them, and prices them for a bandit policy."""

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ding_ext.algorithms.acting import action_count
from ding_ext.algorithms.adapter import adapter_of, builder_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.budget import Budget, budget_of
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.columns import blocks
from ding_ext.data.order import permutation
from ding_ext.errors import DataError, SettingError, warn
from ding_ext.settings import Settings
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import Spec, from_json
from ding_ext.training.dry_run import dry_run
from ding_ext.tree import map_tree, stack_rows

#: Prices are fitted to at most this many rows, and to fewer where there are many features or actions.
_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 200_000, 5000, 20_000_000
#: In standard deviations of the column.
_UNUSED = 0.1


def check_limits(algorithm: Algorithm, spec: Spec, settings: Settings, data: OfflineDataset | None) -> None:
    """`spec` is the log's. `data` are its training rows, if they are all at hand."""
    name, bounds = algorithm.cfg.get("type") or adapter_of(algorithm).name, spec.objective.bounds
    own = from_json(algorithm.cfg["schema"]).objective if algorithm.cfg.get("schema") else spec.objective
    if data is not None and any(each and each != bounds for each in (settings.limits, own.bounds)):
        raise SettingError("The config and the dataset have different limits. Pass them to load_dataset: limits=.")
    if settings.limit_price is not None and not own.is_priced and not algorithm.cfg.get("schema"):
        raise SettingError("offline.limit_price needs a config from the command or from make_policy.")
    if not bounds:
        return
    if settings.online_steps:
        raise SettingError("An environment's steps have no limited columns, so limits cannot go with online steps.")
    only_clones, has_budget = builder_of(type(algorithm)).only_clones, budget_of(algorithm) is not None
    if has_budget and data is None and not own.is_priced:
        raise DataError(
            f"{name} prices its limits on the whole log, which must be an OfflineDataset. For a large one, use "
            "`ding-ext convert` in place of a stream. Or fix the price: --set offline.limit_price=1."
        )
    if not (algorithm.keeps_limits or has_budget or (own.is_priced and not only_clones)):
        price = "" if only_clones else " Or give this one a price to pay: --set offline.limit_price=1."
        warn(
            f"{name} does not learn to keep the limit on {', '.join(bounds)}, which only its verdict checks. "
            f"With no --policy, those that do are tried.{price}"
        )


def price_limits(
    algorithm: Algorithm, budget: Budget, data: OfflineDataset, processor: Processor, is_final: bool
) -> None:
    """Fit a bandit policy's `budget` to its present weights. That changes nothing that an update reads."""
    adapter = adapter_of(algorithm)
    width = len(budget.coefficients) + action_count(algorithm) * len(budget.prices)
    order = permutation(len(data), 0, "prices").astype(np.int64)
    order = order[data.row_weights[order] > 0][: np.clip(_MOST_VALUES // width, _FEWEST_ROWS, _MOST_ROWS)]

    def seen(rows: np.ndarray) -> dict[str, torch.Tensor]:
        batch = {name: values for name, values in data[rows].items() if name != "next_obs"}
        batch = map_tree(lambda values: values.to(algorithm.device), processor.batch(batch))
        return {**batch, "obs": adapter.encoded(batch["obs"])}

    with dry_run(algorithm.policy), torch.no_grad(), threadpool_limits(1):
        parts = blocks(len(order), data.log.nbytes // len(data) + 1)
        found = budget.fit(algorithm, stack_rows([seen(order[part]) for part in parts], torch.cat))
        fitted = map_tree(torch.clone, dict(budget.state_dict()))
    budget.load_state_dict(fitted)  # the dry run has undone it
    # Rows with the same features get the same action, so a few large groups of them may leave a limit half used.
    if is_final and found.prices.any() and found.bound.max() < -_UNUSED:
        dearest = int(found.prices.argmax())
        limit, planned = data.log.spec.objective.limits[dearest], float(budget.planned[dearest])
        warn(
            f"The policy stays {limit.most - planned:.4g} under the limit of {limit.most:g} on {limit.name}, as its "
            "features cannot split the rows more finely. Add one that varies from row to row, such as a random number."
        )
