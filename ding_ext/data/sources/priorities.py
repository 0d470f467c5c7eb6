"""Proportional prioritised replay (Schaul et al., 2016), with no Python per row."""

import math
from typing import Any

import numpy as np

from ding_ext.errors import DataError, RunError, SettingError
from ding_ext.settings import whole_number

#: A node of the tree has 2 ** _BITS children. A wide tree takes few numpy calls, which cost more than their work.
_BITS = 4
_WIDTH = 1 << _BITS
_MOST_AT_TOP = 4096
#: A product with it is several times as quick as `cumsum`.
_RUNNING_SUMS = np.tri(_WIDTH)


class PrioritisedSampler:
    """Draws row i with probability P(i) in proportion to `(priority + epsilon) ** alpha`, with replacement.

    Its weight is `P(i) ** -beta`, divided by the largest in the batch. With `beta_steps`, beta rises in a line to 1
    over that many batches. Until a row is given a priority, it has the highest of the first `update`.
    """

    def __init__(
        self, alpha: float = 0.6, beta: float = 0.4, *, beta_steps: int | None = None, epsilon: float = 1e-6
    ) -> None:
        for name, value in (("alpha", alpha), ("beta", beta)):
            if not isinstance(value, int | float | np.floating) or not 0 <= value <= 1:
                raise SettingError(f"{name} must lie between 0 and 1, not {value!r}.")
        if not isinstance(epsilon, int | float | np.floating) or not 0 < epsilon < math.inf:
            raise SettingError(f"epsilon must be above 0, so that every row can be drawn, not {epsilon!r}.")
        self._alpha = float(alpha)
        self._epsilon = float(epsilon)
        self._first_beta = float(beta)
        self._beta_steps = math.inf if beta_steps is None else whole_number("beta_steps", beta_steps)
        self._batches = 0
        self._has_priorities = False
        self._tree: _SumTree | None = None

    @property
    def beta(self) -> float:
        """The exponent of the next batch's weights."""
        return self._first_beta + (1 - self._first_beta) * min(self._batches / self._beta_steps, 1)

    def sample(self, size: int, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` of `size` rows, and their importance weights."""
        if self._tree is None:
            self._tree = _SumTree(np.ones(size))
        if len(self._tree.values) != size:
            raise DataError(f"This sampler has priorities for {len(self._tree.values):,} rows, not {size:,}.")
        index = self._tree.draw(count, random)
        values = self._tree.values.take(index)
        weights = (values.min() / values) ** self.beta
        self._batches += 1
        return index, weights

    def update(self, index: Any, priority: Any) -> None:
        """Give those rows new priorities. The fetcher calls it after each update."""
        if self._tree is None:
            raise RunError("The sampler learns the number of rows from its first batch. Call update after that.")
        index = np.asarray(index)
        priority = np.asarray(priority, np.float64)
        size = len(self._tree.values)
        if index.ndim != 1 or index.shape != priority.shape or not 0 <= index.min() <= index.max() < size:
            raise DataError(f"update takes row numbers from 0 to {size - 1}, and one priority for each.")
        if not 0 <= priority.min() <= priority.max() < math.inf:
            worst = priority.max() if priority.min() >= 0 else priority.min()
            raise DataError(f"A priority must be finite and not negative, and one is {worst}.")
        values = (priority + self._epsilon) ** self._alpha
        if not self._has_priorities:  # so that the order of rows does not depend on the scale of the rewards
            self._tree = _SumTree(np.full(size, values.max()))
            self._has_priorities = True
        self._tree.set(index, values)

    def state_dict(self) -> dict[str, Any]:
        return {
            "settings": {"alpha": self._alpha, "epsilon": self._epsilon},
            "batches": self._batches,
            "has_priorities": self._has_priorities,
            "values": None if self._tree is None else self._tree.values.copy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, now in (("alpha", self._alpha), ("epsilon", self._epsilon)):
            if (then := state["settings"][name]) != now:
                raise RunError(f"Cannot resume with a change in the sampler's {name}: it was {then}, and is now {now}.")
        self._batches = state["batches"]
        self._has_priorities = state["has_priorities"]
        self._tree = None if state["values"] is None else _SumTree(state["values"])


class _SumTree:
    """A node is always summed afresh from its children. So nothing drifts, and the leaves alone fix every bit."""

    def __init__(self, values: np.ndarray) -> None:
        #: From the leaves up, each as (parents, _WIDTH) and padded with zeros.
        self._levels: list[np.ndarray] = []
        self._top = np.array(values, np.float64)
        while len(self._top) > _MOST_AT_TOP or not self._levels:
            self._levels.append(np.pad(self._top, (0, -len(self._top) % _WIDTH)).reshape(-1, _WIDTH))
            self._top = self._levels[-1].sum(1)
        self.values = self._levels[0].reshape(-1)[: len(values)]

    def set(self, nodes: np.ndarray, values: np.ndarray) -> None:
        for level in self._levels:
            level.put(nodes, values)
            nodes = nodes >> _BITS
            values = level.take(nodes, 0).sum(1)
        self._top.put(nodes, values)

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Choose nodes at the top, then a child of each, and so on, each in proportion to its sum."""
        at_top, *below = random.random((len(self._levels) + 1, count))
        ends = self._top.cumsum()
        nodes = ends.searchsorted(at_top * ends[-1], "right")
        for level, shares in zip(reversed(self._levels), below, strict=True):
            ends = _RUNNING_SUMS @ level.take(nodes, 0).T  # (_WIDTH, count)
            passed = ends <= shares * ends[-1]
            nodes = (nodes << _BITS) + passed.sum(0, np.uint8)
        return nodes
