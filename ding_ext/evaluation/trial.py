"""One evaluation of one policy, cut into units of work. A unit's figures do not depend on who runs it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ding_ext.data.order import derived_seed
from ding_ext.data.scaling import Scaler
from ding_ext.errors import DataError, SettingError, suggestion, warn
from ding_ext.evaluation.agent import Agent
from ding_ext.evaluation.estimates import estimate, why_no_estimates
from ding_ext.evaluation.figures import SQUARE, Tally
from ding_ext.evaluation.held_out import HeldBatch, held_out_of
from ding_ext.evaluation.metrics import METRICS, Rows
from ding_ext.evaluation.play import play
from ding_ext.policy.access import device_of, model_of
from ding_ext.policy.acting import acts_plainly, can_act, is_sequence_model
from ding_ext.policy.batches import Arrangement, for_policy, treetensor
from ding_ext.policy.held_still import held_still, losses
from ding_ext.policy.randomness import seeded
from ding_ext.policy.speed import quick_passes
from ding_ext.settings import ESTIMATORS, batch_size_of, discount_of, seed_of, settings_of

#: A unit's place in the evaluation, its rows, and its tally.
Unit = tuple[int, int, Tally]
OwnMetrics = Mapping[str, Callable[[Any, Any], Any]]
_EPISODES_A_UNIT = 10
_LOSSES, _SELF_SUPERVISED = "losses", "self_supervised_loss"


class Trial:
    def __init__(
        self,
        cfg: Mapping[str, Any],
        policy: Any,
        held_out: Any,
        env: str | None = None,
        metrics: OwnMetrics | None = None,
        reference: Any = None,
        fit_on: Any = None,
    ) -> None:
        self.env, self._settings = env, settings_of(cfg)
        self._policy, self._reference, self._own = policy, reference, dict(metrics or {})
        self._seed, self._gamma, self._arrange = seed_of(cfg), discount_of(cfg), Arrangement(cfg)
        self._data, self._fit_on = held_out, fit_on
        settings = self._settings
        self._names = [_LOSSES, _SELF_SUPERVISED, *METRICS] if settings.metrics is None else settings.metrics
        asked = {*settings.estimators, (settings.best_by or "").lstrip("+-").rpartition("/")[2]}
        self._estimators = [name for name in ESTIMATORS if name in asked]
        self._check()
        # DI-engine's own policies neither change nor draw noise when they only act, and guarding each batch costs.
        does_more = self._own or reference is not None or {_LOSSES, _SELF_SUPERVISED} & set(self._names)
        self._plain = settings.eval_mode == "inference" and not does_more and acts_plainly(policy)
        # Larger batches are quicker, and forward passes alone keep no activations.
        size = settings.eval_batch_size or max((8 if self._plain else 2) * batch_size_of(cfg), 256)
        self.held_out = (
            None if held_out is None else held_out_of(held_out, size, self._arrange.wanted, settings.timeout)
        )

    def _check(self) -> None:
        if self.env is not None and not isinstance(self.env, str):
            raise SettingError(f"env must be a Gymnasium id such as 'Pendulum-v1', not a {type(self.env).__name__}.")
        if self.env is not None and not can_act(self._policy):
            raise SettingError(f"To play {self.env}, build the policy with enable_field=['learn', 'eval'].")
        if self._data is None and self.env is None:
            raise DataError("There is nothing to evaluate on. Pass held-out data, a Gymnasium id, or both.")
        known = [_LOSSES, _SELF_SUPERVISED, *METRICS]
        for name in set(self._names) - set(known):
            raise SettingError(f"There is no metric {name}.{suggestion(name, known)} There are: {', '.join(known)}.")
        for name in (name for name, function in self._own.items() if not callable(function)):
            raise SettingError(f"The metric {name} must be a function of (policy, batch).")
        if self._estimators and (reason := why_no_estimates(self._policy, self._data)):
            raise SettingError(f"There can be no {self._estimators[0]} estimate. {reason}")

    def origin(self) -> dict[str, Any] | None:
        """How to load the held-out data again, if that is known."""
        return None if self.held_out is None else self.held_out.origin()

    def run(
        self, scaler: Scaler, position: int, share: tuple[int, int] = (0, 1), advance: Callable[[], None] = lambda: None
    ) -> list[Unit]:
        """The units of one of several evaluators: `share` is its rank and their number."""
        policy, settings, done = self._policy, self._settings, []
        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(seeded(derived_seed(self._seed, position), device_of(policy)))  # for the data's draws
            if settings.accelerate:
                stack.enter_context(quick_passes(policy))
            if hasattr(self._reference, "eval_mode"):
                stack.enter_context(held_still(self._reference))
            put_back = stack.enter_context(held_still(policy, training=settings.eval_mode == "train"))
            units = enumerate(self._units(scaler, position, advance))
            for place, (number, work) in itertools.islice(units, share[0], None, share[1]):
                if not self._plain or number < 0:
                    with seeded(derived_seed(self._seed, abs(number)), device_of(policy)):
                        done.append((place, *work()))
                    put_back()
                else:
                    done.append((place, *work()))
                advance()
        return done

    def _units(
        self, scaler: Scaler, position: int, advance: Callable[[], None]
    ) -> Iterator[tuple[int, Callable[[], tuple[int, Tally]]]]:
        """Each with a number to seed by, which is negative unless it is a batch."""
        for number, held in self.held_out.batches(position, self._settings.eval_batches) if self.held_out else ():
            yield number, partial(self._on_rows, held, scaler)
        episodes = range(self._settings.eval_episodes if self.env else 0)
        for first in episodes[::_EPISODES_A_UNIT]:
            yield -1 - first, partial(self._by_playing, episodes[first : first + _EPISODES_A_UNIT], scaler, advance)
        if self._estimators:
            yield -1, partial(self._by_estimating, scaler, advance)

    def _on_rows(self, held: HeldBatch, scaler: Scaler) -> tuple[int, Tally]:
        policy, device = self._policy, device_of(self._policy)
        batch = held.convert(scaler, held.raw())
        if device.type != "cpu":
            batch = tree_map_only(torch.Tensor, lambda values: values.to(device), batch)
        batch = self._arrange(batch) if isinstance(batch, dict) else batch
        count = len(tree_leaves(batch)[0])
        weight = int(for_policy(policy, batch)[-1].sum()) if is_sequence_model(policy) else count
        rows, found = Rows(policy, held, batch, scaler, self._settings, self._gamma, self._reference), {}
        for name in self._names:
            if name in METRICS and (values := METRICS[name](rows)) is not None:
                found.update(values if isinstance(values, dict) else {name: values})
            elif name in METRICS and self._settings.metrics is not None:
                raise SettingError(f"offline.metrics asks for {name}, which this policy and data cannot give.")
        own = dict(self._own)
        if _SELF_SUPERVISED in self._names and (loss := getattr(model_of(policy), f"compute_{_SELF_SUPERVISED}", None)):
            own[_SELF_SUPERVISED] = lambda _, batch: loss(batch)
        for name, function in own.items():
            values = function(policy, tree_map_only(torch.Tensor, torch.clone, batch))
            found.update(values if isinstance(values, Mapping) else {name: values})
        tally = {name: _tally(name, values, weight) for name, values in found.items()}
        if _LOSSES in self._names:  # last, as a policy may change its batch, and it updates its target networks
            own_losses = losses(policy, treetensor(batch) if isinstance(batch, dict) else batch)
            tally = {**{name: (value, weight) for name, value in own_losses.items()}, **tally}
        return count, tally

    def _by_playing(self, seeds: range, scaler: Scaler, advance: Callable[[], None]) -> tuple[int, Tally]:
        assert self.env is not None
        agent, settings = Agent(self._policy, scaler, self._settings), self._settings
        act = partial(agent._explore, noise=settings.eval_noise) if settings.eval_mode == "exploration" else agent._act
        returns = play(act, self.env, seeds, scaler.frames, advance)
        means = {"episode_return": returns.mean(), SQUARE: np.square(returns).mean()}
        return 0, {name: (float(mean), len(seeds)) for name, mean in means.items()}

    def _by_estimating(self, scaler: Scaler, advance: Callable[[], None]) -> tuple[int, Tally]:
        given = self._policy, self._data, self._fit_on, scaler, self._settings, self._gamma, self._seed, advance
        tally: Tally = {}
        for name, found in estimate(self._estimators, *given).items():
            if not found.trusted:
                warn(f"The log cannot support the {name} estimate. {' '.join(found.warnings)}")
            for key, value in ((name, found.value), (f"{name}_low", found.low), (f"{name}_high", found.high)):
                tally[key] = (value if found.trusted and value is not None else math.nan, 1)
        return 0, tally


def _tally(name: str, values: Any, weight: int) -> tuple[float, float]:
    """From one number for the batch, or one for each row that counts."""
    try:
        values = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise SettingError(f"The metric {name} gave a {type(values).__name__}, not a number or a tensor.") from None
    return values.double().mean().item(), len(values) if values.ndim else weight
