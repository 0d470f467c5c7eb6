"""What `POST /decide` does: it reads rows, decides for them, and adds the decisions to the log."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from ding_ext import limits
from ding_ext.acting.deciding.decider import Decider
from ding_ext.data.formats.served import episode_name
from ding_ext.errors import DataError
from ding_ext.run.policy_id import policy_id
from ding_ext.serving.cells import Cells
from ding_ext.serving.log import Decision, LogWriter, Step
from ding_ext.spec.inputs import Observation
from ding_ext.spec.labels import tidy

EPISODE, HISTORY = "episode", "history"
#: Of a column's name or an episode's.
LONGEST_NAME = 200
Answer = dict[str, Any]


class _Row(NamedTuple):
    #: In the request.
    place: int
    cells: dict[str, Any]
    episode: str | None
    history: list[dict[str, Any]] | None


def as_json(value: Any) -> str:
    return to_json(value, inf_nan_mode="null").decode()


def _check_names(row: Mapping[str, Any]) -> None:
    if max(map(len, row), default=0) > LONGEST_NAME:
        raise DataError(f"A column's name has over {LONGEST_NAME} characters.")


def _check_history(history: Any) -> None:
    if not isinstance(history, list) or not all(isinstance(each, dict) for each in history):
        raise DataError("A history is a list of earlier rows, oldest first.")
    for row in history:
        _check_names(row)


class Decisions:
    def __init__(self, decider: Decider) -> None:
        self.decider, self.actor = decider, decider.arms[0].actor
        self.spec, reference = self.actor.processor.spec, self.actor.reference
        self.bandit = reference.one_step
        self.episode_columns = list(reference.episode_columns or [EPISODE])
        self.action_columns = list(decider.form.columns) if decider.form.named else [self.spec.action.name]
        #: That of the policy, then the baseline's.
        self.policies = [policy_id(arm.actor) for arm in decider.arms]
        #: The earlier steps that a decision depends on.
        self.history = max(arm.actor.processor.history for arm in decider.arms)
        self.takes_history = all(each.name != HISTORY for each in self.spec.features)
        self._lookback = max(self.history, len(decider.arms) > 1 and not self.bandit)
        self._cells = Cells(self.spec)
        self._most_bytes = limits.ROW_BYTES.value

    def described(self) -> dict[str, Any]:
        """What a reader of the log needs to know. docs/reference/stored.md lists the keys."""
        places: dict[str, int] = {}
        for actor in (arm.actor for arm in reversed(self.decider.arms)):
            if (mask := actor.processor.spec.mask) is not None:
                places.update(zip(map(str, actor.labels), mask.order or itertools.count(), strict=False))
        return {
            "schema": json.loads(self.spec.to_json()),
            "action": self.action_columns,
            "numbers": len(self.decider.form.numbers),
            "mask_places": places,
            "episode": self.episode_columns,
            "bandit": self.bandit,
            "policy": self.policies[0],
            "baseline": self.policies[1] if self.policies[1:] else None,
        }

    def __call__(self, log: LogWriter, given: Sequence[Any], history: Any = None) -> list[Answer]:
        """Give a decision or an error for each row. `history` is as for `predict`. Call it within a transaction."""
        if history is not None:
            _check_history(history)
        answers: list[Answer] = [{}] * len(given)
        rounds: list[list[_Row]] = [[]]
        seen: Counter[str] = Counter()
        for place, each in enumerate(given):
            try:
                row, turn = self._row(place, each), 0
                if row.history is not None and history is not None:
                    raise DataError("The row has a history, and so has the request. Give one of them.")
                if self.history and row.episode is not None and row.history is None and history is None:
                    turn = seen[row.episode]  # its history is in the log only once the row before it is decided
                    limits.EPISODE_ROWS.check(turn + 1, "A request may have {} steps of one episode.")
                    seen[row.episode] += 1
                rounds += [[]] * (turn == len(rounds))
                rounds[turn].append(row)
            except DataError as error:
                answers[place] = {"error": str(error)}
        for rows in filter(None, rounds):
            for row, answer in zip(rows, self._decide(log, rows, history), strict=True):
                answers[row.place] = answer
        return answers

    def as_logged(self, row: Any) -> dict[str, Any]:
        """The features and the allowed actions of a row that gets no decision."""
        cells = self._row(0, row).cells
        observation, errors = self.decider.arms[0].reader([cells])
        if errors:
            raise DataError(errors[0])
        return {"features": self._cells(cells, observation, 0), "allowed": self._allowed([cells], observation)[0]}

    def _row(self, place: int, row: Any) -> _Row:
        if not isinstance(row, dict):
            raise DataError(f"A row is an object with a key for each column, not {as_json(row):.40}.")
        history = row.pop(HISTORY, None) if self.takes_history else None
        if history is not None:
            _check_history(history)
        if len(to_json(row)) > self._most_bytes:
            raise DataError(limits.ROW_BYTES.refusal("The row has over {} bytes."))
        _check_names(row)
        return _Row(place, row, self._episode(row), history)

    def _episode(self, row: Mapping[str, Any]) -> str | None:
        """From the columns that the policy's log had for it, or else from `episode`."""
        cells = [row.get(name) for name in self.episode_columns]
        if None in cells and not self.bandit:
            respelled = {tidy(name): cell for name, cell in row.items()}
            cells = [respelled.get(tidy(name)) for name in self.episode_columns]
        cells = [row.get(EPISODE)] if None in cells else cells
        if any(isinstance(cell, dict | list) for cell in cells):
            raise DataError("An episode is named by a text or a number.")
        if len((name := episode_name(cells)) or "") > LONGEST_NAME:
            raise DataError(f"The episode's name has over {LONGEST_NAME} characters.")
        return name

    def _decide(self, log: LogWriter, rows: Sequence[_Row], history: Any) -> list[Answer]:
        cells, episodes, evidence = [row.cells for row in rows], [row.episode for row in rows], None
        if self._lookback:
            earlier = [[] if each is None else log.earlier(each, self._lookback) for each in episodes]
            evidence = [steps[-1].evidence if steps else 0.0 for steps in earlier]
            if self.history and history is None:
                pairs = zip(rows, earlier, strict=True)
                history = [self._as_rows(steps) if row.history is None else row.history for row, steps in pairs]
        found = self.decider.decide(cells, history, episodes, evidence)
        answers = [{"error": found.errors[place]} if place in found.errors else {} for place in range(len(rows))]
        if len(found.errors) == len(rows):
            return answers
        figures = (each.tolist() for each in (found.from_baseline, found.propensity, found.familiar, found.evidence))
        columns = zip(rows, found.actions(), self._allowed(cells, found.observation), *figures, strict=True)
        decisions, decided = [], []
        for place, (row, action, allowed, arm, propensity, familiar, odds) in enumerate(columns):
            if place in found.errors:
                continue
            features, policy = as_json(self._cells(row.cells, found.observation, place)), self.policies[arm]
            logged = propensity if self.decider.logs_propensity and 0 < propensity < math.inf else None
            allowed = allowed and as_json(allowed)
            decisions.append(Decision(policy, row.episode, features, allowed, as_json(action), logged, familiar, odds))
            answers[place] = {"id": "", "action": action, "propensity": propensity, "familiar": familiar}
            answers[place]["policy"] = policy
            decided.append(answers[place])
        for answer, decision_id in zip(decided, log.add_decisions(decisions), strict=True):
            answer["id"] = decision_id
        return answers

    def _as_rows(self, steps: Iterable[Step]) -> list[dict[str, Any]]:
        rows = []
        for step in steps:
            action = json.loads(step.action)
            columns = action if isinstance(action, dict) else {self.action_columns[0]: action}
            rows.append({**json.loads(step.features), **columns})
        return rows

    def _allowed(self, rows: Sequence[Any], observation: Observation) -> Sequence[list[Any] | None]:
        """The labels that each row's mask allows, with those that only the baseline has."""
        if not self.spec.has_mask_column or observation.mask is None:
            return [None] * len(rows)
        own = self.actor.labels
        allowed = [list(itertools.compress(own, flags)) for flags in observation.mask.tolist()]
        baseline = self.decider.arms[-1]
        if baseline.actor.labels != own and (mask := baseline.reader(rows)[0].mask) is not None:
            for labels, flags in zip(allowed, mask.tolist(), strict=True):
                labels += [each for each in itertools.compress(baseline.actor.labels, flags) if each not in own]
        return allowed
