"""The decisions that a seat met in a game, as it saw them.

riichienv's own MjaiReplay shows later dora indicators too early, and loses the second winner of a double ron. So
events are fed one at a time to `observe_event`, which cannot know the future.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import riichienv

from dizoo_examples.mahjong.events import Event, Game, LogError

TILES, ACTIONS = 34, 82
RIICHI, CHI, PON, KAN, WIN, NINE_TERMINALS, PASS = 37, 38, 41, 42, 79, 80, 81
_KANS = ("ankan", "kakan", "daiminkan")
_NO_CHOICE = ("dora", "reach_accepted")
#: Claims on one discard: the higher goes first.
_PRIORITY = {"chi": 0, "pon": 1, "daiminkan": 1, "hora": 2}


class Decision(NamedTuple):
    round: int
    observation: Any
    action: int
    #: The tiles of the three opponents, in the order of play.
    hands: list[list[int]] | None


def decisions(game: Game, seat: int, oracle: bool) -> Iterator[Decision]:
    env: Any = riichienv.RiichiEnv(game_mode="4p-red-half", skip_mjai_logging=True)
    env.observe_event({"type": "start_game"}, seat)
    for number, events in enumerate(game.rounds):
        for index, event in enumerate(events):
            try:
                seen = env.observe_event(event, seat)
                if seen is not None and _is_replacement_draw(events, index):
                    env.is_rinshan_flag = True  # it forgets this after an added kan, and would not offer the win
                    seen = env.get_observation(seat)
                    env.is_rinshan_flag = False
                action = None if seen is None else _taken(seen, seat, events, index)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # a panic in riichienv is no Exception
                raise LogError(f"{game.path}, round {number + 1}: cannot replay {event!r:.120}. {error}") from None
            if action is not None:
                hands = [env.hands[(seat + ahead) % 4] for ahead in (1, 2, 3)] if oracle else None
                yield Decision(number, seen, action, hands)


def _is_replacement_draw(events: list[Event], index: int) -> bool:
    before = [each["type"] for each in events[max(index - 3, 0) : index] if each["type"] not in _NO_CHOICE]
    return events[index]["type"] == "tsumo" and before[-1] in _KANS


def _taken(seen: Any, seat: int, events: list[Event], index: int) -> int | None:
    """None where the log cannot say what the player chose."""
    event, mask = events[index], seen.mask()
    own_turn = event.get("actor") == seat
    if own_turn and event["type"] in _KANS:  # riichienv offers a move before the replacement tile is drawn
        return None
    following = [each for each in events[index + 1 : index + 6] if each["type"] not in _NO_CHOICE]
    if not following:
        return None
    first = following[0]
    if first["type"] == "hora" and any(each["type"] == "hora" and each["actor"] == seat for each in following):
        return WIN if mask[WIN] else None
    elif first["type"] == "ryukyoku" and (own_turn or mask[WIN]):
        return NINE_TERMINALS if own_turn and mask[NINE_TERMINALS] else None
    elif first.get("actor") == seat and first["type"] != "tsumo":
        found = seen.select_action_from_mjai(first)
        action = -1 if found is None else found.encode()
    else:
        weakest = 0 if any(mask[CHI:PON]) else 1 if any(mask[PON:WIN]) else 2
        if weakest <= _PRIORITY.get(first["type"], -1):  # whatever it called, another's claim came first
            return None
        action = PASS
    if action < 0 or not mask[action]:
        raise ValueError(f"The move after it is not legal: {first!r:.120}")
    return action


def planes(encoded: bytes) -> np.ndarray:
    return np.frombuffer(encoded, np.float32).reshape(-1, TILES)


def legal(observation: Any) -> np.ndarray:
    return np.frombuffer(observation.mask(), np.uint8).astype(bool)
