"""The logged rows that are most like a new one, and what came of them."""

from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors

from ding_ext.data.episodes.columns import blocks
from ding_ext.explain.probe import Probe
from ding_ext.explain.variables import plain_number
from ding_ext.models.states import flattened
from ding_ext.tree import map_tree

#: A longer log is searched in a sample.
_MOST_ROWS, _MOST_VALUES = 500_000, 20_000_000
_SHOWN, _SUMMED_UP, _PROBES = 5, 100, 256
#: The share of a distance that all features have equally. The rest goes by how much each moves the policy.
_EVEN_SHARE = 0.2


class Cases:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        rows = probe.logged(probe.sample(min(_PROBES, _MOST_VALUES // (probe.width * 16) + 2)))
        self._scales = self._scales_on(rows)
        most = min(_MOST_ROWS, max(_MOST_VALUES // max(probe.width, len(self._scales)), _SUMMED_UP))
        self._transitions = np.arange(len(probe.log)) if len(probe.log) <= most else np.unique(probe.sample(most))
        parts = (self._transitions[block] for block in blocks(len(self._transitions), 8 * max(probe.width, 256)))
        points = np.concatenate([self._inputs(probe.logged(part)) * self._scales for part in parts])
        self._index = NearestNeighbors(n_neighbors=min(_SUMMED_UP, len(points)), algorithm="brute").fit(points)

    def of(self, rows: np.ndarray) -> list[dict[str, Any]]:
        distances, places = self._index.kneighbors(self._inputs(rows) * self._scales)
        return [self._described(self._transitions[each], far) for each, far in zip(places, distances, strict=True)]

    def _inputs(self, rows: np.ndarray) -> np.ndarray:
        """The model's own, so that numbers are standardised, labels are one-hot and times go round."""
        state = self._probe.state(rows)
        inputs = self._probe.actor.greedy.inputs(state.obs, state.history)
        return flattened(map_tree(lambda part: part.detach().cpu(), inputs), None).astype(np.float32)

    def _scales_on(self, rows: np.ndarray) -> np.ndarray:
        """A factor for each input, at which two logged rows are about 1 apart.

        Each feature is shuffled in turn, which shows which inputs are its own, and how much the policy heeds it.
        """
        probe, inputs, actions = self._probe, self._inputs(rows), self._probe.actions(rows)
        is_label, spread = np.array([bool(part.labels) for part in probe.parts]), 2 * actions.var(0) + 1e-12
        moved, heeded = [], []
        for variable in probe.variables:
            shuffled = rows.copy()
            shuffled[:, variable.columns] = np.roll(rows[:, variable.columns], 1, 0)
            moved.append(np.square(self._inputs(shuffled) - inputs).mean(0))
            change = probe.actions(shuffled) - actions
            heeded.append(np.where(is_label, change != 0, np.square(change) / spread).mean())
        scales = np.zeros(inputs.shape[1], np.float32)
        for squares, heed in zip(moved, heeded, strict=True):
            share = _EVEN_SHARE / len(heeded) + (1 - _EVEN_SHARE) * (heed / sum(heeded) if heed else 0)
            scales[squares > 0] = np.sqrt(share / max(squares.sum(), 0.1))  # so that a rare flag does not outweigh all
        return np.where(scales > 0, scales, np.sqrt(_EVEN_SHARE / len(scales))).astype(np.float32)

    def _described(self, transitions: np.ndarray, distances: np.ndarray) -> dict[str, Any]:
        """Rewards and returns are as the log has them, so a cost is positive."""
        probe, log = self._probe, self._probe.log.log
        rows, objective = probe.log.log_rows(transitions), log.spec.objective
        episodes, actions = log.episode_of(rows), log.columns["action"].take(rows).numpy().reshape(len(rows), -1)
        outcomes = {}
        if objective.rewarded:
            outcomes["reward"] = log.columns["reward"].take(rows).numpy().reshape(-1)
            outcomes.update({"return": log.returns_to_go[rows]} if len(log.sizes) < log.starts[-1] else {})
        outcomes = {name: -values if objective.cost else values for name, values in outcomes.items()}
        similar = [
            {
                "episode": int(episodes[place]),
                "id": None if log.ids is None else str(log.ids[episodes[place]]),
                "step": int(rows[place] - log.starts[episodes[place]] + log.first_steps[episodes[place]]),
                "distance": round(float(distances[place]), 3),
                "features": {each.name: probe.cell(row, each) for each in probe.variables if probe.has(row, each)},
                "action": probe.named(actions[place, None])[0],
                **{name: plain_number(values[place]) for name, values in outcomes.items()},
            }
            for place, row in enumerate(probe.logged(transitions[:_SHOWN]))
        ]
        nearby = []
        if all(part.labels for part in probe.parts):
            taken, groups, counts = np.unique(actions, axis=0, return_inverse=True, return_counts=True)
            for group in np.argsort(-counts, kind="stable"):
                means = {name: float(values[groups == group].mean()) for name, values in outcomes.items()}
                nearby.append({"action": probe.named(taken[group, None])[0], "rows": int(counts[group]), **means})
        return {"similar": similar, "nearby": nearby}
