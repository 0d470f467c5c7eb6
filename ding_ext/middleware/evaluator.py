"""Evaluates the policy now and then, in the learner's process or in processes of its own."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ding.framework import task

from ding_ext.acting.environments import EnvSource
from ding_ext.algorithms.base import Algorithm
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.sources.iterables import BatchIterable, yields_batches
from ding_ext.distributed.messages import SNAPSHOTS
from ding_ext.distributed.snapshots import WeightSender
from ding_ext.errors import JobError, RunError, SettingError
from ding_ext.evaluation.evaluation import Evaluation, OwnMetrics
from ding_ext.evaluation.history import History, Share
from ding_ext.evaluation.ranking import value_of
from ding_ext.middleware.fetcher import InMemory, Streamed
from ding_ext.middleware.pipeline import EvaluationResult, Middleware, algorithms_of
from ding_ext.modules import SOLE, blamed, by_module, config_for, require_known
from ding_ext.protocols import Config, Context, Policies, PolicyLike, Predictor
from ding_ext.run.checkpoint import OURS, Checkpoint, modules_in, restore_all, snapshot
from ding_ext.settings import batch_size_of, lookup, settings_of
from ding_ext.spec.processor import Processor
from ding_ext.training.devices import move_to_own_gpu
from ding_ext.training.state import capture, restore

_PARTS = ("weights", "counters", "position")


class OfflineEvaluator(Middleware):
    """Scores the policy every `offline.eval_every` updates and on its final weights, and changes nothing in it.

    It gives losses, metrics and `offline.estimators` on `held_out`. With `env` or `offline.env` it also plays
    episodes, and `held_out` may be None. `env` is a Gymnasium id, a function that makes an environment, or DI-engine's
    env manager, whose functions are used. `metrics` maps names to functions of `(policy, batch)`.
    `reference` is a second policy to compare actions with. `fit_on` is a larger dataset for the estimators' models.

    Reads `ctx.train_iter`. In a step that has a result, writes `ctx.eval_value` (higher is better) and
    `ctx.eval_output` (every metric), and `ctx.last_eval_value` and `ctx.last_eval_iter`, which stay. The last is
    the update that the result belongs to: an earlier one, when evaluators run in other processes.
    """

    kind = "evaluator"

    def __init__(
        self,
        cfg: Config,
        policy: Policies,
        held_out: InMemory | Streamed | Mapping[str, InMemory | Streamed] | None,
        env: EnvSource | None = None,
        *,
        metrics: OwnMetrics | None = None,
        reference: Predictor | PolicyLike | Mapping[str, Predictor | PolicyLike] | None = None,
        fit_on: OfflineDataset | Mapping[str, OfflineDataset] | None = None,
    ) -> None:
        self.algorithms = algorithms_of(policy)
        data = dict.fromkeys(self.algorithms) if held_out is None else by_module(held_out, "held-out data")
        if SOLE in data and SOLE not in self.algorithms and yields_batches(held_out):
            timeout = settings_of(cfg).timeout
            sizes = {module: batch_size_of(config_for(cfg, module)) for module in self.algorithms}
            data = {module: BatchIterable(held_out, size, timeout, module=module) for module, size in sizes.items()}
        require_known(data, self.algorithms, "held-out data", "policy")
        evaluations = {}
        for module in data:
            own = config_for(cfg, module)
            others: Iterable[Any] = (
                each.get(module) if isinstance(each, Mapping) else each for each in (reference, fit_on)
            )
            with blamed(module):
                played = env or settings_of(own).env
                evaluations[module] = Evaluation(own, self.algorithms[module], data[module], played, metrics, *others)
        self._history = History(evaluations, settings_of(cfg))
        self._evaluated: int | None = None
        self._weights_number = 0
        self._every = _eval_every(cfg, next(iter(self.algorithms.values())))
        self._has_run = False
        self._sender: WeightSender | None = None
        super().__init__(cfg)

    @property
    def counters(self) -> dict[str, float]:
        """`rows`, `batches`, `rows_per_second` and `weights_number` of the last evaluation, and lifetime counts."""
        return dict(self._history.counters)

    def evaluate(self) -> dict[str, float]:
        """The metrics of the policy as it is now, worked out in this process."""
        share = self._history.run(self._pipeline.processors(self.algorithms))
        return self._history.add([share], self._weights_number)

    def state_dict(self, parts: Collection[str] = _PARTS) -> dict[str, Any]:
        """Any of `weights`, with their number, `counters`, and the `position` in the held-out data."""
        parts = [parts] if isinstance(parts, str) else parts
        if unknown := set(parts) - set(_PARTS):
            raise SettingError(f"The evaluator's state has no part {min(unknown)!r}. It has: {', '.join(_PARTS)}.")
        state: dict[str, Any] = {"counters": self.counters, "position": self._history.position}
        if "weights" in parts:
            modules = {module: capture(each.policy) for module, each in self.algorithms.items()}
            state["weights"] = {"number": self._weights_number, "modules": copy.deepcopy(modules)}
        return {name: state[name] for name in parts}

    def load_state_dict(self, state: Mapping[str, Any], force: bool = False) -> None:
        """The parts that are there. Weights go into the policy, unless they are older than its own and not forced."""
        weights = state.get("weights")
        if weights is not None and (force or weights["number"] >= self._weights_number):
            require_known(weights["modules"], self.algorithms, "weights", "policy")
            for module, saved in weights["modules"].items():
                restore(self.algorithms[module].policy, saved)
            self._weights_number = weights["number"]
        self._history.counters.update(state.get("counters", {}))
        self._history.position = state.get("position", self._history.position)

    def fingerprint(self) -> dict[str, str]:
        return {**self._history.fingerprint(), **super().fingerprint()}

    def describe(self) -> dict[str, Any]:
        return {"held_out": {module: each.held_out.origin() for module, each in self._history.evaluations.items()}}

    def on_start(self, ctx: Context) -> None:
        job = self._pipeline.job
        self._leads = not self._pipeline.serves and self._pipeline.learners.rank == 0
        if job is not None and job.roster.evaluators:
            if sum(isinstance(stage, OfflineEvaluator) for stage in self._pipeline.stages) > 1:
                raise JobError("A job with evaluator processes takes one OfflineEvaluator.")
            if self._pipeline.serves:
                for algorithm in self.algorithms.values():
                    move_to_own_gpu(algorithm, job, self._pipeline.learners)
            elif self._leads:
                self._sender = WeightSender(job, lambda each: {**each[OURS], "position": self._history.position})
        self._checked = not self._leads
        if self._history.out_of_patience:
            raise RunError("The last task.run stopped early, and so would this one. Raise offline.patience.")

    def on_step(self, ctx: Context) -> None:
        if self._pipeline.serves:
            return self._serve(ctx)
        self._has_run = True
        if not self._checked:  # not before the first batch, as a stream's scaling is fitted on it
            self._history.check(self._pipeline.processors(self.algorithms))
            self._checked = True
        self._weights_number = ctx.train_iter
        if self._leads:
            every = self._every
            on_final_weights = self._pipeline.is_last_step(ctx) and ctx.train_output is not None
            if ctx.train_iter // every > (self._evaluated or 0) // every or on_final_weights:
                self._evaluate(ctx)
            self._collect(ctx)
            if self._history.out_of_patience:
                task.finish = True

    def after_step(self, ctx: Context, last: bool) -> None:
        if last and self._leads and self._has_run:
            self._evaluate(ctx)
            self.on_finish()
            self._collect(ctx)

    def _evaluate(self, ctx: Context) -> None:
        if ctx.train_iter == self._evaluated:
            return
        self._evaluated = ctx.train_iter
        processors = self._pipeline.processors(self.algorithms)
        weights = copy.deepcopy(snapshot(self._cfg, self.algorithms, processors, ctx.train_iter))
        if self._sender is not None:
            self._sender.offer(weights)
        else:
            self._report(ctx, weights, [self._history.run(processors, advance=self._pipeline.advance)])

    def _collect(self, ctx: Context) -> None:
        for weights, shares in [] if self._sender is None else self._sender.collect():
            self._report(ctx, weights, shares)

    def _report(self, ctx: Context, weights: Checkpoint, shares: list[Share]) -> None:
        self._write(ctx, weights[OURS]["train_iter"], shares)
        self._history.note(ctx.eval_value)
        self._pipeline.evaluations.append(
            EvaluationResult(ctx.last_eval_iter, ctx.eval_value, dict(ctx.eval_output), weights)
        )

    def _write(self, ctx: Context, train_iter: int, shares: list[Share]) -> None:
        ctx.eval_output = self._history.add(shares, train_iter)
        ctx.eval_value = ctx.last_eval_value = value_of(ctx.eval_output, self.settings.best_by)
        ctx.last_eval_iter = train_iter

    def _serve(self, ctx: Context) -> None:
        """One snapshot a step, so that later middleware sees each; in this task's last step, all that remain."""
        job = self._pipeline.job
        assert job is not None
        learner, evaluators = job.roster.learners[0], job.roster.evaluators
        while (weights := job.receive(learner, SNAPSHOTS)) is not None:
            restore_all(self.algorithms, weights)
            self._history.position = max(self._history.position, weights["position"])
            processors = {module: Processor.from_state(own["scaler"]) for module, own in modules_in(weights).items()}
            share = self._history.run(processors, (evaluators.index(job.me.node), len(evaluators)), job.advance)
            job.send([learner], SNAPSHOTS, share)
            ctx.train_iter = self._weights_number = weights["train_iter"]
            if len(evaluators) == 1:
                self._write(ctx, ctx.train_iter, [share])
            if not self._pipeline.is_last_step(ctx):
                return
        self._pipeline.finish()

    def saved_state(self) -> dict[str, Any]:
        return {"evaluated": self._evaluated, **self._history.state()}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._evaluated = state["evaluated"]
        self._history.restore(state)
        if self._pipeline.learners.any(self._leads and self._history.out_of_patience)[0]:
            self._pipeline.stay_idle("stopped early. Raise offline.patience")

    def on_finish(self) -> None:
        if self._sender is not None:
            self._sender.finish()

    def close(self) -> None:
        self._history.close()
        if self._sender is not None:
            self._sender.stop()
            self._sender = None


def _eval_every(cfg: Config, algorithm: Algorithm) -> int:
    """DI-engine's own setting serves, if the user has changed it and has not set ours."""
    settings, name = settings_of(cfg), "eval.evaluator.eval_freq"
    theirs = lookup(cfg, f"policy.{name}", default=0)
    defaults: Config = getattr(type(algorithm.policy), "default_config", dict)()
    changed = theirs > 0 and theirs != lookup(defaults, name, default=settings.eval_every)
    return int(theirs) if changed and "eval_every" not in settings.model_fields_set else settings.eval_every
