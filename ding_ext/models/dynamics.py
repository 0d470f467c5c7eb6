"""An ensemble of models of a log's environment."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ding_ext.models.behaviour import ActionKind
from ding_ext.models.fitting import Advance, fit_rows
from ding_ext.models.networks import bounded_log_std, ensemble
from ding_ext.models.rewards import RewardHead
from ding_ext.models.states import StateCoding, StateEncoder
from ding_ext.upload import send

MEMBERS = 4
#: With more discrete parts than this, they are drawn independently of each other.
_MOST_DEPENDENT_PARTS = 64


class Steps(NamedTuple):
    state: Tensor
    action: Tensor
    reward: Tensor
    next_state: Tensor
    done: Tensor


class Prediction(NamedTuple):
    next_state: Tensor
    #: (B,) each: the mean reward, and the probability of a terminal state.
    reward: Tensor
    termination: Tensor
    #: How far the members are apart, in units of the 99th percentile on the log's held-out rows.
    disagreement: Tensor | None


class Dynamics(nn.Module):
    """Each member predicts a Gaussian for the change in each number, a softmax for each discrete part given the parts
    before it, the mean reward, and the probability of a terminal state.
    """

    def __init__(self, coding: StateCoding, actions: ActionKind, rewards: RewardHead, steps: Steps, width: int) -> None:
        """`steps` set the scales."""
        super().__init__()
        self.encoder = StateEncoder(coding)
        self.actions = actions
        self.rewards = rewards
        self.irregular = nn.Buffer(torch.tensor(coding.irregular, dtype=torch.int64))
        self._terminates = bool(steps.done.any())

        before, after = steps.state[:, : coding.numbers], steps.next_state[:, : coding.numbers]
        change = (after - before)[steps.done == 0 if (steps.done == 0).sum() > 1 else slice(None)]
        self.change_mean = nn.Buffer(change.mean(0))
        self.change_std = nn.Buffer((change - self.change_mean).square().mean(0).sqrt().clamp(min=1e-6))
        low, high = after.aminmax(dim=0)
        self.low, self.high = nn.Buffer(low - (high - low) / 10), nn.Buffer(high + (high - low) / 10)
        self.usual_disagreement = nn.Buffer(torch.ones(()))

        part, parts = self.encoder.part, len(self.encoder.sizes)
        self._outputs = [coding.numbers, coding.numbers, self.rewards.outputs, 1, len(part), len(part)]
        inputs = self.encoder.outputs + actions.inputs
        self.network = ensemble(MEMBERS, [inputs, width, width, width, sum(self._outputs)])
        #: What each value of a discrete part adds to the logits of the later parts.
        self.links = nn.Parameter(torch.zeros(MEMBERS, len(part), len(part)), 1 < parts <= _MOST_DEPENDENT_PARTS)
        self.is_later = nn.Buffer(part[:, None] < part)

    def fit(self, steps: Steps, updates: int, advance: Advance) -> None:
        state, action, _, next_state, _ = fit_rows(self, steps, updates, advance, MEMBERS)
        with torch.no_grad():
            disagreement = self._disagreement(self(state, action), self.encoder.split(next_state)[1])
        self.usual_disagreement.copy_(disagreement.cpu().quantile(0.99).clamp(min=1e-6))

    def forward(self, state: Tensor, action: Tensor) -> list[Tensor]:
        """(members, B, ...) each: the standardised change, its log std, the reward head's outputs, the logit of
        termination, and the logits of the discrete values.
        """
        encoder = self.encoder
        outputs = self.network(torch.cat([encoder(state), self.actions.encode(action)], -1))
        change, log_std, reward, termination, logits, by_offset = outputs.split(self._outputs, -1)
        # A value also has a logit for its offset from the present one, so that "one less" is learned once for a count.
        present = (encoder.split(state)[1] + encoder.starts)[..., encoder.part]
        offsets = (torch.arange(len(encoder.part), device=state.device) - present).remainder(encoder.size)
        logits = logits + 2 * by_offset.gather(-1, (offsets + encoder.starts[encoder.part]).expand_as(logits))
        return [change, bounded_log_std(log_std), reward, termination[..., 0], logits]

    def loss(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor, done: Tensor) -> Tensor:
        change, log_std, predicted_reward, termination, logits = self(state, action)
        numbers, codes = self.encoder.split(next_state)
        error = (numbers - self.encoder.split(state)[0] - self.change_mean) / self.change_std - change
        if self.training:
            # Weighting by the std (Seitzer and others, 2022) keeps hard rows from being passed off as noise.
            losses = ((error / log_std.exp()).square() / 2 + log_std) * log_std.detach().exp()
        else:
            losses = error.square()
        total = (losses * self._is_ordinary(numbers, codes)).sum(2)
        if self.encoder.sizes:
            total = total - (self._log_probs(logits, codes) * self.encoder.one_hot(codes)).sum(2)
        ending = functional.binary_cross_entropy_with_logits(termination, done.expand_as(total), reduction="none")
        return total * (1 - done) + self.rewards.loss(predicted_reward, reward) + ending * self._terminates

    @torch.no_grad()
    def sample(self, state: Tensor, action: Tensor, noise: torch.Generator, compare: bool) -> Prediction:
        """Row i follows member i % MEMBERS. To `compare` the members, each of them predicts every row."""
        device = self.links.device
        state, action = send(state, device), send(action, device)
        rows = torch.arange(len(state), device=device)
        members = rows % MEMBERS
        if compare:
            outputs = self(state, action)
        else:
            outputs = self(*(each.unflatten(0, (-1, MEMBERS)).transpose(0, 1) for each in (state, action)))
        change, log_std, reward, termination, logits = (
            each[members, rows if compare else rows // MEMBERS] for each in outputs
        )

        before = self.encoder.split(state)[0]
        change = change + log_std.exp() * send(torch.randn(change.shape, generator=noise), device)
        numbers = (before + change * self.change_std + self.change_mean).clamp(self.low, self.high)
        codes = self._sample_codes(logits, members, noise)
        numbers = numbers.where(self._is_ordinary(numbers, codes) > 0, before)
        disagreement = (self._disagreement(outputs, codes) / self.usual_disagreement).cpu() if compare else None
        termination = termination.sigmoid() * self._terminates
        return Prediction(torch.cat([numbers, codes], 1), self.rewards(reward).cpu(), termination.cpu(), disagreement)

    def _sample_codes(self, logits: Tensor, members: Tensor, noise: torch.Generator) -> Tensor:
        """One part after another, by the Gumbel-max trick."""
        scores = logits - (-send(torch.rand(logits.shape, generator=noise), logits.device).log()).log()
        codes = members.new_empty(len(logits), len(self.encoder.sizes))
        start = 0
        for part, size in enumerate(self.encoder.sizes):
            codes[:, part] = scores[:, start : start + size].argmax(1)
            if self.links.requires_grad:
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

    def _disagreement(self, outputs: list[Tensor], next_codes: Tensor) -> Tensor:
        """(B,) the root of the summed variances of the members' predictions."""
        change, _, reward, termination, logits = outputs
        termination = termination.sigmoid()[..., None] * self._terminates
        probabilities = self._log_probs(logits, next_codes).exp()
        values = torch.cat([change, self.rewards.standardised(reward), termination, probabilities], -1)
        # torch's own variance is several times slower along this axis.
        return ((values - values.mean(0)).square_().sum(0).sum(1) / (MEMBERS - 1)).sqrt()
