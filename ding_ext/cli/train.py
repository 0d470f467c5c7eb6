"""The entry script behind `ding-ext train`. Every process of a job runs it."""

from __future__ import annotations

import sys
from contextlib import ExitStack

from ding.framework import OfflineRLContext, task
from ding.utils import set_pkg_seed

from ding_ext import (
    OfflineCheckpointer,
    OfflineEvaluator,
    OfflineMemoryDataFetcher,
    OfflineStreamFetcher,
    OfflineTrainer,
    offline_job,
)
from ding_ext.algorithms.registry import entry_named
from ding_ext.cli.device import uses_cuda
from ding_ext.cli.logs import logs_of
from ding_ext.cli.progress import Progress
from ding_ext.cli.request import Request
from ding_ext.config.build import build, resolve
from ding_ext.config.schema import started_as
from ding_ext.data.dataset.summary import doubts_for_training
from ding_ext.errors import SettingError, warn
from ding_ext.settings import lookup, seed_of, settings_of


def train(request: Request, counts: dict[str, int]) -> None:
    given, origin = request.given()
    uses_cuda(request.device)
    entry = entry_named(given["policy"]["type"], prefer_stock=origin == "DI-engine")
    started = started_as(given)  # a run that has no schema was split by whole episodes, and must be again
    reading = (
        settings_of(given),
        seed_of(given),
        request.trust_pickle,
        not started or bool(lookup(started, "policy.schema")),
    )
    logs = logs_of(given["policy"]["collect"]["data_path"], *reading)
    cfg = resolve(given, origin, request.overrides, entry, logs.sample)
    asked = settings_of(cfg)
    for doubt in doubts_for_training(logs.sample, "reward" in entry.algorithm.batch_spec.columns):
        warn(doubt)

    if (asked.best_by or asked.patience or asked.estimators) and logs.held_out is None and asked.env is None:
        raise SettingError("offline.best_by, patience and estimators need held-out data or --env.")
    steps = None if asked.stream_epochs and "steps" not in asked.model_fields_set else asked.steps
    with task.start(ctx=OfflineRLContext()), offline_job(**counts), ExitStack() as stack:
        set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
        policy = build(entry, cfg)  # inside the job, and so on this process's own GPU
        task.use((OfflineStreamFetcher if asked.stream else OfflineMemoryDataFetcher)(cfg, logs.training))
        task.use(OfflineTrainer(cfg, policy))
        if logs.held_out is not None or asked.env is not None:
            task.use(OfflineEvaluator(cfg, policy, logs.held_out, fit_on=logs.sample))
        task.use(OfflineCheckpointer(cfg, policy))
        if not task.router.node_id:
            task.use(stack.enter_context(Progress(cfg, logs, steps, counts["learners"])))
        task.run(max_step=steps or sys.maxsize)
