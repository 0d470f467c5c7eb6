"""An mjai log as checked events, cut into rounds."""

from __future__ import annotations

import gzip
import json
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext import OfflineError

Event = dict[str, Any]
SEATS = range(4)
_STICK = 1000
_TILE = re.compile(r"[1-9][mps]|5[mps]r|[ESWNPFC?]")
_TYPES = {
    *("start_game", "start_kyoku", "tsumo", "dahai", "chi", "pon", "daiminkan", "ankan", "kakan", "dora", "nukidora"),
    *("kita", "reach", "reach_accepted", "hora", "ryukyoku", "end_kyoku", "end_game", "none"),
}
_WITH_TILES = ("pai", "consumed", "dora_marker", "ura_markers", "uradora_markers", "tehais")


class LogError(OfflineError, ValueError):
    """Its message names the file."""


@dataclass(frozen=True)
class Game:
    path: str
    names: list[str]
    #: Each starts with its start_kyoku.
    rounds: list[list[Event]]

    @property
    def scores(self) -> np.ndarray:
        """(rounds + 1, 4): at each round's start, then the final ones."""
        opening, last = self.rounds[-1][0], self.rounds[-1]
        final, sticks = np.array(opening["scores"]), opening["kyotaku"]
        for event in last:
            if event["type"] == "reach_accepted":
                final[event["actor"]] -= _STICK
                sticks += 1
            elif event["type"] in ("hora", "ryukyoku"):
                final += event.get("deltas", 0)
        if not any(event["type"] == "hora" for event in last):  # a winner's deltas hold the sticks already
            final[final.argmax()] += _STICK * sticks
        return np.array([*(events[0]["scores"] for events in self.rounds), final])

    @property
    def ranks(self) -> np.ndarray:
        """(rounds + 1, 4) from 0, with ties in favour of the lower seat."""
        return np.argsort(-self.scores, axis=1, kind="stable").argsort(axis=1)

    @property
    def visible(self) -> list[int]:
        """The seats whose tiles the log shows."""
        return [seat for seat in SEATS if not any("?" in events[0]["tehais"][seat] for events in self.rounds)]


def read_game(path: str | os.PathLike[str]) -> Game:
    names, rounds = [""] * 4, list[list[Event]]()
    for number, event in _events(Path(path)):
        if event["type"] == "start_game":
            if rounds:
                raise LogError(f"{path} starts a second game at line {number}. Put each game in a file of its own.")
            names = [str(name) for name in event.get("names") or names]
        elif event["type"] == "start_kyoku":
            rounds.append([])
        if (
            event["type"] in ("nukidora", "kita")
            or 3 in (len(names), len(event.get("tehais") or ()))
            or [] in event.get("tehais", ())
        ):
            raise LogError(f"{path} is a three-player game. Only four-player games can be read.")
        if event["type"] == "start_kyoku" and not _opens_a_round(event):
            raise LogError(f"{path}, line {number}: start_kyoku lacks four hands of 13, four scores or a counter.")
        if wrong := [
            tile for key in _WITH_TILES for tile in _flat(event.get(key, [])) if not _TILE.fullmatch(str(tile))
        ]:
            raise LogError(f"{path}, line {number}: {wrong[0]!r:.20} is no mjai tile.")
        if rounds:
            rounds[-1].append(event)
    if not rounds:
        raise LogError(f"{path} is not an mjai log: it has no start_kyoku.")
    if not any(event["type"] in ("hora", "ryukyoku") for event in rounds[-1]) or rounds[-1][-1]["type"] != "end_game":
        raise LogError(f"{path} is cut off before the game's end, so that its final ranks are not known.")
    return Game(str(path), names, rounds)


def _events(path: Path) -> list[tuple[int, Event]]:
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (EOFError, OSError, zlib.error) as error:
        raise LogError(f"{path} is a gzip file that is cut off or damaged ({error}).") from None
    utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = content.decode("utf-16" if utf16 else "utf-8-sig", "replace").rstrip("\x1a")
    events = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        try:
            event = json.loads(line) if line.strip() else {"type": "none"}
        except (ValueError, RecursionError):
            event = None
        if not isinstance(event, dict) or not isinstance(event.get("type"), str):
            raise LogError(f"{path} is not an mjai log, or is cut off: line {number} is no JSON object with a type.")
        if event["type"] not in _TYPES:
            raise LogError(f"{path}, line {number}: {event['type']!r:.30} is no mjai event.")
        events += [(number, event)] * (event["type"] != "none")
    return events


def _opens_a_round(event: Event) -> bool:
    hands, scores = event.get("tehais"), event.get("scores")
    return (
        isinstance(hands, list)
        and isinstance(scores, list)
        and [len(_flat(hand)) for hand in hands] == [13] * 4
        and [type(score) for score in scores] == [int] * 4
        and all(type(event.get(name)) is int for name in ("kyoku", "honba", "kyotaku", "oya"))
        and event.get("bakaze") in ("E", "S", "W", "N")
    )


def _flat(tiles: Any) -> list[Any]:
    return (
        [tile for each in tiles for tile in _flat(each)] if isinstance(tiles, list) else [tiles] * (tiles is not None)
    )


def swap_suits(game: Game) -> Game:
    """Characters for circles and circles for characters. Red fives stay red."""
    table = str.maketrans("mp", "pm")

    def swapped(tiles: Any) -> Any:
        return [swapped(each) for each in tiles] if isinstance(tiles, list) else tiles and tiles.translate(table)

    rounds = [
        [{key: swapped(value) if key in _WITH_TILES else value for key, value in event.items()} for event in events]
        for events in game.rounds
    ]
    return Game(game.path, game.names, rounds)
