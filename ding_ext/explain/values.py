"""What the policy's critic expects of each action in one state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ding_ext.errors import SettingError
from ding_ext.explain.probe import Probe

#: A number is tried at these quantiles of its logged values, and a mixed action's label with this many actions.
_QUANTILES, _TRIES, _POOL = (0.01, 0.25, 0.5, 0.75, 0.99), 32, 4000


class Values:
    def __init__(self, probe: Probe) -> None:
        self._probe, log = probe, probe.log
        taken = log.log.columns["action"].take(log.log_rows(probe.sample(_POOL))).numpy()
        self._logged = taken.reshape(len(taken), -1).astype(np.float64)
        self._sign = -1 if log.log.spec.objective.cost else 1

    def of(self, row: np.ndarray, action: np.ndarray) -> list[dict[str, Any]]:
        """Each entry has an `action`, and those of `value`, `score` and `probability` that the policy can give."""
        actor = self._probe.actor
        if actor.greedy.discrete and actor.labels and len(action) == 1:
            return self._of_labels(row, int(action[0]))
        groups = [action[None], *self._alternatives(row, action)]
        values = self._critic(row, np.concatenate(groups))
        if values is None:
            return []
        found = {}
        for group, own in zip(groups, np.split(values, np.cumsum(list(map(len, groups)))), strict=False):
            best = group[own.argmax()]
            entry = {"action": self._probe.named(best[None])[0], "chosen": bool((best == action).all())}
            found[best.tobytes()] = {**entry, "allowed": True, "value": self._sign * float(own.max())}
        return list(found.values())

    def _of_labels(self, row: np.ndarray, chosen: int) -> list[dict[str, Any]]:
        """The policy takes the best score: the value, less a penalty for an action that the log seldom takes here."""
        probe, state = self._probe, self._probe.state(row[None])
        actions = np.arange(len(probe.actor.labels))[:, None]
        allowed = np.ones(len(actions), bool) if state.mask is None else state.mask[0].numpy()
        figures = {}
        if (values := self._critic(row, actions)) is not None:
            figures["value"] = self._sign * values
        with contextlib.suppress(SettingError):
            scores = probe.actor.values(state)[0]
            clones = "reward" not in probe.actor.algorithm.batch_spec.columns
            figures.update({"probability": np.exp(scores)} if clones else {"score": self._sign * scores})
        return [
            {"action": name, "chosen": place == chosen, "allowed": bool(allowed[place])}
            | {kind: float(each[place]) if allowed[place] else None for kind, each in figures.items()}
            for place, name in enumerate(probe.named(actions) if figures else [])
        ]

    def _alternatives(self, row: np.ndarray, action: np.ndarray) -> Iterator[np.ndarray]:
        """Groups of actions, of each of which the best is shown. Another label comes with the numbers logged for it."""
        probe, mask = self._probe, self._probe.state(row[None]).mask
        logged, masked = self._logged, probe.actor.processor.spec.action.masked
        if mask is not None and masked is not None:
            logged = logged[np.isin(logged[:, masked], np.array(list(probe.parts[masked].labels))[mask[0].numpy()])]
        is_label = np.array([bool(part.labels) for part in probe.parts])
        alike = logged[(logged == action)[:, is_label].all(1)]
        for place, part in enumerate(probe.parts):
            for label in part.labels:
                if label != action[place] and len(taken := logged[logged[:, place] == label]):
                    yield taken[:_TRIES]
            for value in np.quantile(alike[:, place], _QUANTILES, method="nearest") if len(alike) else ():
                yield np.where((np.arange(len(action)) == place) & ~is_label, value, action)[None]

    def _critic(self, row: np.ndarray, actions: np.ndarray) -> np.ndarray | None:
        probe = self._probe
        if probe.actor.chunk_steps:
            return None
        try:
            state = probe.state(np.tile(row, (len(actions), 1)))
            return probe.actor.q_values(state, probe.actor.as_logged(probe.stored(actions)))
        except SettingError:  # it has no critic
            return None
