"""An entry script for ditask, on simulated GPUs. Gloo stands in for NCCL, and what was asked for is noted."""

import json
import os
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pipelines
import simulated_gpu
import torch
import torch.distributed as dist
from ding.framework import OfflineRLContext, task
from simulated_gpu import host

import ding_ext
from ding_ext.training.traversal import find, named_parameters


def main():
    node, (job,) = task.router.node_id, json.loads(Path(os.environ["JOBS"]).read_text())
    simulated_gpu.install(job["gpus"][node])
    seen, start = {"waits": []}, dist.init_process_group

    def start_with_gloo(backend, **options):
        seen["backend"] = backend
        start("gloo", **options)

    dist.init_process_group, dist.is_nccl_available = start_with_gloo, lambda: True
    if "stuck" in job:
        stall_on_reading(node == job["stuck"])
    cfg, policy, training, held_out = pipelines.set_up("cql", {"offline.timeout": job.get("timeout", 300)})

    def note(_):
        seen["waits"].append(len(host.waits))
        seen["interface"] = os.environ.get("NCCL_SOCKET_IFNAME")

    with (
        warnings.catch_warnings(record=True) as caught,
        task.start(ctx=OfflineRLContext()),
        ding_ext.offline_job(**job["job"]),
    ):
        if job.get("multi_gpu"):
            cfg.policy.multi_gpu = True
            policy = type(policy)(cfg.policy, enable_field=["learn", "eval"])
            seen["built_on"] = str(next(policy._model.parameters()).device)
        task.use(ding_ext.OfflineMemoryDataFetcher(cfg, training))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineEvaluator(cfg, policy, held_out))
        task.use(note)
        task.run(max_step=6)
    tensors = [*named_parameters(policy).values(), *find(policy, torch.Tensor).values()]
    seen["devices"] = {policy._device, *(str(each.device) for each in tensors if each.is_cuda)}
    seen["after"] = torch.cuda.current_device(), os.environ.get("NCCL_SOCKET_IFNAME")
    seen["warnings"] = [str(each.message) for each in caught]
    torch.save({**seen, "weights": pipelines.weights(policy)}, f"seen-{node}.pt")


def stall_on_reading(stuck):
    """As under NCCL: one learner never joins an exchange, and the other's host stalls only after leaving it."""
    from ding_ext.distributed.learners import Learners

    real, all_reduce = dist.all_reduce, Learners.all_reduce
    pending = SimpleNamespace(wait=lambda: None, is_completed=lambda: False)
    dist.all_reduce = lambda values, **options: real(values, **options) if values.is_cpu else pending

    def exchange_and_stall(learners, values):
        if values.is_cpu or not stuck:
            all_reduce(learners, values)
        if values.is_cuda:
            time.sleep(1000)

    Learners.all_reduce = exchange_and_stall
