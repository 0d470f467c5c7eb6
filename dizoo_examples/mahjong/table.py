"""Live games: a scripted teacher, its logs, and a match against it."""

from __future__ import annotations

import gzip
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import riichienv

from dizoo_examples.mahjong.replay import NINE_TERMINALS, PASS, RIICHI, TILES, WIN, legal, planes

_HONOURS = 27


def teacher(observation: Any) -> Any:
    """It wins or declares riichi when it can, never calls, and discards towards the lowest shanten.

    Of equal discards it takes the one with the least company in the hand, and then the highest.
    """
    options = {action.encode(): action for action in observation.legal_actions()}
    for choice in (WIN, RIICHI, PASS):
        if choice in options:
            return options[choice]
    hand = list(observation.hand)

    def cost(kind: int) -> tuple[int, int, int]:
        rest = list(hand)
        rest.remove(options[kind].tile)
        near = [
            abs(tile // 4 - kind) for tile in rest if tile // 4 == kind or (tile // 36 == kind // 9 and kind < _HONOURS)
        ]
        return riichienv.calculate_shanten(rest), sum(max(3 - distance, 0) for distance in near), -kind

    return options[min((kind for kind in options if kind < TILES), key=cost, default=NINE_TERMINALS)]


def new_tables(count: int, seed: int) -> Iterator[Any]:
    """Consecutive seeds of riichienv share deals, so that each table gets a random one."""
    seeds = random.Random(seed)
    return (riichienv.RiichiEnv(game_mode="4p-red-half", seed=seeds.getrandbits(60)) for _ in range(count))


def write_teacher_games(folder: Path, count: int, seed: int = 0) -> None:
    """Games that are there already are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, env in enumerate(new_tables(count, seed)):
        if (path := folder / f"game{number}.jsonl.gz").exists():
            continue
        waiting = env.reset()
        while not env.done():
            waiting = env.step({seat: teacher(observation) for seat, observation in waiting.items()})
        draft = folder / f".{path.name}"
        draft.write_bytes(gzip.compress("".join(json.dumps(event) + "\n" for event in env.mjai_log).encode(), mtime=0))
        draft.replace(path)


def play_match(predict: Callable[[Any], np.ndarray], games: int, seed: int = 1) -> np.ndarray:
    """The agent's rank, from 1, in each game against three teachers. It takes each seat in turn."""
    envs = list(new_tables(games, seed))
    waiting = {game: env.reset() for game, env in enumerate(envs)}
    while waiting:
        own = {game: seats[game % 4] for game, seats in waiting.items() if game % 4 in seats}
        obs = {
            "observation": [planes(each.encode()) for each in own.values()],
            "action_mask": list(map(legal, own.values())),
        }
        chosen = dict(zip(own, predict(obs).tolist() if own else [], strict=True))
        for game, seats in list(waiting.items()):
            moves = {
                seat: each.find_action(chosen[game]) if seat == game % 4 else teacher(each)
                for seat, each in seats.items()
            }
            waiting[game] = envs[game].step(moves)
            if envs[game].done():
                del waiting[game]
    return np.array([env.ranks()[game % 4] for game, env in enumerate(envs)])
