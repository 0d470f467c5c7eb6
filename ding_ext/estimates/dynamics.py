"""An ensemble of models of a log's environment, and a model of the policy that wrote the log.

Each member learns from its own resample of the rows. It gives a Gaussian for the change in each number, a softmax for
each discrete part given those before it, the mean reward, and the chance of a terminal state.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ding_ext.estimates.clone import Clone
from ding_ext.estimates.networks import Ensemble, bounded_log_std, fit
from ding_ext.estimates.states import State, StateCoding
from ding_ext.upload import send

MEMBERS, BATCH = 4, 512
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 4000
#: With more discrete parts than this, each is drawn on its own.
_MOST_IN_TURN = 64


@dataclass(frozen=True)
class Steps:
    state: State
    #: (N,) indices, or (N, A) with the log's range as [-1, 1].
    action: Tensor
    reward: Tensor
    following: State
    done: Tensor


@dataclass(frozen=True)
class Prediction:
    following: State
    #: (B,) each
    reward: Tensor
    ending: Tensor
    #: How far the members are apart, where 1 is as far as on one in a hundred of the log's own rows.
    disagreement: Tensor | None


class Dynamics:
    def __init__(self, coding: StateCoding, steps: Steps, actions: int, width: int, device: torch.device) -> None:
        """`actions` is the number of discrete ones, or 0. It draws from torch's global generator."""
        self._device, self._actions, self._count = device, actions, steps.state.numbers.shape[1]
        self._sizes, self._gaps = coding.sizes, send(torch.tensor(coding.gaps), device)
        self._bounds = [0, *itertools.accumulate(coding.sizes)]
        self._starts, self._order = (
            send(torch.tensor(self._bounds[:-1], dtype=torch.int64), device),
            send(coding.order, device),
        )
        part = torch.repeat_interleave(torch.tensor(coding.sizes, dtype=torch.int64))
        self._part, self._before = (
            send(part, device),
            send((part[:, None] < part) & (len(coding.sizes) <= _MOST_IN_TURN), device),
        )
        self._place = torch.arange(len(part), device=device) - self._starts[self._part]
        self._size = send(torch.tensor(coding.sizes, dtype=torch.int64)[part], device)
        going = steps.done == 0 if (steps.done == 0).sum() > 1 else slice(None)
        change = (steps.following.numbers - steps.state.numbers)[going]
        self._change, self._spread = send(change.mean(0), device), send(_spread(change), device)
        self._reward, self._reward_spread = float(steps.reward.mean()), float(_spread(steps.reward))
        self._rewards, self._ends = (float(steps.reward.min()), float(steps.reward.max())), bool(steps.done.any())
        low, high = (steps.following.numbers.amin(0), steps.following.numbers.amax(0))
        self._low, self._high = send(low - (high - low) / 10, device), send(high + (high - low) / 10, device)
        seen, levels = self._count + len(part) + len(coding.sizes), len(part)
        inputs = seen + (actions or steps.action.shape[1])
        self._network = Ensemble(MEMBERS, [inputs, width, width, width, 2 * self._count + 2 + 2 * levels], device)
        #: What each value of a discrete part adds to the logits of later parts.
        self._links = torch.zeros(MEMBERS, levels, levels, device=device)
        self._clone = Clone(seen, actions, steps.action, width, device)
        self._width = width
        self._usual = torch.ones((), device=device)

    def tensors(self) -> list[Tensor]:
        """All that fitting changes."""
        return [*self._parameters(), *self._clone.tensors(), self._usual]

    def _parameters(self) -> list[Tensor]:
        return [*self._network.weights, *self._network.biases, *([self._links] if len(self._sizes) > 1 else [])]

    @torch.no_grad()
    def fit(self, steps: Steps, updates: int, advance: Callable[[], None]) -> None:
        """It calls `advance` once for each of that many updates."""
        held, rows = self._split(steps)
        resamples = rows[torch.randint(len(rows), (MEMBERS, len(rows)))]
        data = Steps(*(_on(each, self._device) for each in vars(steps).values()))
        fit(
            self._parameters(),
            lambda: self._loss(data, self._drawn(resamples)),
            lambda: self._loss(data, held.expand(MEMBERS, -1), held_out=True),
            updates,
            advance,
        )
        self._clone.fit(
            lambda chosen: (self._seen(data.state.take(chosen)), data.action[chosen]),
            lambda: self._drawn(rows),
            held,
            clone_updates(updates),
            lambda: None,
        )
        outputs = self._network(self._inputs(data.state.take(held), data.action[held]))
        apart = self._apart(outputs, data.state.codes[held], data.following.codes[held])
        self._usual.copy_(apart.cpu().quantile(0.99).clamp(min=1e-6))

    @torch.no_grad()
    def fit_clone_by_return(self, steps: Steps, returns: Tensor, updates: int, advance: Callable[[], None]) -> None:
        """A second clone, which is also told each row's episode's standardised return."""
        state, action, returns = (_on(each, self._device) for each in (steps.state, steps.action, returns))
        held, rows = self._split(steps)

        def examples(chosen: Tensor) -> tuple[Tensor, Tensor]:
            return torch.cat([self._seen(state.take(chosen)), returns[chosen, None]], 1), action[chosen]

        self._clone_by_return = Clone(examples(held)[0].shape[1], self._actions, action, self._width, self._device)
        self._clone_by_return.fit(examples, lambda: self._drawn(rows), held, updates, advance)

    def _split(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """Rows to hold out, on the device, and rows to fit."""
        order = torch.randperm(len(steps.reward))
        count = min(max(int(_HELD_OUT_SHARE * len(order)), 1), _MOST_HELD_OUT)
        return send(order[:count], self._device), order[min(count, len(order) - 1) :]

    def _drawn(self, pool: Tensor) -> Tensor:
        count = pool.shape[-1]
        return send(pool[..., torch.randint(count, (min(BATCH, count),))], self._device)

    def step(self, state: State, action: Tensor, noise: torch.Generator, compare: bool) -> Prediction:
        """Row i follows member i % MEMBERS. To `compare` them, every member predicts every row."""
        state, rows = _on(state, self._device), torch.arange(len(action), device=self._device)
        inputs = self._inputs(state, send(action, self._device))
        if compare:
            own = (outputs := self._network(inputs))[rows % MEMBERS, rows]
        else:
            own = self._network(inputs.unflatten(0, (-1, MEMBERS)).transpose(0, 1)).transpose(0, 1).flatten(0, 1)
        change, log_std, reward, ending, logits = self._parts(own, state.codes)
        draw = send(torch.randn(change.shape, generator=noise), self._device)
        numbers = state.numbers + (change + log_std.exp() * draw) * self._spread + self._change
        gumbel = -(-send(torch.rand(logits.shape, generator=noise), self._device).log()).log()
        codes = torch.empty_like(state.codes)
        for part, (start, stop) in enumerate(itertools.pairwise(self._bounds)):
            codes[:, part] = (logits[:, start:stop] + gumbel[:, start:stop]).argmax(1)
            if len(self._sizes) <= _MOST_IN_TURN:
                logits = logits + self._links[rows % MEMBERS, start + codes[:, part]]  # only later parts read it
        numbers = numbers.clamp(self._low, self._high)
        known = codes[:, : len(self._gaps)] == 0
        numbers[:, self._gaps] = numbers[:, self._gaps].where(known, state.numbers[:, self._gaps])
        reward = (reward * self._reward_spread + self._reward).clamp(*self._rewards)
        apart = (self._apart(outputs, state.codes, codes) / self._usual).cpu() if compare else None
        return Prediction(State(numbers.cpu(), codes.cpu()), reward.cpu(), (ending.sigmoid() * self._ends).cpu(), apart)

    def behave(self, state: State, mask: Tensor | None, noise: torch.Generator, returns: Tensor | None) -> Tensor:
        """Draw what the log's own policy would do; with `returns`, in episodes that earned those."""
        seen = self._seen(_on(state, self._device))
        if returns is None:
            return self._clone.draw(seen, mask, noise)
        return self._clone_by_return.draw(torch.cat([seen, send(returns, self._device)[:, None]], 1), mask, noise)

    def _flags(self, codes: Tensor) -> Tensor:
        return codes.new_zeros(*codes.shape[:-1], self._bounds[-1], dtype=torch.float32).scatter_(
            -1, codes + self._starts, 1
        )

    def _seen(self, state: State) -> Tensor:
        return torch.cat([state.numbers, self._flags(state.codes), self._order[state.codes + self._starts]], -1)

    def _inputs(self, state: State, action: Tensor) -> Tensor:
        if self._actions:
            action = action.new_zeros(*action.shape, self._actions, dtype=torch.float32).scatter_(
                -1, action[..., None], 1
            )
        return torch.cat([self._seen(state), action], -1)

    def _parts(self, outputs: Tensor, codes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """A discrete value has a logit of its own, and one for the distance to it, as a count goes down by one."""
        sizes = [self._count, self._count, 2, self._bounds[-1], self._bounds[-1]]
        change, log_std, single, logits, by_distance = outputs.split(sizes, -1)
        distances = (self._place - codes[..., self._part]).remainder(self._size) + self._starts[self._part]
        logits = logits + 2 * by_distance.gather(-1, distances.expand_as(logits))
        return change, bounded_log_std(log_std), single[..., 0], single[..., 1], logits

    def _apart(self, outputs: Tensor, codes: Tensor, following: Tensor) -> Tensor:
        """`following` are the next state's codes, on which each discrete part's chances depend."""
        change, _, reward, ending, logits = self._parts(outputs, codes)
        means = torch.cat([change, reward[..., None], ending.sigmoid()[..., None] * self._ends], -1)
        chances = self._log_chances(logits + self._flags(following) @ (self._links * self._before)).exp()
        values = torch.cat([means, chances], -1)  # torch's own variance is several times slower along this axis
        return ((values - values.mean(0)).square_().sum(0).sum(1) / (MEMBERS - 1)).sqrt()

    def _log_chances(self, logits: Tensor) -> Tensor:
        """A softmax within each discrete part."""
        if not self._sizes:
            return logits
        shape, index = (*logits.shape[:-1], len(self._sizes)), self._part.expand_as(logits)
        logits = logits - logits.new_zeros(shape).scatter_reduce_(
            -1, index, logits.detach(), "amax", include_self=False
        ).gather(-1, index)
        return logits - logits.new_zeros(shape).scatter_add_(-1, index, logits.exp()).log().gather(-1, index)

    def _loss(self, data: Steps, rows: Tensor, held_out: bool = False) -> Tensor:
        state, following, done = data.state.take(rows), data.following.take(rows), data.done[rows]
        outputs = self._network(self._inputs(state, data.action[rows]))
        change, log_std, reward, ending, logits = self._parts(outputs, state.codes)
        error = (following.numbers - state.numbers - self._change) / self._spread - change
        # Weighing by the spread (Seitzer and others, 2022) keeps hard rows from being passed off as noise.
        losses = (
            error.square() if held_out else ((error / log_std.exp()).square() / 2 + log_std) * log_std.detach().exp()
        )
        if len(self._gaps):
            losses = losses * torch.ones_like(error).index_copy_(
                2, self._gaps, 1.0 - following.codes[..., : len(self._gaps)]
            )
        total = losses.sum(2)
        if self._sizes:
            flags = self._flags(following.codes)
            total = total - (self._log_chances(logits + flags @ (self._links * self._before)) * flags).sum(2)
        total = total * (1 - done) + ((data.reward[rows] - self._reward) / self._reward_spread - reward).square()
        if self._ends:
            total = total + functional.binary_cross_entropy_with_logits(ending, done, reduction="none")
        return total.mean()


def clone_updates(updates: int) -> int:
    """A clone's, beside that many for the models."""
    return updates // 3 + 1


def _on(values: Any, device: torch.device) -> Any:
    return State(*(send(each, device) for each in values)) if isinstance(values, State) else send(values, device)


def _spread(values: Tensor) -> Tensor:
    spread = values.std(0, correction=0) if values.numel() else values.sum(0)
    return spread.where(spread > 0, 1e-6)
