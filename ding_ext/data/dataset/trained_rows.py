"""Recognises the rows that trained a policy by their content."""

from dataclasses import dataclass

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset


@dataclass(frozen=True, eq=False)
class TrainedRows:
    checksums: frozenset[str]

    def fresh(self, dataset: OfflineDataset) -> np.ndarray:
        """(episodes,) whether each of the dataset's episodes has no row that trained the policy."""
        return np.full(len(dataset.episode_numbers), dataset.checksum() not in self.checksums)
