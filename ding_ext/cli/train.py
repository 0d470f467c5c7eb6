"""The entry script behind `ding-ext train` and `fit`. Every process of a job runs it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack

from ding.framework import OfflineRLContext, task
from easydict import EasyDict

from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.registry import Entry, entry_named
from ding_ext.atomic import cache_folder
from ding_ext.cli.console import printable
from ding_ext.cli.logs import Logs, logs_of
from ding_ext.cli.progress import Progress
from ding_ext.cli.request import Given, Request
from ding_ext.configure.build import build, device_of, resolve
from ding_ext.configure.checks import offline_equivalents
from ding_ext.data.dataset.summary import doubts_for_training
from ding_ext.errors import SettingError, warn
from ding_ext.middleware.checkpointer import OfflineCheckpointer
from ding_ext.middleware.collector import OnlineCollector, online_updates
from ding_ext.middleware.evaluator import OfflineEvaluator
from ding_ext.middleware.fetcher import OfflineMemoryDataFetcher, OfflineStreamFetcher
from ding_ext.middleware.job import offline_job
from ding_ext.middleware.trainer import OfflineTrainer
from ding_ext.protocols import Config
from ding_ext.settings import lookup, merged, seed_of, settings_of
from ding_ext.training.randomness import seeded
from ding_ext.tree import leaves


def read_logs(request: Request, given: Given) -> Logs:
    data = given.cfg["policy"]["collect"]["data_path"] if request.data is None else request.data
    return logs_of(data, settings_of(given.cfg), seed_of(given.cfg), request.trust_pickle)


def train(
    request: Request, given: Given, logs: Logs, counts: dict[str, int], progress: Callable[..., Progress] = Progress
) -> None:
    cfg, entry = _resolved(request, given, logs)
    asked = settings_of(cfg)
    env = request.env or asked.env
    for doubt in doubts_for_training(logs.sample, "reward" in entry.algorithm.batch_spec.columns):
        warn(doubt)

    columns = leaves(logs.sample.log.columns).values()
    if asked.obs_layout == "state_and_images" and any(each.on_disk for each in columns):
        if not task.router.node_id:
            print(printable(f"Decoding the frames that {cache_folder('frames')} does not have yet."), flush=True)
        logs.sample.shrunk(asked.image_size)  # before the job begins, whose nodes may not keep each other waiting
    if (asked.best_by or asked.patience or asked.estimators) and logs.held_out is None and env is None:
        raise SettingError("offline.best_by, patience and estimators need held-out data or --env.")
    steps = None if asked.stream_epochs and "steps" not in asked.model_fields_set else asked.steps
    if asked.online_steps:
        steps = asked.online_after + online_updates(asked.online_steps, asked.online_updates)
    with task.start(ctx=OfflineRLContext()), offline_job(**counts), ExitStack() as stack:
        stack.enter_context(seeded(cfg.seed, device_of(cfg)))  # inside the job, and so on this process's own GPU
        policy = build(entry, cfg)
        task.use((OfflineStreamFetcher if asked.stream else OfflineMemoryDataFetcher)(cfg, logs.training))
        task.use(OfflineTrainer(cfg, policy))
        if asked.online_steps:
            task.use(OnlineCollector(cfg, policy, asked.online_env or env))
        if logs.held_out is not None or env is not None:
            task.use(OfflineEvaluator(cfg, policy, logs.held_out, env, fit_on=logs.sample))
        task.use(OfflineCheckpointer(cfg, policy))
        if not task.router.node_id:
            task.use(stack.enter_context(progress(cfg, logs, steps, counts["learners"])))
        task.run(max_step=sys.maxsize if asked.online_steps else steps or sys.maxsize)


def _resolved(request: Request, given: Given, logs: Logs) -> tuple[EasyDict, Entry]:
    """Complete the config from the log."""
    asked, origin = given.cfg, given.origin
    entry = entry_named(asked["policy"]["type"], prefer_stock=given.own_origin == "DI-engine")
    if origin != given.own_origin:  # what the command now says by DI-engine's names also outranks the stored settings
        for name, value in offline_equivalents(given.own).items():
            asked = merged(asked, {"offline": {name: lookup(given.own, f"offline.{name}", default=value)}})
    checked = given.own if given.own_origin == "ours" and entry.exact else request.overrides
    cfg = resolve(asked, origin, checked, entry, logs.sample)
    if lookup(cfg, "offline.online_steps"):
        builder_of(entry.algorithm).require_online(cfg.policy, cfg.policy.type)
        cfg.offline.online_after = _offline_updates(cfg, asked, request.overrides)
    return cfg, entry


def _offline_updates(cfg: Config, given: Config, overrides: Config) -> int:
    """A run that starts from another's weights goes online at once, unless it is given --steps."""
    steps, after = (lookup(overrides, f"offline.{name}") for name in ("steps", "online_after"))
    if None not in (steps, after) and steps != after:
        raise SettingError("--steps and offline.online_after both say when to go online. Give one of them.")
    usual = 0 if lookup(given, "offline.init_from") else settings_of(cfg).steps
    return steps or lookup(given, "offline.online_after", "offline.steps", default=usual)
