"""An entry script for ditask, like job_entry.py, for streams, shards and several policies."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pipelines
import samples
import torch
from ding.framework import OfflineRLContext, task

import ding_ext


def main():
    node = task.router.node_id or 0
    for job in json.loads(Path(os.environ["JOBS"]).read_text()):
        torch.save(run(node, **job), f"{job['out']}-{node}.pt")


def run(node, out, source="stream", job=None, kill_at=None, steps=10**6, workers=1):
    settings = {
        "exp_name": out,
        "offline.checkpoint_every": 4,
        "offline.eval_every": 6,
        "offline.resume": Path(out).exists(),
    }
    cfg, policy, training, held_out = pipelines.set_up("td3_bc", settings)
    stream = ding_ext.FileStream("logs", lambda path: dict(np.load(path)), epochs=3, group=2, workers=workers)
    fetcher, data = ding_ext.OfflineStreamFetcher, stream
    episodes = samples.episodes_of(samples.steps([50, 7, 20]))
    if source == "episodes":
        fetcher, data = (
            ding_ext.OfflineMemoryDataFetcher,
            ding_ext.TrainingData(episodes=episodes).minibatches(13, epochs=2),
        )
    elif source == "iterators":
        data = ding_ext.TrainingData(iterators=[episodes[:1], episodes[1:]])
    elif source == "modules":
        order = ["a", "b"][:: -1 if node else 1]
        fetcher, data, held_out = (
            ding_ext.OfflineMemoryDataFetcher,
            dict.fromkeys(order, training),
            dict.fromkeys(order, held_out),
        )
        policy = {name: pipelines.set_up("td3_bc", seed=ord(name))[1] for name in order}
    rows = []

    def record(ctx):
        if ctx.train_output is not None and source != "modules":
            rows.append(ctx.train_data["row"].tolist())
        if ctx.train_iter == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    with task.start(ctx=OfflineRLContext()), ding_ext.offline_job(**job or {}):
        task.use(fetcher(cfg, data))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineEvaluator(cfg, policy, held_out))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.use(record)
        task.run(max_step=steps)
    policies = policy if isinstance(policy, dict) else {"": policy}
    return {"rows": rows, "weights": {name: pipelines.weights(each) for name, each in policies.items()}}
