"""Evaluates the policy now and then, in the learner's process or in processes of its own."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from ding.framework import task
from ding.framework.task import Role

from ding_ext.data.scaling import Scaler
from ding_ext.distributed.job import Job
from ding_ext.distributed.snapshots import SnapshotCourier, answer_snapshot, next_snapshot
from ding_ext.errors import JobError, SettingError
from ding_ext.evaluation.play import check_env
from ding_ext.evaluation.trial import Tally, Trial, figures_of, value_of
from ding_ext.middleware.part import Part
from ding_ext.middleware.pipeline import Evaluation
from ding_ext.policy.access import move_to_own_gpu, policy_of
from ding_ext.policy.acting import can_act
from ding_ext.policy.state import restore
from ding_ext.run.checkpoint import OURS, Checkpoint, snapshot
from ding_ext.settings import settings_of


class OfflineEvaluator(Part):
    """Scores the policy every `offline.eval_every` updates and on its final weights, and changes nothing in it.

    It gives the policy's losses and its action error or match on `held_out`. With a Gymnasium id, as `env` or
    `offline.env`, it also plays episodes, and `held_out` may be None.

    Reads `ctx.train_iter`. In a step that has a result, writes `ctx.eval_value` (higher is better) and
    `ctx.eval_output` (every figure), and `ctx.last_eval_value` and `ctx.last_eval_iter`, which stay. The last is
    the update that the result belongs to: an earlier one, when evaluators run in other processes.
    """

    _role, _stage = Role.EVALUATOR, 2

    def __init__(self, cfg: Mapping[str, Any], policy: Any, held_out: Any, env: str | None = None) -> None:
        self._policy, self._env = policy_of(policy), env or settings_of(cfg).env
        if self._env is not None and not isinstance(self._env, str):
            raise SettingError(f"env must be a Gymnasium id such as 'Pendulum-v1', not a {type(self._env).__name__}.")
        if self._env is not None and not can_act(self._policy):
            raise SettingError(f"To play {self._env}, build the policy with enable_field=['learn', 'eval'].")
        self._trial = Trial(cfg, self._policy, held_out, self._env)
        self._evaluated: int | None = None
        self._courier: SnapshotCourier[Checkpoint] | None = None
        super().__init__(cfg)

    def _facts(self) -> dict[str, str]:
        data = {f"the held-out data's {name}": value for name, value in self._trial.fingerprint().items()}
        return {**data, **super()._facts()}

    def _start(self, ctx: Any) -> None:
        job = self._pipeline.job
        self._serves = job is not None and not job.is_learner
        self._leads = not self._serves and self._pipeline.learners.rank == 0
        if job is not None and job.roster.evaluators:
            if sum(isinstance(part, OfflineEvaluator) for part in self._pipeline.parts) > 1:
                raise JobError("A job with evaluator processes takes one OfflineEvaluator.")
            if self._serves:
                move_to_own_gpu(self._policy, job.local_rank)
            elif self._leads:
                self._courier = SnapshotCourier(job, lambda checkpoint: checkpoint[OURS])
        if self._leads and self._env is not None:
            check_env(self._env, self._pipeline.scaler)

    def _step(self, ctx: Any) -> None:
        if self._serves:
            self._serve(ctx)
        elif self._leads:
            every = self._settings.eval_every
            on_final_weights = self._pipeline.is_last_step(ctx) and ctx.train_output is not None
            if ctx.train_iter // every > (self._evaluated or 0) // every or on_final_weights:
                self._evaluate(ctx)
            self._collect(ctx)

    def _after_step(self, ctx: Any, last: bool) -> None:
        if last and self._leads:
            self._evaluate(ctx)
            self._finish()
            self._collect(ctx)

    def _evaluate(self, ctx: Any) -> None:
        if ctx.train_iter == self._evaluated:
            return
        self._evaluated, scaler = ctx.train_iter, self._pipeline.scaler
        weights = copy.deepcopy(snapshot(self._cfg, self._policy, scaler, ctx.train_iter))
        if self._courier is not None:
            self._courier.offer(weights)
        else:
            self._report(ctx, weights, self._trial.run(scaler, range(self._trial.units), self._advance))

    def _collect(self, ctx: Any) -> None:
        for weights, shares in [] if self._courier is None else self._courier.collect():
            self._report(ctx, weights, {unit: tally for share in shares for unit, tally in share.items()})

    def _report(self, ctx: Any, weights: Checkpoint, tallies: dict[int, Tally]) -> None:
        _write(ctx, weights[OURS]["train_iter"], tallies)
        self._pipeline.evaluations.append(
            Evaluation(ctx.last_eval_iter, ctx.eval_value, dict(ctx.eval_output), weights)
        )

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
        restore(self._policy, weights["state"])
        evaluators = job.roster.evaluators
        share = range(evaluators.index(job.me.node), self._trial.units, len(evaluators))
        tallies = self._trial.run(Scaler(**weights["scaler"]), share, self._advance)
        answer_snapshot(job, tallies)
        ctx.train_iter = weights["train_iter"]
        if len(evaluators) == 1:
            _write(ctx, ctx.train_iter, tallies)

    def _advance(self) -> None:
        if self._pipeline.job is not None:
            self._pipeline.job.advance()

    def _state(self) -> dict[str, Any]:
        return {"evaluated": self._evaluated}

    def _restore(self, state: dict[str, Any]) -> None:
        self._evaluated = state["evaluated"]

    def _finish(self) -> None:
        if self._courier is not None:
            self._courier.finish()

    def _close(self) -> None:
        if self._courier is not None:
            self._courier.stop()
            self._courier = None


def _write(ctx: Any, train_iter: int, tallies: dict[int, Tally]) -> None:
    ctx.eval_output = figures_of(tallies)
    ctx.eval_value = ctx.last_eval_value = value_of(ctx.eval_output)
    ctx.last_eval_iter = train_iter
