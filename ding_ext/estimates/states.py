"""A log's observations and masks as a learned model holds them: standardised numbers, and codes for discrete values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_ext.spec.spec import Spec
from ding_ext.tree import Tree, leaves, map_tree

#: A number that takes no more values than this, each in ten rows or more on average, is predicted as one of them.
_MOST_LEVELS = 32
_SAMPLE = 2000


class State(NamedTuple):
    #: (B, numbers) and (B, discrete parts)
    numbers: Tensor
    codes: Tensor

    def take(self, rows: Tensor) -> State:
        return State(self.numbers[rows], self.codes[rows])


def flattened(obs: Tree, mask: Tensor | None) -> np.ndarray:
    parts = [*leaves(obs).values(), *([] if mask is None else [mask != 0])]
    wide = any(part.dtype in (torch.float64, torch.int64) for part in parts)
    return np.concatenate([part.reshape(len(part), -1).numpy() for part in parts], 1, dtype="f8" if wide else "f4")


class StateCoding:
    """A number with gaps keeps its last known value, and has a discrete part that says whether it is missing.

    The mask's flags come last.
    """

    def __init__(self, values: np.ndarray, like: Tree, schema: Spec) -> None:
        """`values` are flattened observations and masks, and `like` is a batch of the observations."""
        self._like, self._width = map_tree(lambda part: part[:0], like), values.shape[1]
        texts = {span.start for feature, span in schema.spans() if feature.categories}
        most = min(_MOST_LEVELS, max(len(values) // 10, 2))
        few = [
            place for place, column in enumerate(values[:_SAMPLE].T) if place in texts or len(np.unique(column)) <= most
        ]
        levels = {place: np.unique(values[:, place]) for place in few}
        self._levels = {place: found for place, found in levels.items() if place in texts or len(found) <= most}
        self._numbers = [place for place in range(self._width) if place not in self._levels]
        numbers = values[:, self._numbers]
        self._mean, std = np.nanmean(numbers, 0, np.float64), np.nanstd(numbers, 0, np.float64)
        self._std = np.where(std > 0, std, 1)
        #: The numbers that have gaps. Their flags are the first discrete parts.
        self.gaps = np.flatnonzero(np.isnan(numbers).any(0))
        #: The number of values of each discrete part.
        self.sizes = [2] * len(self.gaps) + [len(found) for found in self._levels.values()]
        # An amount with few values, such as seats left, is given in its order as well.
        order = [np.linspace(-1.5, 1.5, len(found)) * (place not in texts) for place, found in self._levels.items()]
        self.order = torch.tensor(np.concatenate([np.zeros(2 * len(self.gaps)), *order]), dtype=torch.float32)

    def encode(self, now: np.ndarray, following: np.ndarray, lengths: np.ndarray) -> tuple[State, State]:
        """Both sides of the transitions of episodes with these lengths."""
        first, second = self._encoded(now), self._encoded(following)
        rows, starts = torch.arange(len(now)), torch.from_numpy((lengths.cumsum() - lengths).repeat(lengths))
        for part, place in enumerate(self.gaps.tolist()):
            known = torch.where(first.codes[:, part] == 0, rows, starts).cummax(0).values
            first.numbers[:, place] = first.numbers[known, place]
            second.numbers[:, place] = second.numbers[:, place].where(
                second.codes[:, part] == 0, first.numbers[:, place]
            )
        return first, second

    def _encoded(self, values: np.ndarray) -> State:
        numbers = (values[:, self._numbers] - self._mean) / self._std
        codes = [found.searchsorted(values[:, place]).clip(max=len(found) - 1) for place, found in self._levels.items()]
        parts = np.column_stack([np.isnan(numbers[:, self.gaps]), *codes])
        return State(torch.tensor(np.nan_to_num(numbers), dtype=torch.float32), torch.tensor(parts, dtype=torch.int64))

    def decode(self, state: State) -> tuple[Tree, Tensor | None]:
        """Return observations as the log holds them, and the mask if it has one."""
        codes, values = state.codes.numpy(), np.empty((len(state.codes), self._width))
        numbers = state.numbers.numpy() * self._std + self._mean
        numbers[:, self.gaps] = np.where(codes[:, : len(self.gaps)], np.nan, numbers[:, self.gaps])
        values[:, self._numbers] = numbers
        for (place, found), own in zip(self._levels.items(), codes.T[len(self.gaps) :], strict=True):
            values[:, place] = found[own]
        rest = torch.from_numpy(values)

        def part(like: Tensor) -> Tensor:
            nonlocal rest
            size = like.shape[1:].numel()
            own, rest = rest[:, :size].reshape(-1, *like.shape[1:]), rest[:, size:]
            return (own if like.is_floating_point() else own.round()).to(like.dtype)

        return map_tree(part, self._like), rest != 0 if rest.shape[1] else None
