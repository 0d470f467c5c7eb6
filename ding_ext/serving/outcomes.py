"""What `POST /outcome` does: it checks what came of decisions, and adds that to the log."""

from collections.abc import Sequence
from typing import Any

from ding_ext.data.episodes.pieces import RESERVED
from ding_ext.data.formats.readers.names import USUAL
from ding_ext.data.formats.served import NEXT_OBS, POLICY_ID, REWARD, TERMINATED, TRUNCATED
from ding_ext.errors import DataError, suggestion
from ding_ext.serving.decisions import LONGEST_NAME, Answer, Decisions, as_json
from ding_ext.serving.log import LogWriter
from ding_ext.spec.labels import tidy

ACCEPTED, DUPLICATE, REFUSED = "accepted", "duplicate", "refused"
MOST_VALUES = 32
#: A log holds float32.
_LARGEST = 1e38


class Outcomes:
    def __init__(self, decisions: Decisions) -> None:
        self._decisions, spec = decisions, decisions.spec
        objective, sign = spec.objective, -1 if spec.objective.cost else 1
        #: The names that the reward may come under, each with its sign.
        self._signs = {REWARD: 1, **({"cost": -1} if objective.cost else {}), objective.name: sign}
        columns = [*(each.name for each in spec.features), *decisions.action_columns, *decisions.episode_columns]
        columns += [objective.name, *((spec.mask.name, *spec.mask.columns) if spec.mask else ())]
        #: The limited columns that a decision does not hold already.
        self.limited = [each.name for each in objective.limits if tidy(each.name) not in map(tidy, columns)]
        self._known = [*self._signs, *self.limited, TERMINATED, TRUNCATED, NEXT_OBS]
        self._spellings = {tidy(name): name for name in self._known}
        usual = (name for role, names in USUAL.items() if role not in ("cost", "discount") for name in (role, *names))
        self._taken = {"", POLICY_ID, *RESERVED, *usual, *map(tidy, columns)}

    def __call__(self, log: LogWriter, outcomes: Sequence[Any]) -> list[Answer]:
        """Give each outcome's status. Call it within a transaction."""
        return [self._add(log, each) for each in outcomes]

    def _add(self, log: LogWriter, outcome: Any) -> Answer:
        given = outcome.pop("id", None) if isinstance(outcome, dict) else None
        decision_id = given[:LONGEST_NAME] if isinstance(given, str) else None
        try:
            if decision_id is None:
                raise DataError("An outcome is an object with the id of a decision, as text.")
            values = self._values(outcome)
            if values.keys().isdisjoint(self._known):  # its number may be the reward, under another name
                hint = next(filter(None, map(self._hint, values)), "")
                if hint or not values or not log.has_reward(decision_id):
                    raise DataError(f"The outcome has no {self._decisions.spec.objective.name}.{hint}")
            is_new = log.add_outcome(decision_id, values)
        except DataError as error:
            return {"id": decision_id, "status": REFUSED, "error": str(error)}
        return {"id": decision_id, "status": ACCEPTED if is_new else DUPLICATE}

    def _values(self, outcome: dict[str, Any]) -> dict[str, float | str]:
        """Under the log's names. Null, and a flag that is not set, say nothing."""
        if len(outcome) > MOST_VALUES or max(map(len, outcome), default=0) > LONGEST_NAME:
            raise DataError(f"An outcome has up to {MOST_VALUES} values, named in up to {LONGEST_NAME} characters.")
        values: dict[str, float | str] = {}
        for given, cell in outcome.items():
            name = given if given in self._known else self._spellings.get(tidy(given), given)
            if name not in self._known and tidy(name) in self._taken:
                raise DataError(f"An outcome cannot have {name}. It takes {', '.join(self._known)} and other numbers.")
            if cell is not None and (value := self._value(name, cell)) is not None:
                stored = REWARD if name in self._signs else name
                if values.setdefault(stored, value) != value:
                    raise DataError(f"The outcome gives its {stored} twice, differently.")
        return values

    def _value(self, name: str, cell: Any) -> float | str | None:
        if name in (TERMINATED, TRUNCATED):
            if cell not in (0, 1):
                raise DataError(f"{name} is true or false, not {as_json(cell):.40}.")
            return 1 if cell else None
        if name == NEXT_OBS:
            try:
                return as_json(self._decisions.as_logged(cell))
            except DataError as error:
                raise DataError(f"{NEXT_OBS} cannot be read. {error}") from None
        if not isinstance(cell, int | float) or not -_LARGEST < cell < _LARGEST:
            shown = cell if isinstance(cell, float) else f"{as_json(cell):.40}"
            raise DataError(f"{name} is a finite number below {_LARGEST:g}, not {shown}.{self._hint(name)}")
        return float(cell) * self._signs.get(name, 1) + 0.0

    def _hint(self, name: str) -> str:
        return "" if name in self._known else suggestion(name, self._known, likeness=0.75)
