"""The entry script behind `ding-ext train`. Every process of a job runs it."""

from __future__ import annotations

from contextlib import ExitStack

from ding.framework import OfflineRLContext, task
from ding.utils import set_pkg_seed

from ding_ext import (
    OfflineCheckpointer,
    OfflineEvaluator,
    OfflineMemoryDataFetcher,
    OfflineTrainer,
    load_dataset,
    offline_job,
)
from ding_ext.cli.progress import Progress
from ding_ext.cli.request import Request
from ding_ext.cli.resolve import resolve
from ding_ext.errors import OfflineError, SettingError, describe
from ding_ext.policy.catalogue import algorithm_named, build
from ding_ext.settings import lookup, settings_of


def train(request: Request, counts: dict[str, int]) -> None:
    given, origin = request.given()
    kind, asked = given["policy"]["type"], settings_of(given)
    algorithm = algorithm_named(kind, lookup(given, "policy.import_names", default=[]))
    dataset = load_dataset(
        given["policy"]["collect"]["data_path"],
        columns=asked.columns,
        time_limit=asked.time_limit,
        discrete=asked.discrete,
        subset=asked.subset,
        trust_pickle=request.trust_pickle,
    )
    cfg = resolve(given, origin, request.overrides, algorithm, dataset)
    training, held_out = dataset.split(asked.held_out, seed=cfg.seed) if asked.held_out else (dataset, None)
    set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
    try:
        policy = build(algorithm.policy, cfg.policy)
    except OfflineError:
        raise
    except Exception as error:
        raise SettingError(f"The {kind} policy cannot be built from these settings. {describe(error)}") from None

    with task.start(ctx=OfflineRLContext()), offline_job(**counts), ExitStack() as stack:
        task.use(OfflineMemoryDataFetcher(cfg, training))
        task.use(OfflineTrainer(cfg, policy))
        if held_out is not None or asked.env is not None:
            task.use(OfflineEvaluator(cfg, policy, held_out, fit_on=dataset))
        task.use(OfflineCheckpointer(cfg, policy))
        if not task.router.node_id:
            task.use(stack.enter_context(Progress(cfg, training, held_out, counts["learners"])))
        task.run(max_step=asked.steps)
