"""Decides for a batch of rows, by one policy or by a mixture with a baseline."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit, logit

from ding_ext.acting.actor import Actor
from ding_ext.acting.deciding.arm import Arm, form_of
from ding_ext.cells.arrays import array_of, columns_of, is_frame, plain
from ding_ext.cells.spelling import as_labels
from ding_ext.errors import SettingError
from ding_ext.spec.action_form import ActionForm
from ding_ext.spec.columns import Errors
from ding_ext.spec.inputs import Observation
from ding_ext.spec.labels import tidy

#: The most log odds that one step gives. More would not change a float.
_CERTAIN = 200.0


@dataclass
class Decisions:
    form: ActionForm
    #: (B, parts) in that form.
    chosen: np.ndarray
    #: NaN for a row with an error.
    propensity: np.ndarray
    familiar: np.ndarray
    errors: Errors
    #: The rows as the first policy has read them.
    observation: Observation
    #: (B,) flags; and the log of how much likelier each episode's actions so far are under the first policy.
    from_baseline: np.ndarray
    evidence: np.ndarray
    has_baseline: bool = False

    def actions(self) -> list[Any]:
        """For JSON. A row with an error has None."""
        actions = self.form.as_lists(self.chosen)
        for row in self.errors:
            actions[row] = None
        return actions

    def columns(self) -> dict[str, pa.Array]:
        """If the action has the name of one of our columns, it takes an underscore."""
        failed, places = np.zeros(len(self.chosen), bool), np.zeros(len(self.chosen), np.int32)
        failed[list(self.errors)] = True
        places[list(self.errors)] = np.arange(len(self.errors))
        ours = {"propensity": pa.array(self.propensity, mask=failed), "familiar": pa.array(self.familiar)}
        if self.has_baseline:
            ours["baseline"] = pa.array(self.from_baseline, mask=failed)
        reasons = [reason.encode(errors="replace").decode() for reason in self.errors.values()]
        ours["error"] = pa.array(reasons, pa.string()).take(pa.array(places, mask=~failed))
        actions = self.form.as_columns(self.chosen, failed)
        return {**{name + "_" * (name in ours): cells for name, cells in actions.items()}, **ours}

    def frame(self) -> pd.DataFrame:
        """Whole numbers stay so beside a missing one."""
        nullable = {pa.int64(): pd.Int64Dtype()} if self.errors else {}
        return pa.table(self.columns()).to_pandas(types_mapper=nullable.get)


class Decider:
    """It has a generator of its own, so call it from one thread at a time."""

    def __init__(
        self,
        actor: Actor,
        explore: float = 0.0,
        fallback: Any = "clone",
        baseline: Actor | None = None,
        share: float | None = None,
        seed: int | np.random.Generator | None = None,
    ) -> None:
        """With a `baseline`, the `actor` decides that `share` of the rows or episodes. Both explore."""
        if share is None and baseline is not None:
            raise SettingError("A baseline needs a share: how much the other policy decides, such as 0.1.")
        share = 1.0 if share is None else share
        for name, value in (("explore", explore), ("share", share)):
            if not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise SettingError(f"{name} must lie between 0 and 1, not {value!r}.")
        if baseline is None and share != 1:
            raise SettingError("A share needs a baseline, which decides the rest.")
        self.form = form_of(actor) if baseline is None else form_of(actor).joined(form_of(baseline))
        self.arms = [Arm(each, self.form, float(explore), fallback) for each in (actor, baseline) if each is not None]
        #: False for numbers that are not explored. They have a probability and no density, so no estimate can use it.
        self.logs_propensity = explore > 0 or not self.form.numbers
        self._share = share
        self._chains = not actor.reference.one_step
        try:
            self._random = np.random.default_rng(seed)
        except (TypeError, ValueError):
            raise SettingError(f"A seed is a whole number of at least 0, not {seed!r}.") from None
        fixed = [np.where(arm.high > arm.low, math.inf, arm.low)[self.form.numbers] for arm in self.arms]
        if explore and (fixed[0] != fixed[-1]).any():
            raise SettingError(
                "One policy's log never varies a number of the action, so the two have no common density."
            )

    def warm_up(self) -> None:
        """Make calls with one row quick. It takes a fraction of a second."""
        for arm in self.arms:
            arm.warm_up()

    def episodes_in(self, rows: Any, column: str | None = None) -> np.ndarray | None:
        """The rows' episode ids, if a baseline needs them. With no `column` named, those of the log are looked for."""
        names = self.arms[0].actor.reference.episode_columns if column is None else (column,)
        if len(self.arms) == 1:
            return None
        if (ids := ids_in(rows, names)) is None and column is not None:
            raise SettingError(f"The rows have no column {column}, which is to name their episodes.")
        return ids

    def decide(self, rows: Any, history: Any = None, episodes: Any = None, evidence: Any = None) -> Decisions:
        """`episodes` are the rows' ids, or None for a row that stands alone. `evidence` is what the last decision of
        each row's episode gave, or 0.
        """
        first = self.arms[0].propose(rows, history)
        chosen, errors, familiar = first.sample(self._random), first.errors, first.familiar
        count = len(chosen)
        if len(self.arms) == 1:
            propensity = np.ones(count) if first.draws is None else first.propensity(chosen)
            from_baseline, evidence = np.zeros(count, bool), np.zeros(count)
        else:
            second = self.arms[1].propose(rows, history)
            errors = {**second.errors, **errors}
            from_baseline, groups = self._assigned(count, episodes)
            chosen = np.where(from_baseline[:, None], second.sample(self._random), chosen)
            own, other = first.propensity(chosen), second.propensity(chosen)
            before, evidence = self._evidence(own, other, errors, groups, evidence)
            odds = logit(self._share) + before
            propensity = expit(odds) * own + expit(-odds) * other
        if errors:
            failed = list(errors)
            chosen[failed], propensity[failed], familiar[failed] = 0, np.nan, False
        has_baseline = len(self.arms) > 1
        return Decisions(
            self.form, chosen, propensity, familiar, errors, first.observation, from_baseline, evidence, has_baseline
        )

    def _assigned(self, count: int, episodes: Any) -> tuple[np.ndarray, np.ndarray]:
        """Flags for the baseline's rows, and a number for each row's episode, or -1.

        An id is hashed, so an episode keeps its policy across calls and restarts, and as the share grows.
        """
        levels = self._random.random(count)
        if episodes is None:
            return levels >= self._share, np.full(count, -1)
        if len(episodes) != count:
            raise SettingError(f"There are {count} rows, and {len(episodes)} episode ids.")
        groups, ids = (
            (np.zeros(1, int), episodes) if count == 1 and episodes[0] else pd.factorize(np.array(episodes, object))
        )
        digests = b"".join(blake2b(_spelled(each), digest_size=8).digest() for each in ids)
        hashed = np.append(np.frombuffer(digests, "<u8") >> 11, 0) / 2**53
        return np.where(groups < 0, levels, hashed[groups]) >= self._share, groups

    def _evidence(
        self, own: np.ndarray, other: np.ndarray, errors: Errors, groups: np.ndarray, earlier: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Before and after each row. An episode's actions show which policy it has, so its propensities go by that:
        their product is then the episode's true probability. One-step decisions are judged one by one, and have none.
        """
        if not self._chains:
            return np.zeros(len(own)), np.zeros(len(own))
        with np.errstate(divide="ignore", invalid="ignore"):
            steps = np.where(own == other, 0, np.log(own / other)).clip(-_CERTAIN, _CERTAIN)
        steps[list(errors)] = 0
        before = np.zeros(len(own)) if earlier is None else np.array(earlier, np.float64)
        if len(own) > 1:
            before += np.where(groups < 0, 0, pd.Series(steps).groupby(groups).cumsum().to_numpy() - steps)
        return before, before + steps


def ids_in(rows: Any, names: Sequence[str]) -> np.ndarray | None:
    """Each row's id as text, or None for a row with none; from these columns, if the rows have them."""
    if isinstance(rows, pa.Table | pa.RecordBatch):
        given = dict(zip(rows.schema.names, rows.columns, strict=True))
    elif isinstance(rows, list | tuple) and rows and all(isinstance(each, Mapping) for each in rows):
        given = columns_of(pd.DataFrame(list(rows), dtype=object))
    else:
        given = columns_of(rows) if is_frame(rows) else dict(rows) if isinstance(rows, Mapping) else {}
    given = {tidy(str(name)): cells for name, cells in given.items()}
    if not names or any(tidy(name) not in given for name in names):
        return None
    columns = [given[tidy(name)] for name in names]
    texts = [as_labels(plain(each if hasattr(each, "type") else array_of(pd.Series(each)))) for each in columns]
    ids = pc.binary_join_element_wise(*texts, ",").to_numpy(zero_copy_only=False)
    ids[ids == "," * (len(names) - 1)] = None
    return ids


def _spelled(episode: Any) -> bytes:
    """So that 7, 7.0 and "7" are one id."""
    return str(int(episode) if isinstance(episode, float) and episode.is_integer() else episode).encode(
        errors="replace"
    )
