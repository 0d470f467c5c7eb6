"""Evaluates the policy now and then, in the learner's process or in processes of its own."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

from ding.framework import task
from ding.framework.task import Role

from ding_ext.data.scaling import Scaler
from ding_ext.distributed.job import Job
from ding_ext.distributed.snapshots import SnapshotCourier, answer_snapshot, next_snapshot
from ding_ext.errors import JobError, SettingError
from ding_ext.evaluation.figures import value_of
from ding_ext.evaluation.series import Series, Share
from ding_ext.evaluation.trial import OwnMetrics, Trial
from ding_ext.middleware.part import Part
from ding_ext.middleware.pipeline import Evaluation
from ding_ext.modules import blamed, by_module, config_for, require_known
from ding_ext.policy.access import move_to_own_gpu, policy_of
from ding_ext.policy.state import capture, restore
from ding_ext.run.checkpoint import OURS, Checkpoint, modules_in, restore_all, snapshot
from ding_ext.settings import settings_of

_PARTS = ("weights", "counters", "position")


class OfflineEvaluator(Part):
    """Scores the policy every `offline.eval_every` updates and on its final weights, and changes nothing in it.

    It gives losses, metrics and `offline.estimators` on `held_out`. With a Gymnasium id, as `env` or `offline.env`,
    it also plays episodes, and `held_out` may be None. `metrics` maps names to functions of `(policy, batch)`.
    `reference` is a second policy to compare actions with. `fit_on` is a larger dataset for the estimators' models.

    Reads `ctx.train_iter`. In a step that has a result, writes `ctx.eval_value` (higher is better) and
    `ctx.eval_output` (every figure), and `ctx.last_eval_value` and `ctx.last_eval_iter`, which stay. The last is
    the update that the result belongs to: an earlier one, when evaluators run in other processes.
    """

    _role, _stage = Role.EVALUATOR, 2

    def __init__(
        self,
        cfg: Mapping[str, Any],
        policy: Any,
        held_out: Any,
        env: str | None = None,
        *,
        metrics: OwnMetrics | None = None,
        reference: Any = None,
        fit_on: Any = None,
    ) -> None:
        self._policies = {module: policy_of(each) for module, each in by_module(policy, "policy").items()}
        data = dict.fromkeys(self._policies) if held_out is None else by_module(held_out, "held-out data")
        require_known(data, self._policies, "held-out data", "policy")
        trials = {}
        for module in data:
            own = config_for(cfg, module)
            others = (each.get(module) if isinstance(each, Mapping) else each for each in (reference, fit_on))
            with blamed(module):
                played = env or settings_of(own).env
                trials[module] = Trial(own, self._policies[module], data[module], played, metrics, *others)
        self._series = Series(trials, settings_of(cfg))
        self._evaluated: int | None = None
        self._weights_number = 0
        self._courier: SnapshotCourier[Checkpoint] | None = None
        super().__init__(cfg)

    @property
    def counters(self) -> dict[str, float]:
        """`rows`, `batches`, `rows_per_second` and `weights_number` of the last evaluation, and lifetime counts."""
        return dict(self._series.counters)

    def evaluate(self) -> dict[str, float]:
        """The figures of the policy as it is now, worked out in this process."""
        return self._series.add([self._series.run(self._scalers_now())], self._weights_number)

    def state_dict(self, parts: Collection[str] = _PARTS) -> dict[str, Any]:
        """Any of `weights`, with their number, `counters`, and the `position` in the held-out data."""
        if unknown := set(_listed(parts)) - set(_PARTS):
            raise SettingError(f"The evaluator's state has no part {min(unknown)!r}. It has: {', '.join(_PARTS)}.")
        state: dict[str, Any] = {"counters": self.counters, "position": self._series.position}
        if "weights" in parts:
            modules = {module: capture(policy) for module, policy in self._policies.items()}
            state["weights"] = {"number": self._weights_number, "modules": copy.deepcopy(modules)}
        return {name: state[name] for name in _listed(parts)}

    def load_state_dict(self, state: Mapping[str, Any], force: bool = False) -> None:
        """The parts that are there. Weights go into the policy, unless they are older than its own and not forced."""
        weights = state.get("weights")
        if weights is not None and (force or weights["number"] >= self._weights_number):
            require_known(weights["modules"], self._policies, "weights", "policy")
            for module, saved in weights["modules"].items():
                restore(self._policies[module], saved)
            self._weights_number = weights["number"]
        self._series.counters.update(state.get("counters", {}))
        self._series.position = state.get("position", self._series.position)

    def _scalers_now(self) -> dict[str, Scaler]:
        return self._pipeline.scalers(self._policies)

    def _facts(self) -> dict[str, str]:
        return {**self._series.fingerprint(), **super()._facts()}

    def _describe(self) -> dict[str, Any]:
        return {"held_out": {module: trial.origin() for module, trial in self._series.trials.items()}}

    def _start(self, ctx: Any) -> None:
        job = self._pipeline.job
        self._serves = job is not None and not job.is_learner
        self._leads = not self._serves and self._pipeline.learners.rank == 0
        if job is not None and job.roster.evaluators:
            if sum(isinstance(part, OfflineEvaluator) for part in self._pipeline.parts) > 1:
                raise JobError("A job with evaluator processes takes one OfflineEvaluator.")
            if self._serves:
                for policy in self._policies.values():
                    move_to_own_gpu(policy, job.local_rank)
            elif self._leads:
                self._courier = SnapshotCourier(job, lambda each: {**each[OURS], "position": self._series.position})
        self._checked = not self._leads

    def _step(self, ctx: Any) -> None:
        if self._serves:
            return self._serve(ctx)
        if not self._checked:  # not before the first batch, as a stream's scaling is fitted on it
            self._series.check(self._scalers_now())
            self._checked = True
        self._weights_number = ctx.train_iter
        if self._leads:
            every = self._settings.eval_every
            on_final_weights = self._pipeline.is_last_step(ctx) and ctx.train_output is not None
            if ctx.train_iter // every > (self._evaluated or 0) // every or on_final_weights:
                self._evaluate(ctx)
            self._collect(ctx)
            if self._series.out_of_patience:
                task.finish = True

    def _after_step(self, ctx: Any, last: bool) -> None:
        if last and self._leads:
            self._evaluate(ctx)
            self._finish()
            self._collect(ctx)

    def _evaluate(self, ctx: Any) -> None:
        if ctx.train_iter == self._evaluated:
            return
        self._evaluated, scalers = ctx.train_iter, self._scalers_now()
        weights = copy.deepcopy(snapshot(self._cfg, self._policies, scalers, ctx.train_iter))
        if self._courier is not None:
            self._courier.offer(weights)
        else:
            self._report(ctx, weights, [self._series.run(scalers, advance=self._advance)])

    def _collect(self, ctx: Any) -> None:
        for weights, shares in [] if self._courier is None else self._courier.collect():
            self._report(ctx, weights, shares)

    def _report(self, ctx: Any, weights: Checkpoint, shares: list[Share]) -> None:
        self._write(ctx, weights[OURS]["train_iter"], shares)
        self._series.note(ctx.eval_value)
        self._pipeline.evaluations.append(
            Evaluation(ctx.last_eval_iter, ctx.eval_value, dict(ctx.eval_output), weights)
        )

    def _write(self, ctx: Any, train_iter: int, shares: list[Share]) -> None:
        ctx.eval_output = self._series.add(shares, train_iter)
        ctx.eval_value = ctx.last_eval_value = value_of(ctx.eval_output, self._settings.best_by)
        ctx.last_eval_iter = train_iter

    def _serve(self, ctx: Any) -> None:
        """One snapshot a step, so that later middleware sees each; in this task's last step, all that remain."""
        job = self._pipeline.job
        assert job is not None
        while (weights := next_snapshot(job)) is not None:
            self._answer(ctx, job, weights)
            if not self._pipeline.is_last_step(ctx):
                return
        task.finish = True
        self._pipeline.finish()

    def _answer(self, ctx: Any, job: Job, weights: dict[str, Any]) -> None:
        restore_all(self._policies, weights)
        evaluators, series = job.roster.evaluators, self._series
        series.position = max(series.position, weights["position"])
        scalers = {module: Scaler(**saved["scaler"]) for module, saved in modules_in(weights).items()}
        share = series.run(scalers, (evaluators.index(job.me.node), len(evaluators)), self._advance)
        answer_snapshot(job, share)
        ctx.train_iter = self._weights_number = weights["train_iter"]
        if len(evaluators) == 1:
            self._write(ctx, ctx.train_iter, [share])

    def _advance(self) -> None:
        if self._pipeline.job is not None:
            self._pipeline.job.advance()

    def _state(self) -> dict[str, Any]:
        return {"evaluated": self._evaluated, **self._series.state()}

    def _restore(self, state: dict[str, Any]) -> None:
        self._evaluated = state["evaluated"]
        self._series.restore(state)
        if self._pipeline.learners.any(self._leads and self._series.out_of_patience)[0]:
            self._pipeline.stay_idle("stopped early. Raise offline.patience")

    def _finish(self) -> None:
        if self._courier is not None:
            self._courier.finish()

    def _close(self) -> None:
        self._series.close()
        if self._courier is not None:
            self._courier.stop()
            self._courier = None


def _listed(parts: Collection[str]) -> list[str]:
    return [parts] if isinstance(parts, str) else list(parts)
