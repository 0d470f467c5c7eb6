"""One evaluation of one policy, cut into units of work. A unit's metrics do not depend on who runs it."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ding_ext.acting.actor import Actor, Exploration
from ding_ext.acting.environments import EnvSource, name_of, require_source
from ding_ext.algorithms.acting import acts_plainly
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import treetensor
from ding_ext.algorithms.held_out import held_out_outputs
from ding_ext.algorithms.registry import algorithm_of
from ding_ext.data.dataset.mixing import alike
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.order import derived_seed
from ding_ext.errors import DataError, SettingError, suggestion, warn
from ding_ext.estimates import estimators_of, why_no_estimates
from ding_ext.evaluation.held_out import HeldBatch, are_sources, held_out_of
from ding_ext.evaluation.metrics import METRICS, Rows
from ding_ext.evaluation.ranking import PLAYED, SQUARE, Means
from ding_ext.models.fitting import Advance
from ding_ext.protocols import Config, PolicyLike, Predictor
from ding_ext.settings import ESTIMATORS, batch_size_of, discount_of, seed_of, settings_of
from ding_ext.spec.processor import Processor
from ding_ext.training.batches import BatchBuilder
from ding_ext.training.dry_run import dry_run
from ding_ext.training.outputs import scalars
from ding_ext.training.randomness import seeded
from ding_ext.training.speed.layers import patches_for_evaluating

#: A unit's place in the evaluation, its rows, and its means.
Unit = tuple[int, int, Means]
OwnMetrics = Mapping[str, Callable[[Any, Any], Any]]
_EPISODES_A_UNIT = 10
_LOSSES, _SELF_SUPERVISED = "losses", "self_supervised_loss"
_NAMES = [_LOSSES, _SELF_SUPERVISED, *METRICS]


class Evaluation:
    def __init__(
        self,
        cfg: Config,
        algorithm: Algorithm,
        held_out: Any,
        env: EnvSource | None = None,
        metrics: OwnMetrics | None = None,
        reference: Predictor | PolicyLike | None = None,
        fit_on: OfflineDataset | None = None,
    ) -> None:
        self.env, self.settings = env, settings_of(cfg)
        self._algorithm, self._own = algorithm, dict(metrics or {})
        # A policy to compare with needs only its eval mode.
        is_policy = reference is not None and not hasattr(reference, "predict")
        self._reference: Any = algorithm_of(reference, learns=False) if is_policy else reference  # type: ignore[arg-type]
        self._seed, self._gamma, self._build = seed_of(cfg), discount_of(cfg), BatchBuilder(cfg)
        self._data, self._fit_on = held_out, fit_on
        if are_sources(held_out) and all(isinstance(each, OfflineDataset | None) for each in held_out):
            same = alike([each for each in held_out if each is not None])
            self._data = OfflineDataset.join(same)
            held_out = held_out if self._build.wanted.spec else [each and same.pop(0) for each in held_out]
        settings = self.settings
        self._names = _NAMES if settings.metrics is None else settings.metrics
        asked = {*settings.estimators, (settings.best_by or "").lstrip("+-").rpartition("/")[2]}
        self._estimators = [name for name in ESTIMATORS if name in asked]
        self._check()
        # The built-in policies neither change nor draw noise when they only act, and guarding each batch costs.
        does_more = self._own or reference is not None or {_LOSSES, _SELF_SUPERVISED} & set(self._names)
        self._plain = settings.eval_mode == "inference" and not does_more and acts_plainly(algorithm)
        # Larger batches are quicker, and forward passes alone keep no activations.
        size = settings.eval_batch_size or max((8 if self._plain else 2) * batch_size_of(cfg), 256)
        self.held_out = held_out_of(held_out, size, self._build.wanted, settings.timeout)

    def _check(self) -> None:
        if self.env is not None:
            require_source(self.env)
        if self.env is not None and not adapter_of(self._algorithm).can_act:
            raise SettingError(f"To play {name_of(self.env)}, build the policy with enable_field=['learn', 'eval'].")
        if self._data is None and self.env is None:
            raise DataError("There is nothing to evaluate on. Pass held-out data, a Gymnasium id, or both.")
        if wrong := sorted(set(self._names) - set(_NAMES)):
            name = wrong[0]
            raise SettingError(f"There is no metric {name}.{suggestion(name, _NAMES)} There are: {', '.join(_NAMES)}.")
        if wrong := [name for name, function in self._own.items() if not callable(function)]:
            raise SettingError(f"The metric {wrong[0]} must be a function of (policy, batch).")
        if self._estimators and (reason := why_no_estimates(self._algorithm, self._data, self.settings)):
            raise SettingError(f"There can be no {self._estimators[0]} estimate. {reason}")

    def run(self, processor: Processor, position: int, share: tuple[int, int], advance: Advance) -> list[Unit]:
        """The units of one of several evaluators: `share` is its rank and their number."""
        algorithm, settings, done = self._algorithm, self.settings, []
        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(seeded(derived_seed(self._seed, position), algorithm.device))  # for the data's draws
            if settings.accelerate:
                stack.enter_context(patches_for_evaluating(algorithm))
            if isinstance(self._reference, Algorithm):
                stack.enter_context(dry_run(self._reference.policy))
            restore = stack.enter_context(dry_run(algorithm.policy, training=settings.eval_mode == "train"))
            units = enumerate(self._units(processor, position, advance))
            for place, (number, work) in itertools.islice(units, share[0], None, share[1]):
                if not self._plain or number < 0:
                    with seeded(derived_seed(self._seed, abs(number)), algorithm.device):
                        done.append((place, *work()))
                    restore()
                else:
                    done.append((place, *work()))
                advance()
        return done

    def _units(
        self, processor: Processor, position: int, advance: Advance
    ) -> Iterator[tuple[int, Callable[[], tuple[int, Means]]]]:
        """Each with a number to seed by, which is negative unless it is a batch."""
        for number, held in self.held_out.batches(position, self.settings.eval_batches):
            yield number, partial(self._on_rows, held, processor)
        episodes = range(self.settings.eval_episodes if self.env else 0)
        for first in episodes[::_EPISODES_A_UNIT]:
            yield -1 - first, partial(self._by_playing, episodes[first : first + _EPISODES_A_UNIT], processor, advance)
        if self._estimators:
            yield -1, partial(self._by_estimating, processor, advance)

    def _on_rows(self, held: HeldBatch, processor: Processor) -> tuple[int, Means]:
        algorithm = self._algorithm
        batch = held.for_policy(self._build, processor, algorithm.device)
        count = len(tree_leaves(batch)[0])
        adapter = adapter_of(algorithm)
        weight = int(adapter.batch(batch)["mask"].sum()) if adapter.target_return is not None else count
        rows, found = Rows(algorithm, held, batch, processor, self.settings, self._gamma, self._reference), {}
        for name in self._names:
            if name in METRICS and (values := METRICS[name](rows)) is not None:
                found.update(values if isinstance(values, dict) else {name: values})
            elif name in METRICS and self.settings.metrics is not None:
                raise SettingError(f"offline.metrics asks for {name}, which this policy and data cannot give.")
        own = dict(self._own)
        if _SELF_SUPERVISED in self._names and (loss := getattr(algorithm.model, f"compute_{_SELF_SUPERVISED}", None)):
            own[_SELF_SUPERVISED] = lambda _, batch: loss(batch)
        for name, function in own.items():
            values = function(algorithm.policy, tree_map_only(torch.Tensor, torch.clone, batch))
            found.update(values if isinstance(values, Mapping) else {name: values})
        means = {name: _mean_of(name, values, weight) for name, values in found.items()}
        if _LOSSES in self._names:  # last, as a policy may change its batch, and it updates its target networks
            outputs = scalars(held_out_outputs(algorithm, treetensor(batch) if isinstance(batch, dict) else batch))
            means = {**{name: (value, weight) for name, value in outputs.items() if "loss" in name}, **means}
        if held.source is not None:
            means.update({f"source_{held.source}/{name}": found for name, found in means.items()})
        return count, means

    def _by_playing(self, seeds: range, processor: Processor, advance: Advance) -> tuple[int, Means]:
        assert self.env is not None
        actor = Actor(self._algorithm, processor, self.settings, Exploration.in_evaluation(self.settings))
        returns = np.zeros(len(seeds))
        for index, step in actor.play(self.env, seeds):
            returns[index] += step["reward"]
            advance()
        return 0, {PLAYED: (float(returns.mean()), len(seeds)), SQUARE: (float((returns**2).mean()), len(seeds))}

    def _by_estimating(self, processor: Processor, advance: Advance) -> tuple[int, Means]:
        actor = Actor(self._algorithm, processor, self.settings)
        estimators = estimators_of(actor, self._data, self._fit_on, self._gamma, self._seed, advance)
        means: Means = {}
        for name in self._estimators:
            found = estimators.estimate(name)
            if not found.trusted:
                warn(f"The log cannot support the {name} estimate. {' '.join(found.warnings)}")
            for key, value in ((name, found.value), (f"{name}_low", found.low), (f"{name}_high", found.high)):
                means[key] = (value if found.trusted and value is not None else math.nan, 1)
        return 0, means


def _mean_of(name: str, values: Any, weight: int) -> tuple[float, float]:
    """From one number for the batch, or one for each row that counts."""
    try:
        values = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise SettingError(f"The metric {name} gave a {type(values).__name__}, not a number or a tensor.") from None
    return values.double().mean().item(), len(values) if values.ndim else weight
