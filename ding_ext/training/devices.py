"""Which GPU a process uses, and moving a policy there."""

import os

import torch
from torch import nn
from torch.optim import Optimizer

from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.distributed.job import Job
from ding_ext.distributed.learners import Learners
from ding_ext.errors import warn
from ding_ext.gpu import gpu_fault, gpu_works
from ding_ext.training.traversal import find, named_parameters


def device_for(wants_cuda: bool, job: Job | None, learners: Learners) -> torch.device:
    if wants_cuda and torch.cuda.is_available():
        return torch.device("cuda", _own_gpu(job, learners)) if gpu_works() else torch.device("cpu")
    if wants_cuda:
        warn(f"{gpu_fault() or 'policy.cuda is set, but there is no GPU.'} Using the CPU.")
    return torch.device("cpu")


def _own_gpu(job: Job | None, learners: Learners) -> int:
    """In a process group of the user's own, a GPU that the script has chosen comes before the rank's."""
    if job is not None:
        return job.gpu or 0
    if learners.count == 1 or torch.cuda.current_device():
        return torch.cuda.current_device()
    return int(os.environ.get("LOCAL_RANK", learners.rank)) % torch.cuda.device_count()


def move_to_own_gpu(algorithm: Algorithm, job: Job | None, learners: Learners) -> None:
    """DI-engine puts the model on the current GPU, and its other tensors on one that it works out from the rank."""
    if algorithm.device.type != "cuda":
        return
    policy, device = algorithm.policy, device_for(True, job, learners)
    if job is None and learners.count == 1:  # a script may have placed it by hand
        device = next((each.device for each in named_parameters(policy).values() if each.is_cuda), device)
    for module in find(policy, nn.Module).values():
        module.to(device)
    states = (state for optimizer in find(policy, Optimizer).values() for state in optimizer.state.values())
    moments = [each for state in states for each in state.values() if torch.is_tensor(each)]
    for tensor in (*find(policy, torch.Tensor).values(), *named_parameters(policy).values(), *moments):
        if tensor.is_cuda and tensor.device != device:
            tensor.data, tensor.grad = tensor.data.to(device), None
    adapter_of(algorithm).set_device(device)
