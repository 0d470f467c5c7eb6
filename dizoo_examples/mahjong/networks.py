"""The two networks. They need torch alone, so that the stream's workers need not import DI-engine."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dizoo_examples.mahjong.replay import ACTIONS, KAN, TILES

#: Each way that a game can end, as the rank of each seat.
ORDERINGS = list(itertools.permutations(range(4)))


class RankNetwork(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.memory = nn.GRU(7, width, num_layers=2, batch_first=True)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, len(ORDERINGS)))

    def forward(self, features: Tensor) -> Tensor:
        """(B, rounds, 24) logits, each from the rounds up to its own."""
        centre, spread = features.new_tensor([4, 0, 0, *[2.5] * 4]), features.new_tensor([4, 4, 4, *[1] * 4])
        return self.head(self.memory((features - centre) / spread)[0])

    @classmethod
    def load(cls, run: Path) -> RankNetwork:
        network = cls()
        network.load_state_dict(torch.load(run / "ckpt/final.pth.tar", weights_only=True)["model"])
        return network

    @torch.no_grad()
    def chances(self, features: np.ndarray) -> np.ndarray:
        """The `rank_predictor` of `read_log`."""
        return np.einsum("ko,opr->kpr", self(torch.tensor(features)[None])[0].softmax(1).numpy(), np.eye(4)[ORDERINGS])


class QNetwork(nn.Module):
    """Each tile is read with its neighbours in the suit, and with a summary of all tiles."""

    def __init__(self, planes: int = 74, width: int = 32, blocks: int = 3) -> None:
        super().__init__()
        self.first = nn.Linear(planes, width)
        self.place = nn.Parameter(torch.zeros(TILES, width))
        self.blocks = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(blocks))
        self.summary = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.of_tile = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))
        self.of_state = nn.Linear(width, ACTIONS + 1 + 4)
        tile = torch.arange(TILES - 1)
        self.linked: Tensor
        self.register_buffer("linked", ((tile < 26) & (tile % 9 != 8)).float()[:, None], persistent=False)

    def forward(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:
        """`q` is dueling, with advantages centred over the legal actions, and -inf for the others."""
        tiles = self.first(obs["observation"].transpose(1, 2)) + self.place
        for block in self.blocks:
            seen = tiles.relu()
            below = nn.functional.pad(seen[:, :-1] * self.linked, (0, 0, 1, 0))
            above = nn.functional.pad(seen[:, 1:] * self.linked, (0, 0, 0, 1))
            tiles = tiles + block(torch.cat([below, seen, above], 2))
        summary = self.summary(tiles.relu().mean(1))
        discard, kan = self.of_tile(tiles + summary[:, None]).unbind(2)
        advantage, value, rank = self.of_state(summary).split([ACTIONS, 1, 4], 1)
        advantage = advantage + nn.functional.pad(discard, (0, ACTIONS - TILES))
        advantage = advantage + nn.functional.pad(kan, (KAN, ACTIONS - KAN - TILES))
        legal = obs["action_mask"].bool()
        mean = (advantage * legal).sum(1, keepdim=True) / legal.sum(1, keepdim=True)
        return {"q": (value + advantage - mean).masked_fill(~legal, -torch.inf), "next_rank": rank}
