"""Sources of training data. A source gathers a chunk of several batches at once, and later cuts it up."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import default_collate

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.errors import DataError
from ding_ext.protocols import MapStyleDataset
from ding_ext.tree import Tree, leaves, map_tree

#: Large enough to spread Python's cost over many batches, and small beside any dataset.
_CHUNK_BYTES = 2 << 20
_MOST_STEPS = 64
#: The share of a GPU's free memory that columns may take; the model and its activations need the rest.
_GPU_SHARE = 0.5


class Source(Protocol):
    size: int
    #: Batches in a chunk.
    steps: int
    #: Whether gathering is slow or blocks, and so belongs in a background thread.
    slow: bool

    def gather(self, rows: np.ndarray) -> Any: ...

    def settle(self, device: torch.device) -> bool:
        """Move to the device for good if there is room, and say whether there was."""

    def fingerprint(self) -> dict[str, str]: ...


class ColumnSource:
    """An OfflineDataset, through one gather a column."""

    def __init__(self, dataset: OfflineDataset, batch_size: int) -> None:
        self._dataset = self._on_host = dataset
        self.size = len(dataset)
        row_bytes = sum(values.nbytes for values in leaves(dataset[[0]]).values())
        self.slow = any(column.on_disk for column in leaves(dataset.log.columns["obs"]).values())
        chunk_bytes = min(_CHUNK_BYTES, max(self.size * row_bytes // 16, _CHUNK_BYTES // 4))
        self.steps = min(max(chunk_bytes // (row_bytes * batch_size), 1), _MOST_STEPS)

    def gather(self, rows: np.ndarray) -> Tree:
        return self._dataset.gather(rows)

    def settle(self, device: torch.device) -> bool:
        log = self._on_host.log
        if device.type == "cuda" and log.nbytes > _GPU_SHARE * torch.cuda.mem_get_info(device)[0]:
            return False
        self._dataset = replace(self._on_host, log=log.to(device))
        return True

    def fingerprint(self) -> dict[str, str]:
        return self._on_host.fingerprint()


class RowSource:
    """Any map-style dataset. Rows are read afresh at each draw, as they may be random."""

    slow = True
    steps = 1

    def __init__(self, dataset: MapStyleDataset) -> None:
        if isinstance(dataset, str | bytes | Mapping) or not all(
            hasattr(dataset, m) for m in ("__len__", "__getitem__")
        ):
            raise DataError(
                f"The dataset is a {type(dataset).__name__}. Pass an OfflineDataset, as load_dataset(path) returns, "
                "or any dataset with __len__ and __getitem__."
            )
        self._dataset, self.size = dataset, len(dataset)
        if not self.size:
            raise DataError("The dataset has no rows.")

    def gather(self, rows: np.ndarray) -> Any:
        try:
            drawn = [self._dataset[row] for row in rows.tolist()]
        except StopIteration as error:  # it would pass for the end of a loop
            raise DataError("The dataset raised StopIteration.") from error
        # DI-engine's collectors save treetensors as rows, which are not mappings.
        chunk = default_collate([row.json() if hasattr(row, "json") else row for row in drawn])
        return map_tree(_single_precision, chunk) if isinstance(chunk, Mapping) else chunk

    def settle(self, device: torch.device) -> bool:
        return False

    def fingerprint(self) -> dict[str, str]:
        return {"transitions": str(self.size)}


def _single_precision(values: Any) -> Any:
    return values.float() if isinstance(values, torch.Tensor) and values.dtype == torch.float64 else values


def cut_chunk(chunk: Any, steps: int) -> Iterable[Any]:
    """The batches of a chunk. They share no element, so a policy may change one in place.

    They are made one at a time, and by builtins alone: this is most of what a batch costs beyond its gather.
    """
    if steps == 1:
        return [chunk]
    if isinstance(chunk, Mapping):
        return map(dict, map(zip, repeat(list(chunk)), cut_chunk(tuple(chunk.values()), steps)))
    if isinstance(chunk, tuple | list):
        parts = zip(*(cut_chunk(part, steps) for part in chunk), strict=True)
        return parts if isinstance(chunk, tuple) else map(list, parts)
    # Unlike plain views these have version counters of their own: a change to one is not blamed on its neighbours.
    if chunk.is_cpu:  # through numpy it takes a third of the time
        return map(torch.from_numpy, chunk.numpy().reshape(steps, -1, *chunk.shape[1:]))
    return torch.unsafe_split(chunk, len(chunk) // steps)
