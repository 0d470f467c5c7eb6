"""An ensemble of models of a log's environment."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ding_ext.models.fitting import Advance, fit_rows
from ding_ext.models.history import History
from ding_ext.models.networks import LinearPart, bounded_log_std, ensemble
from ding_ext.models.outliers import LoggedRange
from ding_ext.models.rewards import RewardHead
from ding_ext.upload import send

MEMBERS = 4
#: With more discrete parts than this, they are drawn independently of each other.
_MOST_DEPENDENT_PARTS = 64
#: A number may stay exactly as it is if it does so on this share of the log's steps.
_STICKY = 0.3
_SAMPLE, _LINEAR_SAMPLE = 4000, 20_000


class Steps(NamedTuple):
    """`state` has its `History` in front, and `next_state` has none."""

    state: Tensor
    action: Tensor
    reward: Tensor
    next_state: Tensor
    done: Tensor

    def at(self, rows: Tensor) -> "Steps":
        return Steps(*(each[rows] for each in self))


class Prediction(NamedTuple):
    #: With its history in front.
    next_state: Tensor
    #: (B,) each: the mean reward, and the probability of a terminal state.
    reward: Tensor
    termination: Tensor
    #: How far the members are apart, in units of the 99th percentile on the log's rows.
    disagreement: Tensor | None
    #: (B, numbers + 1) whether each number, and the reward, lies beyond the range that the log has seen.
    beyond: Tensor


class Outputs(NamedTuple):
    """(members, B, ...) each."""

    #: For each number: its standardised change, the log std of that, and the logit of its staying exactly as it is.
    change: Tensor
    log_std: Tensor
    stays: Tensor
    #: What the reward head reads, the logit of termination, and the logits of the discrete values.
    reward: Tensor
    termination: Tensor
    logits: Tensor


class Draw(NamedTuple):
    """One step of the models, before anything is kept to the logged range."""

    #: The members' outputs, and of those each row's own.
    outputs: Outputs
    own: Outputs
    #: (B, ...) each. The next state is its numbers and its codes.
    change: Tensor
    numbers: Tensor
    codes: Tensor
    reward: Tensor
    termination: Tensor


class Dynamics(nn.Module):
    """Each member predicts a Gaussian for the change in each number, a softmax for each discrete part given the parts
    before it, the mean reward, and the probability of a terminal state. For a number that often stays exactly as it
    is, as a set point does, it also predicts the chance of that.
    """

    def __init__(self, history: History, rewards: RewardHead, irregular: list[int], steps: Steps, width: int) -> None:
        """`steps` set the scales. The `irregular` numbers have gaps or outliers."""
        super().__init__()
        self.history, self.encoder, self.actions, self.rewards = history, history.encoder, history.actions, rewards
        self.irregular = nn.Buffer(torch.tensor(irregular, dtype=torch.int64))
        self._terminates = bool(steps.done.any())

        before, after = self._numbers(steps.state), self.encoder.split(steps.next_state)[0]
        change = (after - before)[steps.done == 0 if (steps.done == 0).sum() > 1 else slice(None)]
        self.sticky = nn.Buffer(((change == 0).float().mean(0) > _STICKY).float())
        self._has_sticky = bool(self.sticky.any())
        moves = 1 - self.sticky * (change == 0)
        self.change_mean = nn.Buffer((change * moves).sum(0) / moves.sum(0).clamp(min=1))
        variance = ((change - self.change_mean).square() * moves).sum(0) / moves.sum(0).clamp(min=1)
        self.change_std = nn.Buffer(variance.sqrt().clamp(min=1e-6))
        self.range = LoggedRange(torch.cat([before, after]))
        self.reward_range = LoggedRange(steps.reward[:, None])
        self.usual_disagreement = nn.Buffer(torch.ones(()))

        part, parts, numbers = self.encoder.part, len(self.encoder.sizes), after.shape[1]
        self._outputs = [numbers, numbers, numbers, self.rewards.outputs, 1, len(part), 2 * len(part)]
        inputs = history.size + self.encoder.outputs + self.actions.inputs
        self.network = ensemble(MEMBERS, [inputs, width, width, width, sum(self._outputs)])
        self.linear = LinearPart(MEMBERS, inputs, numbers)
        #: What each value of a discrete part adds to the logits of the later parts.
        self.links = nn.Parameter(torch.zeros(MEMBERS, len(part), len(part)), 1 < parts <= _MOST_DEPENDENT_PARTS)
        self._no_offset = nn.Buffer(2 * self.encoder.starts[part] + self.encoder.size)
        self._is_linked = self.links.requires_grad
        self.is_later = nn.Buffer(part[:, None] < part)

    def fit(self, steps: Steps, weights: Tensor, folds: Tensor, updates: int, advance: Advance) -> None:
        """Member k never sees the rows of fold k."""
        rows = torch.randperm(len(folds))
        rows = rows[steps.done[rows] == 0][:_LINEAR_SAMPLE]
        if len(self.sticky) and len(rows) > 2 * MEMBERS:
            state, action, _, after, _ = (send(each, self.links.device) for each in steps.at(rows))
            change = (self.encoder.split(after)[0] - self._numbers(state) - self.change_mean) / self.change_std
            seen = weights[rows] * (folds[rows] != torch.arange(MEMBERS)[:, None])
            self.linear.fit(self._inputs(state, action).cpu(), (change * (1 - self.sticky)).cpu(), seen)
            self.linear.left.clamp_(min=self.sticky)
        fit_rows(self, steps, updates, advance, weights, folds, type(self).noise_share)
        sample = [send(each, self.links.device) for each in steps.at(torch.randperm(len(folds))[:_SAMPLE])]
        with torch.no_grad():
            disagreement = self._disagreement(self(*sample[:2]), self.encoder.split(sample[3])[1])
        self.usual_disagreement.copy_(disagreement.cpu().quantile(0.99).clamp(min=1e-6))

    def forward(self, state: Tensor, action: Tensor) -> Outputs:
        encoder, inputs = self.encoder, self._inputs(state, action)
        change, log_std, stays, reward, termination, logits, by_offset = self.network(inputs).split(self._outputs, -1)
        if encoder.sizes:
            # A value also has a logit for its offset from the present one, so a count's "one less" is learned once.
            present = (encoder.split(state)[1] + encoder.starts)[..., encoder.part]
            places = torch.arange(len(encoder.part), device=state.device) - present + self._no_offset
            logits = logits + 2 * by_offset.gather(-1, places.expand_as(logits))
        change = change + self.linear(inputs) / self.linear.left
        return Outputs(change, bounded_log_std(log_std), stays, reward, termination[..., 0], logits)

    def loss(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor, done: Tensor) -> Tensor:
        found = self(state, action)
        numbers, codes = self.encoder.split(next_state)
        change = numbers - self._numbers(state)
        error = (change - self.change_mean) / self._unit - found.change
        if self.training:
            # Weighting by the std (Seitzer and others, 2022) keeps hard rows from being passed off as noise.
            std = found.log_std.exp()
            losses = ((error / std).square() / 2 + found.log_std) * std.detach()
        else:
            losses = error.square()
        if self._has_sticky:
            stays = self.sticky * (change == 0)
            losses = losses * (1 - stays) + self.sticky * _cross_entropy(found.stays, stays)
        total = (losses * self._is_ordinary(numbers, codes) if len(self.irregular) else losses).sum(2)
        if self.encoder.sizes:
            total = total - (self._log_probs(found.logits, codes) * self.encoder.one_hot(codes)).sum(2)
        total = total * (1 - done) + self.rewards.loss(found.reward, reward)
        return total + _cross_entropy(found.termination, done) if self._terminates else total

    def sample(self, state: Tensor, action: Tensor, noise: torch.Generator, compare: bool) -> Prediction:
        """Row i follows member i % MEMBERS. To `compare` the members, each of them predicts every row.

        Gradients pass through the numbers, the reward, the termination and the disagreement.
        """
        device = self.links.device
        state, action = send(state, device), send(action, device)
        outputs, _, _, numbers, codes, reward, termination = self._drawn(state, action, noise, compare)
        numbers, reward = self.range.bounded(numbers), self.reward_range.bounded(reward[:, None])
        return Prediction(
            self.history.advanced(state, action, torch.cat([numbers, codes], 1)),
            reward[:, 0].cpu(),
            termination.cpu(),
            (self._disagreement(outputs, codes) / self.usual_disagreement).cpu() if compare else None,
            torch.cat([self.range.beyond(numbers), self.reward_range.beyond(reward)], 1).cpu(),
        )

    @torch.no_grad()
    def errors(self, steps: Steps) -> Tensor:
        """(N, outputs) of the mean predictions, in units of each output's spread. Row i goes to member i % MEMBERS."""
        state, action, reward, next_state, done = (
            send(each, self.links.device).unflatten(0, (-1, MEMBERS)).transpose(0, 1) for each in steps
        )
        found, (numbers, codes) = self(state, action), self.encoder.split(next_state)
        change = (found.change * self._unit + self.change_mean) * (1 - self.sticky * found.stays.sigmoid())
        errors = (numbers - self._numbers(state) - change) / self.change_std * self._is_ordinary(numbers, codes)
        values = 2 * (self.encoder.one_hot(codes) - self._log_probs(found.logits, codes).exp())
        errors = torch.cat([errors, values], -1) * (1 - done[..., None])
        reward = (reward - self.rewards(found.reward)) / self.rewards.overall_std
        ending = (done - found.termination.sigmoid() * self._terminates) / done.std().clamp(min=1e-3)
        return torch.cat([errors, reward[..., None], ending[..., None]], -1).transpose(0, 1).flatten(0, 1).cpu()

    def noise_share(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor, done: Tensor) -> float:
        """The share of the variance that the networks leave, of what the linear part leaves of the numbers."""
        numbers, codes = self.encoder.split(next_state)
        errors = (numbers - self._numbers(state) - self.change_mean) / self._unit - self(state, action).change
        counted = self._is_ordinary(numbers, codes) * (1 - done[..., None]) * (1 - self.sticky)
        return float((errors.square() * counted).sum() / counted.sum()) if counted.any() else 1.0

    def _inputs(self, state: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self.encoder(state), self.actions.encode(action)], -1)

    @property
    def _unit(self) -> Tensor:
        """Of each number's predicted change: the spread of what the linear part leaves."""
        return self.change_std * self.linear.left

    def _numbers(self, state: Tensor) -> Tensor:
        return self.encoder.split(state)[0][..., self.history.size :]

    def _predicted(self, state: Tensor, action: Tensor, compare: bool) -> tuple[Outputs, Outputs]:
        """The members' outputs, and of those each row's own: (B, ...) each."""
        if compare:
            outputs, rows = self(state, action), torch.arange(len(state), device=state.device)
            return outputs, Outputs(*(each[rows % MEMBERS, rows] for each in outputs))
        outputs = self(*(each.unflatten(0, (-1, MEMBERS)).transpose(0, 1) for each in (state, action)))
        return outputs, Outputs(*(each.transpose(0, 1).flatten(0, 1) for each in outputs))

    def _drawn(self, state: Tensor, action: Tensor, noise: torch.Generator | None, compare: bool) -> Draw:
        outputs, own = self._predicted(state, action, compare)
        before = self._numbers(state)
        change = own.change + own.log_std.exp() * _random(torch.randn, own.change, noise)
        change = change * self._unit + self.change_mean
        if self._has_sticky:
            change = change * (_random(torch.rand, change, noise) >= self.sticky * own.stays.sigmoid())
        numbers, codes = before + change, self._sample_codes(own.logits.detach(), noise)
        if len(self.irregular):
            numbers = numbers.where(self._is_ordinary(before, codes) > 0, before)
        reward = self.rewards(own.reward)
        termination = own.termination.sigmoid() if self._terminates else torch.zeros_like(reward)
        return Draw(outputs, own, change, numbers, codes, reward, termination)

    def _sample_codes(self, logits: Tensor, noise: torch.Generator | None) -> Tensor:
        """One part after another, by the Gumbel-max trick."""
        scores = logits - (-_random(torch.rand, logits, noise).log()).log()
        members = torch.arange(len(logits), device=logits.device) % MEMBERS
        codes = members.new_empty(len(logits), len(self.encoder.sizes))
        start = 0
        for part, size in enumerate(self.encoder.sizes):
            codes[:, part] = scores[:, start : start + size].argmax(1)
            if self._is_linked:
                scores += self.links[members, start + codes[:, part]]  # only the later parts read it
            start += size
        return codes

    def _is_ordinary(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """For each number, 0 where the codes say that it is a gap or an outlier, and 1 elsewhere."""
        flags = (codes[..., : len(self.irregular)] == 0).float()
        return torch.ones_like(numbers).index_copy_(-1, self.irregular, flags)

    def _log_probs(self, logits: Tensor, codes: Tensor) -> Tensor:
        """Of each discrete value, given the `codes` of the parts before it."""
        return self.encoder.log_softmax(logits + self.encoder.one_hot(codes) @ (self.links * self.is_later))

    def _disagreement(self, outputs: Outputs, next_codes: Tensor) -> Tensor:
        """(B,) the root of the summed variances of the members' predictions."""
        change = outputs.change * (1 - self.sticky * outputs.stays.sigmoid()) if self._has_sticky else outputs.change
        values = [change, self.rewards.standardised(outputs.reward)]
        values.append(outputs.termination.sigmoid()[..., None] * self._terminates)
        if self.encoder.sizes:
            values.append(self._log_probs(outputs.logits, next_codes).exp())
        joined = torch.cat(values, -1)
        # torch's own variance is several times slower along this axis.
        return ((joined - joined.mean(0)).square().sum(0).sum(1) / (MEMBERS - 1) + 1e-12).sqrt()


def _random(draw: Callable[..., Tensor], like: Tensor, noise: torch.Generator | None) -> Tensor:
    """With no generator of the CPU's, the device's own global one draws."""
    return send(draw(like.shape, generator=noise, device=like.device if noise is None else "cpu"), like.device)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets.expand_as(logits), reduction="none")
