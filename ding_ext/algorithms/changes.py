"""Makes a policy follow its config: settings that have a schedule, and those that are changed during a run."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from ding_ext.algorithms import holders
from ding_ext.algorithms.holders import Holder
from ding_ext.algorithms.schedules import Scheduled, value_after
from ding_ext.algorithms.settings import check_value, put, sections_of, start_schedules
from ding_ext.errors import SettingError, suggestion

#: The algorithm's attribute for the changes that were made by hand, so that checkpoints hold them.
_SAVED = "_changed_settings"
#: The parts of the config that belong to DI-engine's own learner and collectors.
_NOT_OURS = ("collect.", "eval.", "other.", "learn.learner.")
_OF_BATCHES = ("batch_size", "nstep", "rtg_scale")
#: Of DI-engine's policies: the settings that they, or our updates for them, read from the config each time.
_READ_LIVE = ("learn.target_update_freq", "learn.kl_weight", "learn.noise_range.min", "learn.noise_range.max")


class Changes:
    """A new value goes into the config, and into each holder: a place where the policy has copied the setting."""

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter
        self._declared = adapter.algorithm_class.settings
        self._holders: dict[str, list[Holder]] = {}
        #: Why a setting cannot change, for those that cannot.
        self._fixed: dict[str, str] = {}
        #: The value that the policy has for each setting.
        self._values: dict[str, Any] = {}
        self._scheduled: list[str] = []
        self._tensors: dict[str, Tensor] = {}
        self._sections: list[dict[str, Any]] = []
        self._seen: list[Any] = []
        self._known: set[str] = set()
        self._running = self._has_run = False

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Find the holders: those of the policy, and those that the algorithm's `set_up` makes inside the block."""
        adapter = self._adapter
        with holders.noting_reads(adapter.cfg, self._declared) as reads:
            yield
        self._values = self._read()
        for name in self._values:
            kept = [holders.holding(adapter, "algorithm", each) for each in reads[name] if type(each) is float]
            own = [] if adapter.is_declared else self._in_policy(name)
            self._holders[name] = [*own, *chain.from_iterable(kept)]
            if sum(map(bool, kept)) < len(reads[name]):
                self._fixed[name] = "set_up has built something from it. Read it from self.cfg in the update instead"
            elif not adapter.is_declared and not self._holders[name] and not self._is_read_live(name):
                self._fixed[name] = f"{adapter.name} reads it only when it is built"
        self._note_config()
        self.advance()

    def start(self, chunked: bool) -> None:
        """Take what was changed before the run. A setting that cannot change later may still shape the batches."""
        self._running = False
        self.notice()
        self._running = self._has_run = True
        self._fixed["learn.ensemble_updates"] = "the ensemble is fitted before the first update"
        if chunked or self._adapter.cfg.get("nstep", 1) != 1:
            reason = "the rewards of several steps are added up with it as batches are made"
            self._fixed.update(dict.fromkeys(("discount_factor", "learn.discount_factor"), reason))
        for name in self._scheduled:
            self._require_changeable(name)

    def stop(self) -> None:
        self._running = False

    @property
    def has_schedules(self) -> bool:
        return bool(self._scheduled)

    def notice(self) -> None:
        """Before an update: follow or refuse what was changed in the config."""
        now = self._contents()
        if len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return
        if self._running:
            self._refuse_new_names()
        start_schedules(self._declared, self._adapter.cfg)
        for name, value in self._read().items():
            before = self._values.get(name)
            if _stored(value) == _stored(before):
                continue
            if not self._running and not isinstance(value, Scheduled) and self._obstacle(name, value):
                self._values[name] = value
                continue
            self._require_changeable(name, value)
            if name in self._declared:
                check_value(name, self._declared[name], value)
            self._write(name, value)
            attributes = vars(self._adapter.algorithm)
            if self._has_run or name in attributes.get(_SAVED, ()):
                attributes.setdefault(_SAVED, {})[name] = _stored(value)
        self._note_config()
        self.advance()

    def undo(self) -> None:
        """Take back what has been assigned and not yet followed, but for settings that checkpoints do not restore."""
        for name, value in self._values.items():
            if self._obstacle(name, value) is None:
                put(self._adapter.cfg, name, value)

    def advance(self) -> None:
        """Give each scheduled setting its value for the next update."""
        for name in self._scheduled:
            before = self._values[name]
            value = value_after(before.schedule, self._adapter.update_count, isinstance(before, int))
            self._write(name, before if value == before else value)
        if self._scheduled:
            self._seen = self._contents()

    def restored(self) -> None:
        """After a checkpoint is loaded: bring the config to where it was then."""
        self.notice()
        for name, value in vars(self._adapter.algorithm).get(_SAVED, {}).items():
            put(self._adapter.cfg, name, value)
            start_schedules(self._declared, self._adapter.cfg)
            self._write(name, self._read()[name])
        self._note_config()
        self.advance()

    @contextmanager
    def as_tensors(self) -> Iterator[None]:
        """Inside, each scheduled float is a tensor, always the same one, so that a recorded update follows it."""
        names = [name for name in self._scheduled if name in self._declared and self._declared[name].is_real]
        device = self._adapter.device
        for name in names:
            if name not in self._tensors or self._tensors[name].device != device:
                self._tensors[name] = torch.zeros((), dtype=torch.float32, device=device)
            self._show(name, self._tensors[name].fill_(self._values[name]))
        try:
            yield
        finally:
            for name in names:
                self._show(name, self._values[name])

    def _show(self, name: str, value: Any) -> None:
        """Optimisers are left out, as a replay reads their options at each step."""
        adapter = self._adapter
        put(adapter.cfg, name, value)
        for holder in self._holders.get(name, ()):
            held = holders.tensor_in(adapter, holder)
            if not holders.is_optimizers(adapter, holder) and (held is None or held is self._tensors[name]):
                holders.write(adapter, holder, value if isinstance(value, Tensor) else float(value))

    def _write(self, name: str, value: Any) -> None:
        self._values[name] = value
        put(self._adapter.cfg, name, value)
        number = _plain_number(value)
        for holder in self._holders.get(name, ()):
            if (tensor := holders.tensor_in(self._adapter, holder)) is None:
                holders.write(self._adapter, holder, number)
            else:
                tensor.fill_(number)

    def _read(self) -> dict[str, Any]:
        """Return the declared settings and all numbers."""
        return {
            name: value
            for name, value in self._entries().items()
            if name in self._declared or (isinstance(value, Real) and not isinstance(value, bool))
        }

    def _entries(self) -> dict[str, Any]:
        return {
            prefix + key: value
            for prefix, section in sections_of(self._adapter.cfg).items()
            for key, value in section.items()
            if isinstance(key, str) and not f"{prefix}{key}.".startswith(_NOT_OURS)
        }

    def _refuse_new_names(self) -> None:
        """A policy class of the user's own may read any name."""
        adapter = self._adapter
        if not adapter.is_declared and not type(adapter.policy).__module__.startswith(("ding.", "ding_ext.")):
            return
        if new := self._entries().keys() - self._known:
            name, known = f"policy.{min(new)}", [f"policy.{each}" for each in sorted(self._known)]
            raise SettingError(f"{name} was assigned during a run, but is no setting.{suggestion(name, known)}")

    def _contents(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._sections)))

    def _note_config(self) -> None:
        self._sections = list(sections_of(self._adapter.cfg).values())
        self._seen = self._contents()
        self._known = {*self._declared, *self._entries()}
        self._scheduled = [name for name, value in self._values.items() if isinstance(value, Scheduled)]
        for name in self._scheduled:
            self._require_changeable(name)

    def _in_policy(self, name: str) -> list[Holder]:
        adapter, value = self._adapter, self._values[name]
        if name == "learn.alpha" and getattr(adapter.policy, "_auto_alpha", False):
            self._fixed[name] = "it is only the first temperature, unless policy.learn.auto_alpha is false"
        # Two settings with one default are one object, and an attribute could then be a copy of either.
        is_unique = isinstance(value, float) and sum(each is value for each in self._values.values()) == 1
        found = holders.holding(adapter, "policy", value) if is_unique else []
        return list(dict.fromkeys([*holders.in_di_engine(adapter, name), *found]))

    def _is_read_live(self, name: str) -> bool:
        """A policy of the user's own is taken to read the settings that its update names."""
        code = getattr(getattr(self._adapter.policy, "_forward_learn", None), "__code__", None)
        is_own = code is not None and self._adapter.overrides("_forward_learn")
        named = (*code.co_names, *code.co_consts) if is_own and code else ()
        in_algorithm = name in self._declared and not self._adapter.algorithm_class.__module__.startswith("ding_ext.")
        return name in _READ_LIVE or in_algorithm or name.rpartition(".")[2] in named

    def _obstacle(self, name: str, value: Any) -> str | None:
        kept = self._holders.get(name, [])
        schedulers = [holders.scheduler_of(self._adapter, holder) for holder in kept]
        if name.rpartition(".")[2] in _OF_BATCHES:
            return "batches are made with it"
        if name.startswith("model.") and not kept:
            return "the model is built from it"
        if not all(isinstance(scheduler, LambdaLR | None) for scheduler in schedulers):
            return "a torch scheduler sets that rate"
        if kept and value is None:
            return "it cannot be turned off once the policy is built"
        return self._fixed.get(name)

    def _require_changeable(self, name: str, value: Any = 0) -> None:
        if (reason := self._obstacle(name, value)) is not None:
            raise SettingError(f"policy.{name} cannot follow a schedule, or change during a run: {reason}.")


def _plain_number(value: Any) -> Any:
    if not isinstance(value, Real) or isinstance(value, bool):
        return value
    return int(value) if isinstance(value, int) else float(value)


def _stored(value: Any) -> Any:
    return str(value.schedule) if isinstance(value, Scheduled) else _plain_number(value)
