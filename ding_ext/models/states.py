"""A log's observations and masks as the models' states: standardised numbers, followed by codes for discrete parts."""

from collections.abc import Collection

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ding_ext.models.outliers import outlier_bounds
from ding_ext.tree import Tree, leaves, map_tree

#: A column with at most this many values, each in ten rows or more on average, is a discrete part.
_MOST_LEVELS = 32
_SAMPLE = 2000


def flattened(obs: Tree, mask: Tensor | None) -> np.ndarray:
    parts = [*leaves(obs).values(), *([] if mask is None else [mask != 0])]
    wide = any(part.dtype in (torch.float64, torch.int64) for part in parts)
    return np.concatenate([part.reshape(len(part), -1).numpy() for part in parts], 1, dtype="f8" if wide else "f4")


def unflattened(values: np.ndarray | Tensor, like: Tree) -> tuple[Tree, Tensor | None]:
    """The observations, in the shapes and types of the batch `like`, and the mask if there is one."""
    sizes = [part.shape[1:].numel() for part in leaves(like).values()]
    *parts, mask = torch.as_tensor(values).split([*sizes, values.shape[1] - sum(sizes)], 1)

    def restored(example: Tensor) -> Tensor:
        part = parts.pop(0).reshape(-1, *example.shape[1:])
        return (part if example.is_floating_point() else part.round()).to(example.dtype)

    return map_tree(restored, like), mask != 0 if mask.shape[1] else None


class StateCoding:
    """Between flattened observations and states.

    At a gap or an outlier, a number keeps its last ordinary value, so that neither sets a scale. Such a number also
    has a discrete part, whose code is 0 where it is ordinary, and otherwise says: very low, very high or missing.
    """

    def __init__(self, values: np.ndarray, categorical: Collection[int]) -> None:
        """`categorical` are the columns whose values have no order."""
        self._width = values.shape[1]
        most = min(_MOST_LEVELS, max(len(values) // 10, 2))
        #: For each number's column: its outlier bounds, and the values that stand for outliers beyond them.
        self._numbers = {
            column: (*outlier_bounds(cells), np.nanmin(cells), np.nanmax(cells))
            for column, cells in enumerate(values.T)
            if column not in categorical and any(len(np.unique(each)) > most for each in (cells[:_SAMPLE], cells))
        }
        columns = [*self._numbers, *(column for column in range(self._width) if column not in self._numbers)]
        levels = {column: np.unique(self._discrete(values, column)) for column in columns}
        #: For each discrete part's column, the value that each code stands for.
        self._levels = {column: each for column, each in levels.items() if not np.isneginf(each).all()}
        ordinary = self._ordinary(values)
        self._mean = np.nanmean(ordinary, 0, np.float64)
        std = np.nanstd(ordinary, 0, np.float64)
        self._std = np.where(std > 0, std, 1)
        #: The column of each number, and then of each discrete part.
        self.columns = [*self._numbers, *self._levels]
        self.numbers = len(self._numbers)
        #: The numbers that have gaps or outliers. Their discrete parts come first.
        self.irregular = [place for place, column in enumerate(self._numbers) if column in self._levels]
        #: For each discrete part, each value's rank if it is an amount, such as seats left, and otherwise 0.
        self.ranks = [
            torch.linspace(-1.5, 1.5, len(each)) * (column not in categorical and column not in self._numbers)
            for column, each in self._levels.items()
        ]

    def encode(self, now: np.ndarray, following: np.ndarray, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        """The states before and after each step of episodes with these lengths."""
        episodes = np.arange(len(lengths)).repeat(lengths)
        before, after = ((self._ordinary(each) - self._mean) / self._std for each in (now, following))
        before[:, self.irregular] = pd.DataFrame(before[:, self.irregular]).groupby(episodes).ffill().fillna(0)
        return self._with_codes(before, now), self._with_codes(np.where(np.isnan(after), before, after), following)

    def decode(self, state: Tensor) -> np.ndarray:
        numbers, codes = np.split(state.cpu().numpy(), [self.numbers], 1)
        values = np.empty((len(state), self._width))
        values[:, list(self._numbers)] = numbers * self._std + self._mean
        for (column, levels), own in zip(self._levels.items(), codes.T.astype(int), strict=True):
            values[:, column] = np.where(np.isneginf(levels[own]), values[:, column], levels[own])
        return values

    def decoder(self, dtype: torch.dtype) -> "StateDecoder":
        columns = [*self._numbers, *(column for column in self._levels if column not in self._numbers)]
        return StateDecoder(self._mean, self._std, list(self._levels.values()), self.irregular, columns, dtype)

    def _discrete(self, values: np.ndarray, column: int) -> np.ndarray:
        """The discrete part of a column. For a number, -inf stands for any ordinary value."""
        cells = values[:, column]
        if column not in self._numbers:
            return cells
        low, high, lowest, highest = self._numbers[column]
        return np.select([cells < low, cells > high, np.isnan(cells)], [lowest, highest, np.nan], -np.inf)

    def _ordinary(self, values: np.ndarray) -> np.ndarray:
        """The numbers, with NaN for outliers."""
        numbers = values[:, list(self._numbers)]
        for place, column in enumerate(self._numbers):
            numbers[~np.isneginf(self._discrete(values, column)), place] = np.nan
        return numbers

    def _with_codes(self, numbers: np.ndarray, values: np.ndarray) -> Tensor:
        codes = [levels.searchsorted(self._discrete(values, column)) for column, levels in self._levels.items()]
        return torch.tensor(np.column_stack([numbers, *codes]), dtype=torch.float32)


class StateDecoder(nn.Module):
    """As `StateCoding.decode`, on any device, and with gradients for the numbers."""

    def __init__(
        self,
        mean: np.ndarray,
        std: np.ndarray,
        levels: list[np.ndarray],
        irregular: list[int],
        columns: list[int],
        dtype: torch.dtype,
    ) -> None:
        """`columns` are those of the numbers, and then those of the discrete parts that belong to no number."""
        super().__init__()
        self.mean, self.std, self.levels = (
            nn.Buffer(torch.tensor(each, dtype=dtype)) for each in (mean, std, np.concatenate([[], *levels]))
        )
        self.starts, self.irregular, self.order = (
            nn.Buffer(torch.tensor(each, dtype=torch.int64))
            for each in (np.cumsum([0, *map(len, levels)])[:-1], irregular, np.argsort(columns))
        )

    def forward(self, state: Tensor) -> Tensor:
        numbers, codes = state.split([len(self.mean), len(self.starts)], 1)
        numbers = numbers * self.std + self.mean
        if not len(self.starts):
            return numbers
        unusual, levels = self.levels[codes.long() + self.starts].tensor_split([len(self.irregular)], 1)
        unusual = numbers.index_select(1, self.irregular).where(unusual.isneginf(), unusual)
        return torch.cat([numbers.index_copy(1, self.irregular, unusual), levels], 1).index_select(1, self.order)


class StateEncoder(nn.Module):
    """From states to a network's inputs. The values of all discrete parts lie side by side on one axis."""

    def __init__(self, coding: StateCoding) -> None:
        super().__init__()
        self.sizes = [len(each) for each in coding.ranks]
        self.outputs = coding.numbers + sum(self.sizes) + len(self.sizes)
        sizes = torch.tensor(self.sizes, dtype=torch.int64)
        #: (parts,) where each part's values start.
        self.starts = nn.Buffer(sizes.cumsum(0) - sizes)
        #: (values,) each: the part that a value belongs to, that part's size, and the value's rank.
        self.part = nn.Buffer(torch.repeat_interleave(sizes))
        self.size = nn.Buffer(sizes[self.part])
        self.rank = nn.Buffer(torch.cat([torch.zeros(0), *coding.ranks]))

    def forward(self, state: Tensor) -> Tensor:
        """Further numbers may be put in front of the state's own."""
        numbers, codes = self.split(state)
        return torch.cat([numbers, self.one_hot(codes), self.rank[codes + self.starts]], -1)

    def split(self, state: Tensor) -> tuple[Tensor, Tensor]:
        numbers, codes = state.split([state.shape[-1] - len(self.sizes), len(self.sizes)], -1)
        return numbers, codes.long()

    def one_hot(self, codes: Tensor) -> Tensor:
        return self.rank.new_zeros(*codes.shape[:-1], len(self.part)).scatter_(-1, codes + self.starts, 1)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Within each discrete part."""
        index = self.part.expand_as(logits)
        zeros = logits.new_zeros(*logits.shape[:-1], len(self.sizes))
        highest = zeros.scatter_reduce(-1, index, logits.detach(), "amax", include_self=False)
        logits = logits - highest.gather(-1, index)
        return logits - zeros.scatter_add(-1, index, logits.exp()).log().gather(-1, index)
