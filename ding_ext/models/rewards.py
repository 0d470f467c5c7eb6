"""How a network predicts the mean reward."""

import torch
from torch import Tensor, nn

from ding_ext.models.outliers import outlier_bounds

#: Large rewards that come more often than this for each episode are the task's payouts, and not outliers.
_MOST_OUTLIERS = 0.1


class RewardHead(nn.Module):
    """Rewards fall into up to three groups: low outliers, ordinary rewards and high outliers.

    A network gives each group's probability, and its mean on that group's own scale. So outliers still count in the
    mean reward, as a rare jackpot must, but do not flatten the differences between ordinary rewards.
    """

    def __init__(self, rewards: Tensor, episodes: int) -> None:
        super().__init__()
        low, high = outlier_bounds(rewards.numpy())
        if ((rewards < low) | (rewards > high)).sum() > max(_MOST_OUTLIERS * episodes, 1):
            low, high = -torch.inf, torch.inf
        selections = rewards < low, (rewards >= low) & (rewards <= high), rewards > high
        groups = [rewards[rows].double() for rows in selections if rows.any()]
        self.outputs = 2 * len(groups)
        self.overall_std = float(rewards.double().std(correction=0)) or 1.0
        #: (groups,) each
        self.low, self.high, self.mean, self.std = (
            nn.Buffer(torch.tensor([float(statistic(each)) for each in groups]))
            for statistic in (torch.min, torch.max, torch.mean, lambda each: each.std(correction=0))
        )

    def forward(self, outputs: Tensor) -> Tensor:
        """The mean reward, in the log's unit."""
        values, logits = outputs.chunk(2, -1)
        values = values * self.std + self.mean
        return (logits.softmax(-1) * (values.clamp(self.low, self.high) if len(self.mean) > 1 else values)).sum(-1)

    def loss(self, outputs: Tensor, reward: Tensor) -> Tensor:
        values, logits = outputs.chunk(2, -1)
        targets = (reward[..., None] - self.mean) / self.std.where(self.std > 0, torch.inf)
        in_group = (reward[..., None] >= self.low) & (reward[..., None] <= self.high)
        loss = ((targets - values).where(in_group, 0).square() - logits.log_softmax(-1) * in_group).sum(-1)
        if len(self.mean) == 1:
            return loss
        # An outlier must weigh as much in the loss as it does in the return.
        error = ((logits.softmax(-1) * (values * self.std + self.mean)).sum(-1) - reward) / self.overall_std
        return loss + error.square()

    def standardised(self, outputs: Tensor) -> Tensor:
        """What the members of an ensemble are compared on: each group's value, weighted by its probability."""
        values, logits = outputs.chunk(2, -1)
        return values * logits.softmax(-1)
