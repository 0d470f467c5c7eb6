"""The models of one log, fitted together: its dynamics, with the history that those need, and its logging policy."""

import hashlib
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from ding_ext.models.behaviour import BehaviourPolicy
from ding_ext.models.dynamics import Dynamics, Steps
from ding_ext.models.encoded import EncodedLog
from ding_ext.models.fitting import BATCH, Stages, fit_once
from ding_ext.models.history import errors_by_length, policy_length, useful_length
from ding_ext.models.limited import LimitedColumns
from ding_ext.models.outliers import standardiser

#: Raise this whenever the same log would give other models or results, so that cached ones are not used.
METHOD = 5
_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 20, 400, 4500


def default_width(rows: int) -> int:
    return 96 if rows > 10_000 else 64


def default_updates(rows: int) -> int:
    return min(max(_EPOCHS * rows // BATCH, _FEWEST_UPDATES), _MOST_UPDATES)


def _errors(log: EncodedLog, dynamics: Dynamics, steps: Steps) -> Tensor:
    """At the log's sample, out of fold. `dynamics` were fitted to `steps`."""
    padded, places = log.by_fold(log.sample())
    return dynamics.errors(steps.at(padded))[places]


def _errors_by_length(log: EncodedLog, errors: Tensor) -> dict[int, Tensor]:
    """Those are of a model that has no earlier steps."""
    history, rows = log.history(0), log.sample()
    state, action, _, next_state, _ = log.steps.at(rows)
    inputs = torch.cat([history.encoder(state), log.actions.encode(action)], 1)
    return errors_by_length(history, history.step(state, action, next_state), log.timesteps[rows], inputs, errors)


def history_for_policy(log: EncodedLog) -> int:
    """By a quick model of the present alone. It draws from torch's global generator."""
    history = log.history(0)
    steps = log.with_history(history)
    dynamics = Dynamics(history, log.rewards, log.coding.irregular, steps, default_width(0))
    dynamics.fit(steps, log.weights, log.folds, _FEWEST_UPDATES, lambda: None)
    return policy_length(_errors_by_length(log, _errors(log, dynamics, steps)))


class LearnedModels:
    """It draws from torch's global generator."""

    def __init__(
        self, log: EncodedLog, updates: int | None, device: torch.device, stages: Stages, cache: Path | None
    ) -> None:
        """Fit the models to `log`, unless the file `cache` has them."""
        self.log, self.device, self._stages = log, device, stages
        self._width = default_width(len(log.data))
        self._updates = updates or default_updates(len(log.data))
        times = log.data.episode_times, *(clock.logged.numpy() for clock in log.clocks)
        inputs = METHOD, log.data.checksum(), self._updates, [each.tobytes() for each in times if each is not None]
        key = hashlib.sha256(repr(inputs).encode() + log.limited.numpy().tobytes()).hexdigest()
        fitted = fit_once(self._fit, cache, key)
        self._build(*fitted.pop("history").tolist()).load_state_dict(fitted)

    def _build(self, length: int, *clocks: int) -> nn.Module:
        log, history = self.log, self.log.history(length, *clocks)
        #: The places of the log's clocks that the models read.
        self.clocks = clocks
        #: The log's steps, with their history.
        self.steps = log.with_history(history)
        self.dynamics = Dynamics(history, log.rewards, log.coding.irregular, self.steps, self._width)
        self.behaviour = self._new_behaviour(0)
        self.limited = LimitedColumns(history, log.limited) if log.limited.shape[1] else None
        return nn.ModuleList(filter(None, [self.dynamics, self.behaviour, self.limited])).to(self.device)

    def _new_behaviour(self, conditions: int) -> BehaviourPolicy:
        inputs = conditions + self.dynamics.history.size + self.dynamics.encoder.outputs
        return BehaviourPolicy(inputs, self.dynamics.actions, self._width, self.dynamics.encoder).to(self.device)

    def _fit(self) -> dict[str, Tensor]:
        log = self.log

        def with_dynamics(label: str, length: int, *clocks: int) -> nn.Module:
            models = self._build(length, *clocks)
            self.dynamics.fit(self.steps, log.weights, log.folds, self._updates, self._stages(label, self._updates))
            return models

        models = with_dynamics("Learning models of the log", 0)
        errors = _errors(log, self.dynamics, self.steps)
        if clocks := [place for place, clock in enumerate(log.clocks) if clock.explains(errors, log.sample())]:
            models = with_dynamics("Learning them again, with the age or the date", 0, *clocks)
            errors = _errors(log, self.dynamics, self.steps)
        if length := useful_length(_errors_by_length(log, errors)):
            models = with_dynamics(f"Learning them again, with the last {length} steps", length, *clocks)
        self._fit_behaviour(self.behaviour, self.steps.state, "Cloning the log's policy")
        if self.limited is not None:
            self.limited.fit(self.steps, log.limited, log.weights, log.folds, self._updates, self._stages)
        return {**models.state_dict(), "history": torch.tensor([length, *clocks])}

    def _fit_behaviour(self, model: BehaviourPolicy, state: Tensor, label: str) -> None:
        updates = self._updates // 3 + 100
        model.fit(state, self.steps.action, self.log.weights, updates, self._stages(label, updates))

    @cached_property
    def behaviour_by_return(self) -> tuple[BehaviourPolicy, Tensor]:
        """A model of the logging policy that is also given its episode's return, and those (episodes, 1) returns."""
        returns = torch.tensor(self.log.returns, dtype=torch.float32)[:, None]
        returns = standardiser(returns)(returns)
        model = self._new_behaviour(1)
        state = torch.cat([returns[self.log.episodes], self.steps.state], 1)
        self._fit_behaviour(model, state, "Cloning the log's policies by return")
        return model, returns
