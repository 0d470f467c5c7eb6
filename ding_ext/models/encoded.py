"""A log as the models learn from it."""

import copy
from functools import cached_property

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.log import rows_of
from ding_ext.data.order import permutation
from ding_ext.models.behaviour import action_kind
from ding_ext.models.clocks import Clock
from ding_ext.models.dynamics import MEMBERS, Steps
from ding_ext.models.history import History
from ding_ext.models.rewards import RewardHead
from ding_ext.models.states import StateCoding, StateEncoder, flattened, unflattened
from ding_ext.spec.inputs import Observation
from ding_ext.spec.objective import LIMITED
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK, NEXT_MASK
from ding_ext.tree import map_tree

#: A sample of the log has at most this many rows, and this many values in their states and actions.
_SAMPLE_ROWS, _SAMPLE_VALUES = 30_000, 8_000_000
_FEW_ROWS = 5


class EncodedLog:
    def __init__(self, data: OfflineDataset, processor: Processor, labels: int) -> None:
        """`data` is in the codes of `processor`, and has that many discrete actions, or 0."""
        batch = data[:]
        self.data, self._processor = data, processor
        self._like = map_tree(lambda part: part[:0], batch["obs"])
        mask, next_mask = (batch[name] if processor.spec.has_mask_column else None for name in (MASK, NEXT_MASK))
        done = batch["done"].numpy()
        now = flattened(batch["obs"], mask)
        following = np.where(done[:, None], now, flattened(batch["next_obs"], next_mask))
        categorical, names = set(), []
        for feature, span in processor.spec.spans():
            names += [f"{feature.name}[{place}]" for place in range(feature.size)] if feature.shape else [feature.name]
            if feature.categories or not feature.standardised:
                categorical.add(span.start)
                now[:, span], following[:, span] = feature.coarse(now[:, span]), feature.coarse(following[:, span])
        self.coding = StateCoding(np.concatenate([now, following[~done]]), categorical)
        names += [f"obs[{place}]" for place in range(len(names), now.shape[1])]
        #: What the log calls each part of a state, and the reward.
        self.names = [*(names[column] for column in self.coding.columns), processor.spec.objective.name]

        lengths = data.episode_lengths
        state, next_state = self.coding.encode(now, following, lengths)
        action = batch["action"] if labels else batch["action"].reshape(len(now), -1)
        self.actions = action_kind(processor.actions, action, labels)
        self.rewards = RewardHead(batch["reward"], len(lengths))
        #: With no history in front of the states.
        self.steps = Steps(state, action, batch["reward"], next_state, batch["done"].float())
        #: (N, limits) the columns that have a limit, and (limits,) whether each has only zeros.
        self.limited = batch.get(LIMITED, state[:, :0])
        self.is_blank = ~self.limited.any(0)
        #: (2, discrete parts) the lowest and the highest code of each amount from which more than a few rows go on.
        codes = (state if done.all() else state[~done])[:, self.coding.numbers :].sort(0).values
        few = min(_FEW_ROWS, len(codes) // 20)
        is_amount = torch.tensor([len(each) > 2 and bool(each.any()) for each in self.coding.ranks], dtype=torch.bool)
        self.usual_codes = codes[[few, -1 - few]].where(is_amount, torch.tensor([[-torch.inf], [torch.inf]]))
        self.terminates = bool(done.any())
        #: (episodes,) each: the first row, and the undiscounted return.
        self.starts = lengths.cumsum() - lengths
        self.returns = np.add.reduceat(batch["reward"].double().numpy(), self.starts)
        #: (N,) each: a row's episode, its place in that, its weight, and the ensemble member that never sees it.
        self.episodes = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int64))
        self.timesteps = torch.arange(len(now)) - torch.tensor(self.starts)[self.episodes]
        self.weights = torch.tensor(data.row_weights / data.row_weights.mean(), dtype=torch.float32)
        self.folds = torch.arange(len(now)) * MEMBERS // len(now)
        if len(lengths) >= 2 * MEMBERS:
            self.folds = torch.tensor(permutation(len(lengths), 0, "folds").astype(np.int64))[self.episodes] % MEMBERS
        #: The mean reward in the log's worst and best episodes. Where episodes can terminate, a step may earn nothing.
        ends = np.append(np.quantile(self.returns / lengths, [0.01, 0.99]), [0] * self.terminates)
        self.worst_reward, self.best_reward = float(ends.min()), float(ends.max())

    @property
    def reward_span(self) -> float:
        """Where episodes can terminate, a step may also earn nothing."""
        return max(float(self.steps.reward.max()), self.best_reward) - min(
            float(self.steps.reward.min()), self.worst_reward
        )

    @property
    def width(self) -> int:
        """The inputs of a network that reads a state and an action."""
        return self.coding.numbers + sum(len(each) + 1 for each in self.coding.ranks) + self.actions.inputs

    @cached_property
    def clocks(self) -> list[Clock]:
        """The age, and the date if episodes begin at different ones. The stretches of an endless log have neither."""
        log, numbers = self.data.log, self.data.episode_numbers
        if log.stretch:
            return []
        times = [self.timesteps.numpy() + log.first_steps[numbers][self.episodes]]
        if (dates := log.numbers if log.times is None else log.times) is not None:
            dates = dates[self.data.log_rows(np.arange(len(self.data)))]
            dates = dates.clip(*np.quantile(dates, [0.001, 0.999], method="nearest"))  # a year may be mistyped
            times += [dates] if np.ptp(dates[self.starts]) > 0 else []
        goes_on, rows = np.roll(self.timesteps.numpy(), -1) > 0, self.sample()
        actions = self.actions.encode(self.steps.action[rows])
        return [Clock(each, goes_on, rows, actions) for each in times if np.ptp(each) > 0]

    def history(self, length: int, *clocks: int) -> History:
        """With the `clocks` at those places. It shares no module with the log, so it may move to another device."""
        times, some = self.data.episode_times, self.steps.at(self.sample())
        timed = bool(times is not None and np.ptp(times) > 0)
        actions, chosen = copy.deepcopy((self.actions, [self.clocks[place] for place in clocks]))
        return History(StateEncoder(self.coding), actions, some.state, some.next_state, timed, length, chosen)

    def with_history(self, history: History) -> Steps:
        state, action, _, next_state, _ = self.steps
        parts = []
        if history.timed:
            ranks = rankdata(self.data.episode_times) / (len(self.starts) + 1)
            parts.append(torch.tensor(3 * ranks - 1.5, dtype=torch.float32)[self.episodes, None])
        parts += [clock(clock.logged) for clock in history.clocks]
        if history.length:
            parts.append(history.earlier(history.step(state, action, next_state), self.timesteps, history.length))
        return self.steps._replace(state=torch.cat([*parts, state], 1))

    def sample(self, among: np.ndarray | None = None) -> Tensor:
        """The rows of some whole episodes, of those that are flagged."""
        episodes = permutation(len(self.starts), 0, "sample")
        episodes = episodes if among is None else episodes[among[episodes]]
        lengths = self.data.episode_lengths[episodes]
        count = max(int((lengths.cumsum() <= min(_SAMPLE_ROWS, _SAMPLE_VALUES // self.width)).sum()), 1)
        return torch.tensor(rows_of(self.starts[episodes[:count]], lengths[:count]), dtype=torch.int64)

    def by_fold(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """These rows, padded, so that the one at place i is in fold i % MEMBERS; and the place of each."""
        flags = self.folds[rows, None] == torch.arange(MEMBERS)
        places = ((flags.cumsum(0) - 1) * MEMBERS + torch.arange(MEMBERS))[flags]
        return rows.new_zeros(int(flags.sum(0).max()) * MEMBERS).index_put_((places,), rows), places

    def observation(self, state: Tensor) -> Observation:
        """`state` may have a history in front."""
        size = self.steps.state.shape[1]
        obs, mask = unflattened(self.coding.decode(state[:, state.shape[1] - size :]), self._like)
        mask = self._processor.mask_in(obs) if mask is None else mask
        # A predicted mask may allow nothing, and then allows everything.
        return Observation(obs, None if mask is None else mask | ~mask.any(1, keepdim=True))
