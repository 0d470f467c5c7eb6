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
from ding_ext.cli.logs import logs_of
from ding_ext.cli.progress import Progress
from ding_ext.cli.request import Request
from ding_ext.cli.resolve import resolve
from ding_ext.errors import OfflineError, SettingError, describe
from ding_ext.policy.catalogue import algorithm_named, build
from ding_ext.settings import lookup, seed_of, settings_of


def train(request: Request, counts: dict[str, int]) -> None:
    given, origin = request.given()
    kind, asked = given["policy"]["type"], settings_of(given)
    algorithm = algorithm_named(kind, lookup(given, "policy.import_names", default=[]))
    logs = logs_of(given["policy"]["collect"]["data_path"], asked, seed_of(given), request.trust_pickle)
    cfg = resolve(given, origin, request.overrides, algorithm, logs.sample)
    set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
    try:
        policy = build(algorithm.policy, cfg.policy)
    except OfflineError:
        raise
    except Exception as error:
        raise SettingError(f"The {kind} policy cannot be built from these settings. {describe(error)}") from None

    if (asked.best_by or asked.patience or asked.estimators) and logs.held_out is None and asked.env is None:
        raise SettingError("offline.best_by, patience and estimators need held-out data or --env.")
    steps = None if asked.stream_epochs and "steps" not in asked.model_fields_set else asked.steps
    with task.start(ctx=OfflineRLContext()), offline_job(**counts), ExitStack() as stack:
        task.use((OfflineStreamFetcher if asked.stream else OfflineMemoryDataFetcher)(cfg, logs.training))
        task.use(OfflineTrainer(cfg, policy))
        if logs.held_out is not None or asked.env is not None:
            task.use(OfflineEvaluator(cfg, policy, logs.held_out, fit_on=logs.sample))
        task.use(OfflineCheckpointer(cfg, policy))
        if not task.router.node_id:
            task.use(stack.enter_context(Progress(cfg, logs, steps, counts["learners"])))
        task.run(max_step=steps or sys.maxsize)
