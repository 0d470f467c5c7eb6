"""Draws actions around a policy's own, and gives the chance of any action. Actions have the form of an `ActionForm`.

With chance `explore` the action is random. Otherwise labels are the policy's, and numbers are the policy's plus a small
Gaussian dither, without which they would have no density. Nothing is clipped, as that would put mass on a bound.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from ding_ext.spec.action_form import ActionForm


@dataclass(frozen=True)
class Explorer:
    form: ActionForm
    #: The places of the numbers that vary in the log, and their range.
    varied: np.ndarray
    low: np.ndarray
    high: np.ndarray
    #: The dither's standard deviation for each of those.
    dither: np.ndarray

    def around(self, centre: np.ndarray, chance: np.ndarray, levels: list[np.ndarray]) -> Draws:
        return Draws(self, centre, chance, levels)


class Draws:
    """The distribution of a batch's actions."""

    def __init__(self, explorer: Explorer, centre: np.ndarray, chance: np.ndarray, levels: list[np.ndarray]) -> None:
        """`centre` are the policy's actions, and `chance` is (B,).

        `levels` has each part's (1 or B, levels) chances in a random action. A number's are equal bins of its range.
        """
        self._explorer, self._centre, self._chance, self._levels = explorer, centre, chance, levels
        if len(explorer.varied):
            self._mean = np.minimum(np.maximum(centre[:, explorer.varied], explorer.low), explorer.high)
            self._below = ndtr((explorer.low - self._mean) / explorer.dither)
            self._inside = ndtr((explorer.high - self._mean) / explorer.dither) - self._below

    def sample(self, random: np.random.Generator) -> np.ndarray:
        explorer, actions = self._explorer, self._centre.copy()
        if len(explorer.varied):
            level = self._below + self._inside * random.random(self._mean.shape)
            dithered = self._mean + explorer.dither * ndtri(level)
            actions[:, explorer.varied] = np.minimum(np.maximum(dithered, explorer.low), explorer.high)  # rounding
        rows = (random.random(len(actions)) < self._chance).nonzero()[0]
        if not len(rows):
            return actions
        for part in explorer.form.labelled:
            actions[rows, part] = _drawn(self._levels[part], rows, random)
        for part, low, high in zip(explorer.varied, explorer.low, explorer.high, strict=True):
            level = _drawn(self._levels[part], rows, random) + random.random(len(rows))
            actions[rows, part] = low + (high - low) * level / self._levels[part].shape[1]
        return actions

    def propensity(self, actions: np.ndarray) -> np.ndarray:
        """(B,) the probability of the labels, times the density of the numbers in the log's units."""
        explorer, own, at_random = self._explorer, 1 - self._chance, self._chance
        for part in explorer.form.labelled:
            own = own * (actions[:, part] == self._centre[:, part])
            at_random = at_random * _chance_of(self._levels[part], actions[:, part].astype(np.int64))
        if not len(explorer.varied):
            return own + at_random
        numbers, span = actions[:, explorer.varied], explorer.high - explorer.low
        distance = (numbers - self._mean) / explorer.dither
        own = own * (np.exp(-0.5 * distance**2) / (math.sqrt(2 * math.pi) * explorer.dither * self._inside)).prod(1)
        for place, part in enumerate(explorer.varied):
            if (bins := self._levels[part].shape[1]) > 1:
                level = ((numbers[:, place] - explorer.low[place]) / span[place] * bins).clip(0, bins - 1)
                at_random = at_random * bins * _chance_of(self._levels[part], level.astype(np.int64))
        return (own + at_random / span.prod()) * ((numbers >= explorer.low) & (numbers <= explorer.high)).all(1)


def _drawn(chances: np.ndarray, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    totals = (chances if len(chances) == 1 else chances[rows]).cumsum(1)
    levels = random.random(len(rows)) * totals[:, -1]
    return totals[0].searchsorted(levels, "right") if len(chances) == 1 else (totals <= levels[:, None]).sum(1)


def _chance_of(chances: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return chances[0][levels] if len(chances) == 1 else chances[np.arange(len(levels)), levels]
