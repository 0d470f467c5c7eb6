"""What a run keeps of its log in order to decide without it: the features' ranges, and a clone. It holds no row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset import outliers
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import action_range
from ding_ext.models.clone import MOST_INPUTS, Stage, cloned, fit_clone
from ding_ext.models.ranges import Ranges, features_of, sample_of
from ding_ext.models.usage import Usage
from ding_ext.spec.action_form import ActionForm
from ding_ext.spec.features import Time
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK
from ding_ext.tree import leaves

#: The clone learns from a sample of this many rows, or fewer if they are wide.
_MOST_ROWS, _MOST_VALUES = 8192, 1 << 17
_DAY = 86_400


@dataclass(frozen=True, eq=False)
class Reference:
    ranges: Ranges
    #: Empty where there is no clone.
    clone: list[Stage] = field(default_factory=list)
    #: The places of the values that are time stamps.
    times: list[int] = field(default_factory=list)
    #: Whether each of the log's episodes is one step, and the columns that told them apart.
    one_step: bool = False
    episode_columns: tuple[str, ...] = ()
    #: For a log with limits.
    usage: Usage | None = None

    @classmethod
    def of_scaling(cls, processor: Processor) -> Reference:
        """For a policy whose rows are not known."""
        return cls(Ranges.of_scaling(processor), one_step=processor.spec.objective.bandit)

    @classmethod
    def fit(cls, datasets: Sequence[OfflineDataset], with_clone: bool) -> Reference:
        """From logs that have one spec. A clone could not see pictures, so a log with some gets none."""
        ranges, log = reduce(Ranges.joined, map(Ranges.fit, datasets)), datasets[0].log
        kinds = [feature for _, feature in features_of(log.spec, ranges.sizes)]
        times = [place for place, each in enumerate(kinds) if isinstance(each, Time)]
        one_step = all(each.episode_lengths.max() == 1 and each.episode_terminated.all() for each in datasets)
        ids = tuple(part for name, role in log.roles.items() if role == "episode" for part in name.split(","))
        reference = cls(ranges, [], times, one_step, ids)
        column = log.columns["action"]
        is_discrete = column.dtype.kind != "f"
        if is_discrete and math.prod(column.shape[1:]) > 1:
            return reference
        count = max(int(action_range(each)[1].max()) for each in datasets) + 1 if is_discrete else 0
        form = ActionForm.of(log.spec.action, column.shape[1:], log.spec.action.choices or range(count))
        if log.spec.objective.limits:
            largest = max(datasets, key=len)
            found = outliers.of_actions(largest).robust if form.numbers else None
            bounds = (np.zeros(1), np.ones(1)) if found is None else (found.low.ravel(), found.high.ravel())
            reference = replace(reference, usage=Usage.fit(largest, form, bounds, partial(ranges.logged, largest)))
        sees_all = all(name in ranges.sizes or name.endswith("mask") for name in leaves(log.columns["obs"], "obs"))
        if not (with_clone and sees_all and ranges.names):
            return reference
        rows = min(_MOST_ROWS, _MOST_VALUES // min(len(ranges.names), MOST_INPUTS)) // len(datasets)
        samples = zip(*(reference.examples(each, sample_of(each, rows)) for each in datasets), strict=True)
        inputs, stored, weights = map(np.concatenate, samples)
        return replace(reference, clone=fit_clone(inputs, form.form_of(stored), form, weights + 1e-9))

    def cloned(self, values: np.ndarray, mask: np.ndarray | None, form: ActionForm) -> np.ndarray:
        """What the clone does, in that `form`, for the values that `ranges` gives."""
        return cloned(self.clone, self._inputs(values, mask), form, mask)

    def _inputs(self, values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """With the time of day and of the week. The mask comes first, in a fixed width, as a row may have none."""
        flags = np.ones((len(values), MOST_INPUTS // 2))
        if mask is not None:
            flags[:, : mask.shape[1]] = mask[:, : flags.shape[1]] != 0
        periods = [values[:, self.times] % period for period in (_DAY, 7 * _DAY) if self.times]
        return np.concatenate([flags, values, *periods], 1)

    def examples(self, dataset: OfflineDataset, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        log, places = dataset.log, dataset.log_rows(rows)
        column = log.columns.get(MASK, leaves(log.columns["obs"]).get(MASK))
        mask = None if column is None else column.take(places).cpu().numpy().reshape(len(rows), -1)
        weights = np.ones(len(rows)) if log.weights is None else log.weights[places]
        actions = log.columns["action"].take(places).cpu().numpy()
        return self._inputs(self.ranges.logged(dataset, rows), mask), actions, weights

    def state(self) -> dict[str, Any]:
        """Plain data and tensors, for a checkpoint."""
        clone = [_converted(stage._asdict(), np.ndarray, torch.tensor) for stage in self.clone]
        usage = self.usage and _converted(self.usage._asdict(), np.ndarray, torch.tensor)
        ranges = _converted(asdict(self.ranges), np.ndarray, torch.tensor)
        return {**vars(self), "ranges": ranges, "clone": clone, "usage": usage}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Reference:
        clone = [Stage(**_converted(stage, torch.Tensor, np.asarray)) for stage in state["clone"]]
        ranges = Ranges(**_converted(state["ranges"], torch.Tensor, np.asarray))
        usage = Usage(**_converted(state["usage"], torch.Tensor, np.asarray)) if state.get("usage") else None
        return cls(ranges, clone, list(state["times"]), bool(state["one_step"]), tuple(state["episode_columns"]), usage)


def _converted(fields: dict[str, Any], kind: type, convert: Any) -> dict[str, Any]:
    return {name: convert(value) if isinstance(value, kind) else value for name, value in fields.items()}
