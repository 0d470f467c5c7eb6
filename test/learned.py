"""Trains a small policy through the public names, and loads it again."""

from pathlib import Path

import pipelines
import torch

import ding_ext


def trained(name, dataset, steps=4, folder=None, **settings):
    """`name` is one of pipelines.POLICIES."""
    kind, _, small = pipelines.POLICIES[name]
    folder = folder or f"run{len(list(Path().glob('run*')))}"
    cfg, policy = ding_ext.make_policy(kind, dataset, exp_name=folder, policy=small, **{"batch_size": 32, **settings})
    torch.manual_seed(0)
    parts = (ding_ext.OfflineMemoryDataFetcher, dataset), (ding_ext.OfflineTrainer, policy)
    pipelines.run(steps, lambda: [part(cfg, each) for part, each in (*parts, (ding_ext.OfflineCheckpointer, policy))])
    return ding_ext.load_policy(folder)
