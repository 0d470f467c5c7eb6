"""Fits the ensemble of a model-based algorithm to its training rows, once in a run."""

import math
from dataclasses import replace

import torch

from ding_ext.algorithms.acting import action_count
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.views import View
from ding_ext.data.order import derived_seed
from ding_ext.errors import DataError, SettingError
from ding_ext.models.ensemble import Ensemble, Saved
from ding_ext.models.fitting import Stages
from ding_ext.settings import lookup
from ding_ext.spec.processor import Processor
from ding_ext.training.randomness import seeded
from ding_ext.tree import leaves

_MOST_VALUES = 512
#: Sets this ensemble's seed apart from those of the learners, and of the models that estimate a policy's return.
_PURPOSE = 1 << 20


class EnsembleFit:
    """Every learner fits the same ensemble. Checkpoints keep it as `saved`, so that a resumed run fits none.

    Its weights are thus part of the checkpoint's format.
    """

    def __init__(
        self, algorithm: Algorithm, data: OfflineDataset | None, seed: int, earlier: "EnsembleFit | None"
    ) -> None:
        """`earlier` is that of the same trainer's last `task.run`."""
        name = adapter_of(algorithm).name
        if data is None:
            raise DataError(
                f"{name} learns a model of the whole log, which must be an OfflineDataset that is given to "
                "OfflineMemoryDataFetcher. It cannot learn from a stream, or from another kind of dataset."
            )
        if data.view.gamma is not None:
            raise SettingError(f"{name} models single steps. Leave out policy.nstep and offline.action_chunk.")
        self._algorithm, self._seed = algorithm, seed
        self.data = replace(data, view=View(frames=data.view.frames))
        parts = leaves(data.log.columns["obs"]).values()
        if (values := data.view.frames * sum(math.prod(part.shape[1:]) for part in parts)) > _MOST_VALUES:
            raise DataError(f"{name} models observations of up to {_MOST_VALUES} values, and these have {values:,}.")
        self._labels = action_count(algorithm) if data.log.columns["action"].dtype.kind != "f" else 0
        if not self._labels and data.log.columns["action"].dtype.kind != "f":
            raise SettingError(f"{name} takes one discrete action a step, and the log has several.")
        self._ensemble: Ensemble | None = None
        self.restored: Saved | None = None
        if earlier is not None and earlier.data.fingerprint() == self.data.fingerprint():
            self.restored = earlier.saved

    @property
    def saved(self) -> Saved | None:
        return self.restored if self._ensemble is None else self._ensemble.saved()

    def fitted(self, processor: Processor, stages: Stages) -> Ensemble:
        device = self._algorithm.device
        # It is fitted in float32, with its own random numbers, whatever surrounds the run.
        with seeded(derived_seed(self._seed, _PURPOSE), device), torch.autocast(device.type, enabled=False):
            updates = lookup(self._algorithm.cfg, "learn.ensemble_updates")
            self._ensemble = Ensemble(self.data, processor, self._labels, device, updates, stages, self.restored)
        return self._ensemble
