"""DI-engine's own datasets, some of which normalise their observations as they load them."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from ding_ext.data.table import Table
from ding_ext.errors import DataError

#: DI-engine's sequence datasets give (timesteps, states, actions, returns to go, mask).
STATES, _ACTIONS = 1, 2
#: What HDF5Dataset and D4RLDataset have added to their `std`.
_EPSILON = 1e-3


class Statistics(NamedTuple):
    """The dataset holds `(obs - mean) / std`."""

    mean: torch.Tensor
    std: torch.Tensor

    def undo(self, rows: Any) -> Any:
        """The batch with raw observations."""
        keys = [name for name in ("obs", "next_obs") if name in rows] if isinstance(rows, dict) else [STATES]
        for key in keys:
            rows[key] = (rows[key] * self.std + self.mean).float()
        return rows


def statistics_of(data: Any) -> Statistics | None:
    """What DI-engine has normalised the data's observations with; None if it has not."""
    stock = sys.modules.get("ding.utils.data.dataset")  # whoever holds such a dataset has imported it
    if stock is None:
        return None
    if isinstance(data, DataLoader | Subset):
        return statistics_of(data.dataset)
    if isinstance(data, ConcatDataset) and any(map(statistics_of, data.datasets)):
        raise DataError("DI-engine has normalised each of these datasets by itself. Pass their files to load_dataset.")
    if isinstance(data, stock.D4RLTrajectoryDataset) and hasattr(data, "state_mean"):  # Atari's has none
        return Statistics(*map(torch.tensor, data.get_state_stats()))
    if isinstance(data, stock.HDF5Dataset):
        obs = data._data["obs"]
    elif isinstance(data, stock.D4RLDataset):
        obs = torch.stack([row["obs"] for row in data.data]).numpy()
    else:
        return None
    if not _is_normalised(obs, data.mean, data.std):
        return None
    return Statistics(torch.tensor(data.mean), torch.tensor(data.std))


def _is_normalised(obs: np.ndarray, mean: np.ndarray, std: np.ndarray) -> bool:
    """These datasets have statistics either way, and do not record whether `env.norm_obs` had them applied."""
    found = np.stack([obs.mean(0), obs.std(0)])
    if_raw = np.stack([mean, std - _EPSILON])
    if_normalised = np.stack([np.zeros_like(mean), (std - _EPSILON) / std])
    return bool(np.abs(found - if_normalised).sum() < np.abs(found - if_raw).sum())


def first_steps(sequences: Sequence[np.ndarray]) -> Table:
    return {"obs": sequences[STATES][:, 0], "action": sequences[_ACTIONS][:, 0]}
