"""From an mjai log to columns, with a row for each decision of each player."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ding_ext import OfflineError
from dizoo_examples.mahjong.events import SEATS, Game, LogError, read_game, swap_suits
from dizoo_examples.mahjong.replay import ACTIONS, RIICHI, TILES, WIN, decisions, legal, planes

POINTS = (3.0, 1.0, -1.0, -3.0)
#: riichienv's method for each encoding, and its number of planes.
ENCODINGS = {"basic": ("encode", 74), "extended": ("encode_extended", 215)}
#: From the (rounds, 7) features of a game to the (rounds, player, rank) probabilities at each round's start.
RankPredictor = Callable[[np.ndarray], np.ndarray]
Columns = dict[str, np.ndarray]


def read_log(
    path: str | os.PathLike[str],
    *,
    encoding: str = "basic",
    oracle: bool = False,
    augment: bool = False,
    keep: Collection[str] | None = None,
    exclude: Collection[str] = (),
    points: Sequence[float] = POINTS,
    rank_predictor: RankPredictor | None = None,
) -> Columns:
    """`obs`, `action`, `mask`, `steps_to_done`, `reward`, `next_rank`, `player`, `round`, and perhaps `oracle_obs`.

    `keep` names the players to learn from, and overrides `exclude`. Without a `rank_predictor`, a player's current
    rank stands in for its prediction.
    """
    unlabelled = read_decisions(path, encoding=encoding, oracle=oracle, augment=augment, keep=keep, exclude=exclude)
    return with_rewards(unlabelled, points, rank_predictor)


def read_decisions(
    path: str | os.PathLike[str],
    *,
    encoding: str = "basic",
    oracle: bool = False,
    augment: bool = False,
    keep: Collection[str] | None = None,
    exclude: Collection[str] = (),
) -> tuple[Game, Columns]:
    """All but the rewards, which may need a model."""
    if encoding not in ENCODINGS:
        raise OfflineError(f"There is no encoding {encoding!r}. There are: {', '.join(ENCODINGS)}.")
    if isinstance(keep, str) or isinstance(exclude, str):
        raise OfflineError("keep and exclude are lists of names.")
    game = swap_suits(read_game(path)) if augment else read_game(path)
    if oracle and len(game.visible) < len(SEATS):
        raise LogError(f"{path} hides some players' tiles, so that it gives no oracle observations.")
    seats = [seat for seat in game.visible if (game.names[seat] in keep if keep else game.names[seat] not in exclude)]
    met = [(seat, decision) for seat in seats for decision in decisions(game, seat, oracle)]
    player, rounds, action = (
        np.array([(seat, each.round, each.action) for seat, each in met], np.int64).reshape(-1, 3).T
    )
    wins = sum(event["type"] == "hora" and event["actor"] in seats for events in game.rounds for event in events)
    if missed := wins - (action == WIN).sum():
        why = "riichienv offers no decision for a win such as robbing a kan"
        warnings.warn(f"{path}: {missed} of {wins} wins give no sample, as {why}. Rewards count them.", stacklevel=2)
    method, depth = ENCODINGS[encoding]
    columns = {
        "obs": _stacked([planes(getattr(each.observation, method)()) for _, each in met], (depth, TILES), np.float32),
        "action": action,
        "mask": _stacked([legal(each.observation) for _, each in met], (ACTIONS,), bool),
        "steps_to_done": steps_to_done(action, player * len(game.rounds) + rounds),
        "next_rank": game.ranks[rounds + 1, player],
        "player": player,
        "round": rounds,
    }
    if oracle:
        columns["oracle_obs"] = _stacked([_hand_planes(each.hands or []) for _, each in met], (12, TILES), np.float32)
    return game, columns


def with_rewards(
    unlabelled: tuple[Game, Columns], points: Sequence[float] = POINTS, rank_predictor: RankPredictor | None = None
) -> Columns:
    game, columns = unlabelled
    if len(points) != len(SEATS):
        raise OfflineError(f"points needs a number for each of the four ranks, not {points!r}.")
    chances = np.eye(4)[game.ranks]
    if rank_predictor is not None:
        chances[:-1] = rank_predictor(round_features(game))
    return {**columns, "reward": round_rewards(chances, points)[columns["round"], columns["player"]]}


def round_rewards(chances: np.ndarray, points: Sequence[float]) -> np.ndarray:
    """The change in expected points, from chances of each rank at each round's start and at the game's end."""
    return np.diff(chances @ np.array(points), axis=0).astype(np.float32)


def round_features(game: Game) -> np.ndarray:
    """(rounds, 7): the round's number from East 1, honba, riichi sticks, and the scores in ten thousands."""
    starts = [events[0] for events in game.rounds]
    counts = [[4 * "ESWN".index(each["bakaze"]) + each["kyoku"] - 1, each["honba"], each["kyotaku"]] for each in starts]
    return np.hstack([counts, game.scores[:-1] / 10_000]).astype(np.float32)


def steps_to_done(actions: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Discards and riichis from each decision up to the last of its player's round, which does not count."""
    steps = np.zeros(len(actions), np.int64)
    for row in reversed(range(len(actions) - 1)):
        if episodes[row] == episodes[row + 1]:
            steps[row] = steps[row + 1] + (actions[row] <= RIICHI)
    return steps


def _hand_planes(hands: list[list[int]]) -> np.ndarray:
    """For each opponent four planes: whether it holds at least one, two, three or four of each tile."""
    counts = np.array([np.bincount(np.array(list(hand), np.int64) // 4, minlength=TILES) for hand in hands])
    return (counts[:, None] > np.arange(4)[:, None]).reshape(-1, TILES)


def _stacked(rows: list[np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.array(rows, dtype).reshape(-1, *shape)
