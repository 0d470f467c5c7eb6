"""Keeps a run's folder, and resumes from it."""

import ast
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ding_ext.algorithms.adapter import adapter_of
from ding_ext.config.plain import encode
from ding_ext.errors import OfflineError, RunError, SettingError, warn
from ding_ext.evaluation.ranking import PLAYED, ranking
from ding_ext.middleware.own_state import OwnState
from ding_ext.middleware.pipeline import EvaluationResult, Middleware, algorithms_of
from ding_ext.modules import within_module
from ding_ext.protocols import Config, Context, Policies
from ding_ext.run.checkpoint import OURS, Checkpoint, in_use, modules_in, restore_all, snapshot
from ding_ext.run.folder import RunFolder
from ding_ext.run.metrics import MetricsLog
from ding_ext.run.tracking import Tracker
from ding_ext.run.training_rows import note_resuming, with_trained_rows
from ding_ext.settings import Processing, Reading, lookup, merged
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import from_json
from ding_ext.training.outputs import fetch, is_waiting, scalars
from ding_ext.training.randomness import global_state, set_global_state
from ding_ext.training.state import plain

_COUNTERS = ("train_iter", "train_epoch", "trained_env_step", "last_eval_iter", "last_eval_value")
#: What a resumed run must share with its checkpoint. The rest, such as the batch size or a cadence, may change.
_BINDING: tuple[str, ...] = ("training_data.", "seed", "policy.")
_BINDING += tuple(f"offline.{name}" for name in (*Reading.model_fields, *Processing.model_fields))
_FREE = (
    *("policy.batch_size", "policy.import_names", "policy.model.import_names"),
    *("policy.learn.batch_size", "policy.learn.train_epoch", "policy.learn.resume_training"),
)


class OfflineCheckpointer(Middleware):
    """Writes the config, the metrics and periodic, best and final checkpoints to the folder `cfg.exp_name`.

    With `offline.resume` it first restores the newest checkpoint there, and `max_step` counts from the run's very
    start. Ctrl-C and SIGTERM save, then raise. Of several learners only the first writes. A checkpoint also holds each
    learner's `ctx.keep` values, and the `state_dict` of its other middleware.

    Reads `ctx.train_iter`, `ctx.train_output` and `ctx.eval_value`. Resuming writes the counters and kept values.
    """

    kind = "checkpointer"

    def __init__(self, cfg: Config, policy: Policies) -> None:
        if not lookup(cfg, "exp_name"):
            raise SettingError("Set cfg.exp_name to the folder for the run.")
        self.algorithms = algorithms_of(policy)
        self._path = Path(cfg["exp_name"]).expanduser()
        self._folder: RunFolder | None = None
        self._metrics: MetricsLog | None = None
        self._has_started = False
        self._known_fingerprint: dict[str, str] = {}
        #: The update of the final weights that this run trains on from, while they are in the folder.
        self._earlier_final: int | None = None
        self._sums: dict[str, tuple[float, int]] = {}
        #: Those of updates that are not in the sums yet, as reading them would wait for a GPU.
        self._outputs: list[Any] = []
        self._logged = self._saved = 0
        self._best = -math.inf
        self._best_by: str | None = None
        self._before_idle_step: tuple[Context, dict[str, Any], dict[str, Any]] | None = None
        super().__init__(cfg)

    def on_start(self, ctx: Context) -> None:
        learners, again = self._pipeline.learners, self._has_started
        if not again:  # a resumed script starts from these too, and checkpoints hold what is assigned later
            self._first_cfg = merged(self._cfg)
        self._known_fingerprint = {**self._pipeline.fingerprint(), **self._known_fingerprint}
        self._own = OwnState(self._pipeline.stages, self._device, skipped=_COUNTERS)
        saved, path = None, self._path
        if learners.rank == 0:
            self._folder = RunFolder(self._path, resume=self.settings.resume or again)
            if self.settings.resume and not again:
                if (newest := self._folder.newest()) is None:
                    warn(f"{self._path} has no checkpoint to resume from. Starting afresh.")
                else:
                    path, saved = newest[0], newest[1][OURS]
                self._best, self._best_by = self._folder.best_so_far()
        if (saved := learners.from_rank(0, saved)) is not None:
            with in_use(path):
                self._resume(ctx, saved)
        self._pipeline.last_warning = ""
        if self._pipeline.idle:
            self._before_idle_step = (ctx, self._own.state(ctx), global_state(self._device))
            if self._folder is not None:
                self._pipeline.last_warning = f"{self._path} {self._pipeline.idle} to train on."
                if not self._pipeline.in_task:
                    warn(self._pipeline.last_warning)
        elif self._folder is not None:
            self._earlier_final = self._saved if self._earlier_final is None else self._earlier_final
            data = {name: value for stage in self._pipeline.stages for name, value in stage.describe().items()}
            self._folder.describe(self._first_cfg, {"modules": list(self.algorithms), **data})
            project = self.settings.wandb
            tracker = None if project is None else Tracker(project, self._path, encode(self._cfg))
            self._metrics = MetricsLog(self._path, self._saved, tracker)
        if not any(stage.kind == "trainer" for stage in self._pipeline.stages):  # DI-engine's own notes nothing
            self._pipeline.note_rows(self.algorithms)
        self._has_started = True

    def on_step(self, ctx: Context) -> None:
        """Another evaluator's result is kept here, before a later middleware can change the weights."""
        scored = ctx.eval_value is not None and math.isfinite(ctx.eval_value)
        if scored and not self._pipeline.evaluations and self._metrics is not None:
            metrics = {**scalars(ctx.eval_output), "value": float(ctx.eval_value)}
            evaluation = EvaluationResult(ctx.train_iter, metrics["value"], metrics, self._snapshot(ctx))
            self._keep_if_best(evaluation)
            self._pipeline.evaluations.append(evaluation)

    def after_step(self, ctx: Context, last: bool) -> None:
        self._own.check(ctx)
        if self._metrics is not None:
            self.on_step(ctx)
            self._log(ctx, self._metrics, last)
        every = self.settings.checkpoint_every
        periodic = ctx.train_iter // every > self._saved // every or self._pipeline.interrupted
        periodic = periodic or ctx.train_iter == self._pipeline.switch != self._saved
        if periodic or last:
            names = {"final": last, f"iteration_{ctx.train_iter}": periodic}
            self._save(ctx, [name for name, due in names.items() if due])

    def _log(self, ctx: Context, log: MetricsLog, last: bool) -> None:
        self._outputs.append(ctx.train_output)
        every = self.settings.log_every
        due = last or ctx.train_iter // every > self._logged // every
        if due or not is_waiting(ctx.train_output):
            self._add_up()
        if self._sums and due:
            log.write(ctx.train_iter, "train", {name: total / count for name, (total, count) in self._sums.items()})
            self._sums, self._logged = {}, ctx.train_iter
        for metrics in self._pipeline.online_metrics:
            log.write(ctx.train_iter, "online", metrics)
        for evaluation in self._pipeline.evaluations:
            log.write(evaluation.train_iter, "eval", {**evaluation.metrics, "value": evaluation.value})
            self._keep_if_best(evaluation)

    def _add_up(self) -> None:
        outputs, self._outputs = self._outputs, []
        fetch(outputs)
        for output in outputs:
            for name, value in scalars(output).items():
                total, count = self._sums.get(name, (0.0, 0))
                self._sums[name] = (total + value, count + 1)

    def _snapshot(self, ctx: Context) -> Checkpoint:
        return snapshot(self._cfg, self.algorithms, self._pipeline.processors(self.algorithms), ctx.train_iter)

    def _keep_if_best(self, evaluation: EvaluationResult) -> None:
        """A run that is resumed with another ranking, as by a new `env`, starts it afresh.

        Likeness to the log says nothing of a policy that learns from rewards. So its latest weights are its best,
        unless it plays, or `best_by` or `patience` asks for a metric.
        """
        try:
            metric = ranking(self.settings.best_by, evaluation.metrics)[0]
        except OfflineError:  # another evaluator's result
            metric = "value"
        comparable = self._best_by in (None, metric) or "value" in (self._best_by, metric)
        if metric not in (PLAYED, "value") and not self.settings.best_by and not self.settings.patience:
            comparable &= all(adapter_of(each).only_clones for each in self.algorithms.values())
        if evaluation.value > (self._best if comparable else -math.inf) and self._folder is not None:
            self._best, self._best_by = evaluation.value, metric
            ours = {**evaluation.checkpoint[OURS], "eval_value": evaluation.value, "eval_metric": metric}
            self._folder.save("best", with_trained_rows({**evaluation.checkpoint, OURS: ours}, self.algorithms))

    def _save(self, ctx: Context, names: list[str]) -> None:
        self._saved = ctx.train_iter
        if self._metrics is not None:
            self._metrics.sync()
        progress = self._progress(ctx)
        if self._folder is not None:
            checkpoint = with_trained_rows(self._snapshot(ctx), self.algorithms)
            checkpoint[OURS]["progress"] = progress
            if self._earlier_final is not None and "final" in names:
                self._folder.keep_final(self._earlier_final)
            for name in names:
                self._folder.save(name, checkpoint)
            if self._earlier_final is not None and "final" not in names:
                self._folder.retire_final(self._earlier_final)
            self._earlier_final = None
            self._folder.prune(self.settings.keep_checkpoints)

    def _progress(self, ctx: Context) -> dict[str, Any]:
        """How far the pipeline has come. Every learner calls this, as it gathers from all."""
        own = {
            "random": global_state(self._device),
            "middleware": {name: stage.saved_state() for name, stage in _named(self._pipeline.stages).items()},
            **self._own.state(ctx),
        }
        return {
            "total_step": ctx.total_step,
            "counters": {name: plain(getattr(ctx, name)) for name in _COUNTERS},
            "fingerprint": self._known_fingerprint,
            "learners": self._pipeline.learners.from_all(own),
        }

    def _resume(self, ctx: Context, saved: dict[str, Any]) -> None:
        pipeline = self._pipeline
        progress = saved["progress"]
        _require_unchanged(progress["fingerprint"], self._known_fingerprint)
        restore_all(self.algorithms, saved, resuming=True)
        for module, own in modules_in(saved).items():
            note_resuming(self.algorithms[module], own, self._path)
        for stage in pipeline.stages:  # the weights go on with the scaling that they were trained with
            for module, own in modules_in(saved).items():
                stage.adopt(module, Processor.from_state(own["scaler"]))
        for name, value in progress["counters"].items():
            setattr(ctx, name, value)
        pipeline.resume_at(ctx, progress["total_step"] + 1)
        known = pipeline.learners.rank < len(progress["learners"])
        own = progress["learners"][pipeline.learners.rank if known else 0]
        for name, stage in _named(pipeline.stages).items():
            if name in own["middleware"]:
                stage.restore_state(own["middleware"][name])
        self._own.require_same_objects(own, known)
        self._own.restore(ctx, own)
        if known:
            set_global_state(own["random"], self._device)

    @property
    def _device(self) -> torch.device:
        """A GPU if any policy is on one, as its generator is then part of the state."""
        return max((each.device for each in self.algorithms.values()), key=lambda device: device.type == "cuda")

    def saved_state(self) -> dict[str, Any]:
        self._add_up()
        return {"sums": self._sums, "logged": self._logged, "saved": self._saved}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._sums, self._logged, self._saved = dict(state["sums"]), state["logged"], state["saved"]

    def on_finish(self) -> None:
        """A resumed script passes through each finished `task.run` in one step, which must leave no trace."""
        if self._before_idle_step is not None:
            ctx, own, random = self._before_idle_step
            self._own.restore(ctx, own)
            set_global_state(random, self._device)

    def close(self) -> None:
        for resource in (self._metrics, self._folder):
            if resource is not None:
                resource.close()
        self._metrics = self._folder = self._before_idle_step = None


def _require_unchanged(saved: Mapping[str, str], fingerprint: Mapping[str, str]) -> None:
    for name, then in saved.items():
        setting, now = within_module(name), fingerprint.get(name, then)
        if now == then or not setting.startswith(_BINDING) or setting in _FREE:
            continue
        if setting != "policy.schema":
            raise RunError(f"Cannot resume with a change in {name}: it was {then}, and is now {now}.")
        texts = ast.literal_eval(now), ast.literal_eval(then)
        if not all(texts) or from_json(texts[0]) != from_json(texts[1]):  # one schema can be written in several ways
            raise RunError("Cannot resume with a change in the training data: its schema differs.")


def _named(stages: list[Middleware]) -> dict[str, Middleware]:
    """As `kind.n`, for the nth of its kind. The stages are sorted by kind."""
    kinds = [stage.kind for stage in stages]
    return {f"{stage.kind}.{index - kinds.index(stage.kind)}": stage for index, stage in enumerate(stages)}
