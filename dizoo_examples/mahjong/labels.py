"""What the stream's workers do to each game once it is replayed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dizoo_examples.mahjong.events import Game
from dizoo_examples.mahjong.logs import Columns, with_rewards


class Labeller:
    """It is built once in each worker, and so is the rank predictor that it loads from its run."""

    def __init__(self, rank_run: Path | None) -> None:
        self._predictor = None
        if rank_run is not None:
            from dizoo_examples.mahjong.networks import RankNetwork

            self._predictor = RankNetwork.load(rank_run).chances

    def __call__(self, unlabelled: tuple[Game, Columns]) -> dict[str, Any]:
        columns = with_rewards(unlabelled, rank_predictor=self._predictor)
        obs = {"observation": columns.pop("obs"), "action_mask": columns.pop("mask")}  # DI-engine's names
        return {"obs": obs, **columns}
