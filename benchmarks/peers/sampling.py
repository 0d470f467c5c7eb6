"""Draws batches of tensors with another library: python sampling.py WHAT ROWS"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import synthetic
import torch
from synthetic import BATCH
from turns import take_turns


def torchrl(rows: int) -> None:
    from tensordict import TensorDict
    from torchrl.data import ReplayBuffer, TensorStorage

    data = synthetic.columns(rows)
    del data["truncated"]
    storage = TensorStorage(TensorDict({name: torch.from_numpy(each) for name, each in data.items()}, [rows]))
    take_turns(ReplayBuffer(storage=storage, batch_size=BATCH).sample, 500)


def d3rlpy(rows: int, view: str) -> None:
    from d3rlpy import dataset
    from d3rlpy.torch_utility import TorchMiniBatch, TorchTrajectoryMiniBatch

    data = synthetic.columns(rows, images=view == "stacks")
    pickers = {"n-step": dataset.MultiStepTransitionPicker(3, 0.99), "stacks": dataset.FrameStackTransitionPicker(4)}
    buffer = dataset.MDPDataset(
        *(data[name] for name in ("obs", "action", "reward", "terminated", "truncated")),
        transition_picker=pickers.get(view),
    )
    if view == "windows":
        take_turns(lambda: TorchTrajectoryMiniBatch.from_batch(buffer.sample_trajectory_batch(BATCH, 20), "cpu"), 10)
    take_turns(lambda: TorchMiniBatch.from_batch(buffer.sample_transition_batch(BATCH), 0.99, False, "cpu"), 10)


def ding_memory_fetcher(rows: int) -> None:
    from ding.framework import OfflineRLContext
    from ding.framework.middleware import OfflineMemoryDataFetcher
    from easydict import EasyDict

    data = synthetic.columns(rows)
    del data["truncated"]
    tensors = torch.utils.data.TensorDataset(*map(torch.from_numpy, data.values()))
    fetcher, ctx = (
        OfflineMemoryDataFetcher(EasyDict(policy=dict(batch_size=BATCH, cuda=False)), tensors),
        OfflineRLContext(),
    )
    take_turns(lambda: fetcher(ctx), 40, warm_up=60)  # it queues 50 batches between turns


what, rows = sys.argv[1], int(sys.argv[2])
if what.startswith("d3rlpy"):
    d3rlpy(rows, what.partition(":")[2])
{"torchrl": torchrl, "ding": ding_memory_fetcher}[what](rows)
