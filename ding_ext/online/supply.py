"""The first learner's source of steps: those that are stored and not yet taken, and then new ones."""

from collections.abc import Callable

import numpy as np

from ding_ext.algorithms.base import Algorithm
from ding_ext.online.collectors import Collectors
from ding_ext.online.player import Player
from ding_ext.online.store import Store


class OwnPlay:
    """The learner plays by itself."""

    def __init__(self, store: Store, player: Player, advance: Callable[[bool], None]) -> None:
        """`advance` is called after each step, and told whether that only repeats a stored one."""
        self._store, self._player, self._advance = store, player, advance
        self._has_played, self._number = player.in_episode, 0
        store.remove_unsent()
        player.number_from(store.episodes)

    def offer(self, algorithm: Algorithm, number: int) -> None:
        self._number = number

    def take(self, most: int, wanted: int) -> np.ndarray:
        while (records := self._store.take(most)) is None:
            unfinished = None if self._has_played else self._store.unfinished()
            self._has_played = True
            if unfinished is None:
                self._store.add(self._player.step(self._number))
            elif (new := self._player.catch_up(unfinished, lambda: self._advance(True))) is not None:
                self._store.add(new)
            self._advance(False)
        return records

    def sync(self) -> None:
        self._store.sync()


Supply = OwnPlay | Collectors
