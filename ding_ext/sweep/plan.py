"""What a sweep is to do, and its folder."""

from __future__ import annotations

import itertools
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt

from ding_ext.algorithms.grids import Grid
from ding_ext.atomic import atomically
from ding_ext.config.files import Config, assigned
from ding_ext.errors import SettingError
from ding_ext.run import layout

VERSION = 2
_MOST_RUNS = 1000
#: A plan may come from anyone, so it holds only flags whose effect we know.
_FLAG = (
    r"^--((data|set|column|steps|time-limit|subset|query|ends)="
    r"|(bandit|trust-pickle|discrete|continuous|lagged|not-lagged)$)"
)


class Trial(BaseModel):
    #: Its folder within the sweep's.
    name: str = Field(pattern=r"^\w[\w.=+-]*$")
    policy: str
    settings: dict[str, str]
    seed: int
    #: Where `train` chooses: the updates of its present round, and of the next if it has yet to win a race for that.
    steps: PositiveInt | None = None
    full_steps: PositiveInt | None = None
    #: The updates between its checkpoints that are candidates.
    score_every: PositiveInt | None = None

    @property
    def title(self) -> str:
        return " ".join([self.policy, *_described(self.settings)])


class Plan(BaseModel):
    version: int = VERSION
    trials: list[Trial]
    #: The flags of `train` that all share.
    flags: list[Annotated[str, Field(pattern=_FLAG)]]
    imports: list[str] = []
    horizon: int | None = None
    discount: float | None = None
    every_checkpoint: bool = False
    env: str | None = None
    episodes: int | None = None
    #: The episodes for each candidate, where `episodes` is not given.
    episodes_each: PositiveInt = 5
    #: It is the sweep of a `train` with no policy, and then this has the updates that each run has been trained to.
    chooses: bool = False
    trained: dict[str, int | None] = {}
    #: Every run plays in `env` as it trains, and nothing is estimated.
    benchmark: bool = False
    #: For each `run:checkpoint`, the returns of the episodes played so far. Episode i has seed i for all.
    played: dict[str, list[float]] = {}
    chosen: str | None = None
    folder: Path = Field(Path(), exclude=True)

    @classmethod
    def at(cls, folder: Path) -> Plan:
        path = folder / layout.SWEEP
        if not path.is_file():
            raise SettingError(f"There is no sweep in {folder}.")
        return layout.validated(cls, {**layout.read_versioned(path, "sweep", VERSION), "folder": folder}, path)

    def save(self) -> None:
        with atomically(self.folder / layout.SWEEP) as draft:
            draft.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @property
    def overrides(self) -> dict[str, Any]:
        """For scoring."""
        return {"offline": self.model_dump(include={"horizon", "discount"}, exclude_none=True)}

    @property
    def trusts_pickles(self) -> bool:
        return "--trust-pickle" in self.flags

    def assignments(self, trial: Trial) -> Config:
        """Return what `--set` gives one of its runs."""
        shared = [flag.removeprefix("--set=") for flag in self.flags if flag.startswith("--set=")]
        return assigned([*shared, *(f"{key}={value}" for key, value in trial.settings.items())])

    def is_trained(self, trial: Trial) -> bool:
        is_due = self.chooses and self.trained.get(trial.name, 0) != trial.steps
        return not is_due and layout.checkpoint_path(self.folder / trial.name, "final").exists()

    def trial_of(self, run: Path) -> Trial:
        return next(trial for trial in self.trials if trial.name == run.name)

    def checkpoints(self, run: Path) -> list[str | None]:
        """The names of a run's candidates, oldest first. None stands for all its checkpoints."""
        trial = self.trial_of(run)
        if self.every_checkpoint:
            return [None]
        if not (trial.score_every and trial.steps):
            return ["final"]
        updates = range(2 * trial.score_every, trial.steps - trial.score_every + 1, trial.score_every)
        names = [f"iteration_{update}" for update in updates]
        return [*(name for name in names if layout.checkpoint_path(run, name).exists()), "final"]

    def begun(self) -> list[Path]:
        return [run for trial in self.trials if ((run := self.folder / trial.name) / layout.MARKER).exists()]

    def following(self, earlier: Plan) -> Plan:
        """This plan, with what the earlier one has done. It may add runs or episodes, but not change the runs."""
        if self.flags != earlier.flags:
            changed = sorted(set(self.flags) ^ set(earlier.flags)) or ["their order"]
            raise SettingError(f"{self.folder} holds a sweep with other flags ({changed[0]}). Name another folder.")
        same = (self.env, self.horizon, self.discount) == (earlier.env, earlier.horizon, earlier.discount)
        if self.chooses != earlier.chooses:
            raise SettingError(f"{self.folder} holds the runs of another command. Name another folder.")
        if self.chooses and {each.name for each in self.trials} == {each.name for each in earlier.trials}:
            changes = {"env": self.env, "imports": self.imports, "played": earlier.played if same else {}}
            return earlier.model_copy(update=changes)
        if self.chooses:
            raise SettingError(f"{self.folder} holds other candidates, as for another seed. Name another folder.")
        known = {trial.name: trial for trial in earlier.trials}
        if clashes := [trial.name for trial in self.trials if known.get(trial.name, trial) != trial]:
            raise SettingError(f"{self.folder / clashes[0]} is a run with other settings. Name another folder.")
        return self.model_copy(update={"played": earlier.played if same else {}})


def _described(settings: dict[str, str]) -> list[str]:
    return [f"{key.rpartition('.')[2]}={value}" for key, value in settings.items()]


def trial_name(policy: str, settings: dict[str, str], seed: int) -> str:
    parts = [policy, *_described(settings), f"seed{seed}"]
    return re.sub(r"[^\w.=+-]+", "_", "-".join(parts), flags=re.ASCII)[-200:]


def trials_of(grid: Grid, seeds: int) -> list[Trial]:
    trials: dict[str, Trial] = {}
    for seed, (policy, axes) in itertools.product(range(seeds), grid):
        for values in itertools.product(*axes.values()):
            settings = dict(zip(axes, values, strict=True))
            name = trial_name(policy, settings, seed)
            trial = Trial(name=name, policy=policy, settings=settings, seed=seed)
            if trials.setdefault(name, trial) != trial:
                raise SettingError(f"Two runs would both be named {name}.")
            if len(trials) > _MOST_RUNS:
                raise SettingError(f"The grid has over {_MOST_RUNS:,} runs. Try fewer values at a time.")
    return list(trials.values())
