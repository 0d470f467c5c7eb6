"""Offline reinforcement learning middleware for DI-engine. The names below are the whole public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ding_ext.algorithms.base import Algorithm as Algorithm
    from ding_ext.algorithms.di_engine.cql import CQLPolicy as CQLPolicy
    from ding_ext.algorithms.discrete_iql import DiscreteIQLPolicy as DiscreteIQLPolicy
    from ding_ext.algorithms.flow_bc import FlowBCPolicy as FlowBCPolicy
    from ding_ext.algorithms.fql import FQLPolicy as FQLPolicy
    from ding_ext.algorithms.iql import IQLPolicy as IQLPolicy
    from ding_ext.algorithms.rebrac import ReBRACPolicy as ReBRACPolicy
    from ding_ext.algorithms.registry import register_algorithm as register_algorithm
    from ding_ext.algorithms.schedules import Schedule as Schedule
    from ding_ext.algorithms.svg import SVGPolicy as SVGPolicy
    from ding_ext.configure.build import make_policy as make_policy
    from ding_ext.data.dataset.offline import OfflineDataset as OfflineDataset
    from ding_ext.data.formats.load import load_dataset as load_dataset
    from ding_ext.data.sources.file_stream import FileStream as FileStream
    from ding_ext.data.sources.priorities import PrioritisedSampler as PrioritisedSampler
    from ding_ext.data.sources.training_data import TrainingData as TrainingData
    from ding_ext.errors import OfflineError as OfflineError
    from ding_ext.estimates.returns import estimate_return as estimate_return
    from ding_ext.middleware.checkpointer import OfflineCheckpointer as OfflineCheckpointer
    from ding_ext.middleware.collector import OnlineCollector as OnlineCollector
    from ding_ext.middleware.evaluator import OfflineEvaluator as OfflineEvaluator
    from ding_ext.middleware.fetcher import OfflineMemoryDataFetcher as OfflineMemoryDataFetcher
    from ding_ext.middleware.fetcher import OfflineStreamFetcher as OfflineStreamFetcher
    from ding_ext.middleware.job import offline_job as offline_job
    from ding_ext.middleware.trainer import OfflineTrainer as OfflineTrainer
    from ding_ext.notebook.fit import fit as fit
    from ding_ext.run.trained import load_policy as load_policy

# Imported on first use: DI-engine takes five seconds to import, and reading data does not need it.
_HOMES = {
    "Algorithm": "algorithms.base",
    "CQLPolicy": "algorithms.di_engine.cql",
    "DiscreteIQLPolicy": "algorithms.discrete_iql",
    "FQLPolicy": "algorithms.fql",
    "FileStream": "data.sources.file_stream",
    "FlowBCPolicy": "algorithms.flow_bc",
    "IQLPolicy": "algorithms.iql",
    "OfflineCheckpointer": "middleware.checkpointer",
    "OfflineDataset": "data.dataset.offline",
    "OfflineError": "errors",
    "OfflineEvaluator": "middleware.evaluator",
    "OfflineMemoryDataFetcher": "middleware.fetcher",
    "OfflineStreamFetcher": "middleware.fetcher",
    "OfflineTrainer": "middleware.trainer",
    "OnlineCollector": "middleware.collector",
    "PrioritisedSampler": "data.sources.priorities",
    "ReBRACPolicy": "algorithms.rebrac",
    "SVGPolicy": "algorithms.svg",
    "Schedule": "algorithms.schedules",
    "TrainingData": "data.sources.training_data",
    "estimate_return": "estimates.returns",
    "fit": "notebook.fit",
    "load_dataset": "data.formats.load",
    "load_policy": "run.trained",
    "make_policy": "configure.build",
    "offline_job": "middleware.job",
    "register_algorithm": "algorithms.registry",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ding_ext' has no attribute {name!r}")
    if not _HOMES[name].startswith(("data.", "errors")):
        import_module("ding_ext.quiet").import_quietly()
    return getattr(import_module(f"ding_ext.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
