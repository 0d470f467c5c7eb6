"""The features that moved a choice: their Shapley values, from sampled orders (Štrumbelj and Kononenko, 2014).

A walk starts at a logged row, and takes the explained row's values one feature at a time. Each feature is credited with
the change at its step. So the effects add up to the choice less the usual one, and an ignored feature gets exactly 0.
"""

from typing import Any

import numpy as np

from ding_ext.data.episodes.columns import blocks
from ding_ext.explain.probe import Probe
from ding_ext.explain.variables import Variable

#: For one row, the policy is called on about this many values, in walks from this many logged rows.
_VALUES, _FEWEST_STARTS, _MOST_STARTS = 4_000_000, 16, 512
#: The nearest value that would change a label is sought for this many features.
_SWITCHES = 3


class Attribution:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._variables = [*probe.variables, *filter(None, [probe.mask])]
        affordable = _VALUES // (2 * (len(self._variables) + 1) * probe.width)
        self._starts = int(np.clip(affordable, _FEWEST_STARTS, _MOST_STARTS))
        self._pool = probe.logged(probe.sample(4 * self._starts))

    def of(self, row: np.ndarray, action: np.ndarray) -> list[dict[str, Any]]:
        """For each part of the row's action. A label's effects are on the share of rows that get it."""
        probe, starts = self._probe, self._starts_for(row)
        variables = [each for each in self._variables if probe.has(row, each)]
        random = np.random.default_rng(0)
        turns = random.permuted(np.tile(np.arange(len(variables)), (len(starts), 1)), axis=1)
        # Each order is also walked backwards, which makes the interactions of two features exact.
        turns, starts = np.r_[turns, len(variables) - 1 - turns], np.r_[starts, starts]
        column_turns = np.full((len(starts), probe.width), -1, np.int32)
        for variable, turn in zip(variables, turns.T, strict=True):
            column_turns[:, variable.columns] = turn[:, None]
        steps, walks = np.arange(len(variables) + 1)[:, None], []
        for block in blocks(len(starts), 8 * probe.width * len(steps)):
            mixed = np.where(column_turns[block, None] < steps, row, starts[block, None])
            walks.append(probe.actions(mixed.reshape(-1, probe.width)).reshape(len(mixed), len(steps), -1))
        scores = np.concatenate(walks)  # (walks, steps, parts)
        scores = np.where([bool(part.labels) for part in probe.parts], scores == action, scores)
        effects = np.take_along_axis(np.diff(scores, axis=1), turns[..., None], 1).mean(0)

        found = []
        for place, part in enumerate(probe.parts):
            features = []
            for index in np.argsort(-abs(effects[:, place]), kind="stable"):
                variable, effect = variables[index], float(effects[index, place])
                features.append({"name": variable.name, "value": probe.cell(row, variable), "effect": effect})
                if part.labels and effect > 0 and len(features) <= _SWITCHES:
                    features[-1]["switch"] = self._switch(row, variable, part, action[place])
            usual = float(scores[:, 0, place].mean())
            chosen = part.cell(action[place])
            kind = "label" if part.labels else "number"
            found.append({"part": part.name, "kind": kind, "chosen": chosen, "usual": usual, "features": features})
        return found

    def _starts_for(self, row: np.ndarray) -> np.ndarray:
        """They have as many earlier steps as the row, or else no step could be swapped."""
        if (length := self._probe.length) is None:
            return self._pool[: self._starts]
        return self._pool[self._pool[:, length] >= min(row[length], self._pool[:, length].max())][: self._starts]

    def _switch(self, row: np.ndarray, variable: Variable, part: Variable, chosen: float) -> dict[str, Any] | None:
        """The nearest logged value, or the commonest label, at which the choice is another; all else being the same."""
        if not variable.is_single or variable.is_time or variable is self._probe.mask:
            return None
        logged = self._probe.values(self._pool, variable)
        values, counts = np.unique(logged[~np.isnan(logged)], return_counts=True)
        if not len(values):
            return None
        values = values[
            np.argsort(-counts if variable.labels else abs(values - row[variable.columns[0]]), kind="stable")
        ]
        changed = np.tile(row, (len(values), 1))
        changed[:, variable.columns[0]] = values
        actions = self._probe.actions(changed)[:, part.columns[0]]
        if not (differs := actions != chosen).any():
            return None
        return {"at": variable.cell(values[differs.argmax()]), "to": part.cell(actions[differs.argmax()])}
