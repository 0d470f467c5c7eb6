"""A ring buffer of the newest steps. Episodes may be interleaved, so each step links to its neighbours."""

import numpy as np
import torch

from ding_ext.data.dataset.views import PLAIN, Batch, ViewSpec
from ding_ext.data.episodes.columns import Stored
from ding_ext.data.episodes.log import Log
from ding_ext.data.formats import journal
from ding_ext.data.order import draws
from ding_ext.spec import images
from ding_ext.tree import map_tree

_DEFAULT_STEPS, _DEFAULT_BYTES = 1_000_000, 2 << 30
_NONE = -1


class ReplayBuffer:
    """Its batches depend only on the steps that it holds, and not on how they were grouped when added."""

    def __init__(self, capacity: int | None, most_steps: int | None, wanted: ViewSpec, gamma: float) -> None:
        self._capacity = capacity
        self._most_steps = most_steps
        self._wanted = wanted
        spec = wanted.spec
        #: Centred rewards were fitted to a log with no terminal state. One that comes now earns the shift for ever.
        self._after_terminal = 0.0
        if spec is not None and spec.objective.shift and not spec.objective.bandit and gamma < 1:
            self._after_terminal = spec.objective.shift * gamma / (1 - gamma)
        self._records: np.ndarray | None = None
        #: The number of steps that it has been given. Step n lies at n % capacity.
        self.added = 0
        #: For each unfinished episode, the number and the timestep of its newest step.
        self._open: dict[int, tuple[int, int]] = {}

    def add(self, records: np.ndarray) -> None:
        if self._records is None:
            capacity = self._capacity or max(min(_DEFAULT_STEPS, _DEFAULT_BYTES // records.itemsize), 1)
            self._records = np.empty(min(capacity, self._most_steps or capacity), records.dtype)
            self._before, self._after = np.empty((2, len(self._records)), np.int64)
        size = len(self._records)
        ends = records["terminated"] | records["truncated"]
        for episode, timestep, ended in zip(
            records["episode"].tolist(), records["timestep"].tolist(), ends, strict=True
        ):
            before, earlier = self._open.pop(episode, (_NONE, 0))
            before = before if earlier == timestep - 1 and before > self.added - size else _NONE
            self._before[self.added % size], self._after[self.added % size] = before, _NONE
            if before != _NONE:
                self._after[before % size] = self.added
            if not ended:
                self._open[episode] = self.added, timestep
            self.added += 1
        kept = records[-size:]
        self._records[np.arange(self.added - len(kept), self.added) % size] = kept

    def draw(self, count: int, seed: int, number: int) -> Batch:
        """Rows as a dataset with the config's views gives them."""
        assert self._records is not None
        view, size = self._wanted.view, len(self._records)
        oldest = max(self.added - size, 0)
        steps = [oldest + draws(count, self.added - oldest, seed, number)]
        if view == PLAIN:
            return map_tree(torch.from_numpy, self._columns(steps[0]))
        for _ in range(view.lookback):
            steps.insert(0, np.where(steps[0] >= oldest, self._before[steps[0] % size], _NONE))
        for _ in range(view.n_step - 1 + view.next_action * (view.n_step if view.chunks else 1)):
            steps.append(np.where(steps[-1] >= oldest, self._after[steps[-1] % size], _NONE))
        # Each row and its neighbours make a short episode of their own.
        around = np.stack(steps, 1)
        held = around >= oldest
        columns = self._columns(around[held])
        starts = np.append(0, held.sum(1).cumsum())
        log = Log(map_tree(Stored, columns), starts, np.diff(starts), columns["done"][starts[1:] - 1])
        return view.gather(log, starts[:-1] + held[:, : view.lookback].sum(1))

    def _columns(self, steps: np.ndarray) -> Batch:
        assert self._records is not None
        wanted = self._wanted
        columns = journal.columns_of(self._records.take(steps % len(self._records)))
        for name in ("obs", "next_obs") if wanted.image_size else ():
            columns[name] = map_tree(lambda part: images.within(part, wanted.image_size or 0), columns[name])
        reward = columns["reward"] * np.float32(wanted.reward_scale) + np.float32(wanted.reward_shift)
        return {**columns, "reward": reward + np.float32(self._after_terminal) * columns["done"]}
