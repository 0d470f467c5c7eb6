"""Where a source's Processor comes from: its data, a sample of that, DI-engine's statistics, or a checkpoint."""

from typing import Any, Protocol

import numpy as np
import torch

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import fit_on_table, fit_processor
from ding_ext.data.sources.di_engine import Statistics, first_steps
from ding_ext.data.table import TUPLES, Table, bytes_in, joined
from ding_ext.errors import DataError, SettingError, warn
from ding_ext.settings import Settings
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK, Spec
from ding_ext.tree import map_tree

#: The most that one learner, or one source of a mix, adds to the sample that scaling is fitted on.
SAMPLE_BYTES = 32 << 20
#: A source that has to be read for a sample gives this many rows.
SAMPLE_ROWS = 10_000
#: A policy reaches [-1, 1]. Actions further out than this get a warning.
_FURTHEST_ACTION = 1.2
#: The settings that ask for rows to be changed, and the values with which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "normalize_obs": (False,),
    "scale_actions": (False, None),
    "obs_layout": ("as_logged",),
    "history": (0,),
    "frame_stack": (1,),
    "reward_scale": (1,),
    "reward_shift": (0,),
}


class Peers(Protocol):
    """Exchanges between the learners."""

    rank: int
    count: int

    def all_reduce(self, values: torch.Tensor) -> None: ...

    def counts(self, own: int) -> list[int]: ...

    def from_rank(self, rank: int, value: Any) -> Any: ...

    def from_all(self, value: Any) -> list[Any]: ...


class Scaling:
    def __init__(self, settings: Settings, spec: Spec | None, action_count: Any) -> None:
        self._settings = settings
        self._spec = spec
        self._action_count = action_count
        self._watches_range = settings.scale_actions is not False
        self.is_fitted = False
        #: Set if DI-engine has normalised the source's observations already.
        self.statistics: Statistics | None = None
        #: The run's processor, which takes raw observations.
        self.processor = Processor()
        #: The part of it that the source's rows still need.
        self.remaining = self.processor

    @property
    def requested(self) -> list[str]:
        """The settings that ask for a change to the source's rows."""
        names = [name for name, neutral in _NEUTRAL.items() if getattr(self._settings, name) not in neutral]
        return [name for name in names if name != "normalize_obs" or self.statistics is None]

    def use(self, processor: Processor) -> None:
        self.is_fitted = True
        self.processor = self.remaining = processor
        if self.statistics is not None:
            state = processor.state()
            shapes = processor.obs_shapes or {"obs": list(self.statistics.mean.shape)}
            self.processor = Processor.from_state(
                {**state, "obs_shapes": shapes, "obs_scales": {"obs": self.statistics}}
            )
            self.remaining = Processor.from_state({**state, "obs_scales": {}})

    def adopt(self, processor: Processor) -> None:
        """Use the scaling that the policy's weights were trained with, in place of one fitted on this data."""
        if processor.has_spec and _labels(processor.spec) != _labels(self._spec or self.processor.spec):
            raise SettingError(
                "The policy's weights know other categories or actions than its config does. Pass "
                "make_policy(..., init_from=RUN), or call load_policy before building the middleware."
            )
        self.use(processor)

    def fit_dataset(self, dataset: OfflineDataset) -> None:
        self.use(fit_processor(dataset, self._settings))

    def fit_sample(self, sample: Table | None, peers: Peers, keep_actions: bool = False) -> None:
        """Fit on the samples of all learners. With `keep_actions`, actions are scaled only on request."""
        if sample is not None:
            self._require_scalable(sample)
            if TUPLES in sample and self.statistics is not None:
                sample = first_steps(sample[TUPLES])
                keep_actions = True
        if peers.count > 1:
            sample = _pooled(sample or {}, peers)
        settings = self._settings
        if keep_actions and not settings.scale_actions:
            settings = settings.model_copy(update={"scale_actions": False})
        own = Processor() if sample is None else fit_on_table(sample, settings, self._spec)
        self.use(Processor.from_state(peers.from_rank(0, own.state())))

    def _require_scalable(self, sample: Table) -> None:
        is_tuples = TUPLES in sample
        if "obs" in sample and isinstance(sample.get("action"), np.ndarray):
            return
        if names := [name for name in self.requested if is_tuples or not name.startswith("reward")]:
            raise SettingError(
                f"offline.{names[0]} needs rows with columns named obs and action, and these "
                f"{'are tuples' if is_tuples else 'do not have both'}. Name the columns, "
                f"or scale the rows yourself and set offline.{names[0]}={_NEUTRAL[names[0]][0]}."
            )

    def check_actions(self, rows: Any) -> None:
        """A sample may have missed actions that the policy cannot give."""
        if self.processor.actions.discrete:
            if isinstance(self._action_count, int) and (highest := rows["action"].numpy().max()) >= self._action_count:
                raise DataError(f"The data has action {highest}. Raise policy.model.action_shape above it.")
        elif self._watches_range and self.processor.actions.shape is not None and isinstance(rows, dict):
            actions = self.processor.actions.encode(rows["action"].clone())
            if "return_to_go" in rows and "mask" in rows:  # windows are padded
                actions = actions[rows["mask"].bool()]
            if (furthest := float(actions.abs().max())) > _FURTHEST_ACTION:
                self._watches_range = False
                warn(
                    f"An action lies {furthest:.3g} times as far out as in the sample that scaling was fitted on, "
                    "and the policy cannot reach it. Scale the actions to [-1, 1] yourself."
                )

    def state(self) -> dict[str, Any] | None:
        return self.processor.state() if self.is_fitted else None

    def restore(self, state: dict[str, Any] | None) -> None:
        self.use(Processor.from_state(state) if state else Processor())
        self.is_fitted = state is not None


def knows_rows(processor: Processor) -> bool:
    """False for the processor of a run whose rows were never looked at, and so reached the policy as they were."""
    return processor.actions.shape is not None


def scales(processor: Processor) -> bool:
    return bool(processor.obs_scales) or processor.actions.is_scaled


def columns_to_fit(table: Table) -> Table:
    return {name: table[name] for name in ("obs", "action", MASK, "weight", "return_to_go") if name in table}


def _pooled(sample: Table, peers: Peers) -> Table | None:
    every = bytes_in(sample) // SAMPLE_BYTES + 1
    own = map_tree(lambda values: torch.tensor(values[::every]), columns_to_fit(sample))
    samples = [map_tree(np.asarray, each) for each in peers.from_all(own) if each]
    return joined(samples) if samples else None


def _labels(spec: Spec) -> tuple[Any, ...]:
    return spec.action.choices, spec.action.labels, [feature.categories for feature in spec.features if feature.is_text]
