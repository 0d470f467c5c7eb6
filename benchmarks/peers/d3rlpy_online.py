"""Train d3rlpy's ReBRAC offline, then by its fit_online. It saves TorchScript by the number of environment steps.

Runs in the peers' environment: python d3rlpy_online.py LOG ENV SEED UPDATES STEPS EVERY FOLDER
"""

import dataclasses
import json
import sys
import time
from pathlib import Path

import d3rlpy
import gymnasium
import numpy as np
import torch
from d3rlpy_learning import read
from d3rlpy_locomotion import configure, fuse_adam, gather_from_arrays

log, env_id, folder = sys.argv[1], sys.argv[2], Path(sys.argv[7])
seed, updates, steps, every = map(int, sys.argv[3:7])
torch.set_num_threads(1)
d3rlpy.seed(seed)
algo, dataset, env = configure("rebrac").create(), read(log), gymnasium.make(env_id)
d3rlpy.envs.seed_env(env, 2**20 + seed)
algo.build_with_dataset(dataset)
gather_from_arrays(dataset)
fuse_adam(algo)
folder.mkdir(exist_ok=True)
quiet = dict(logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
algo.fit(dataset, updates, updates, **quiet)
algo.save_policy(str(folder / "0.pt"))

recent = d3rlpy.dataset.create_fifo_replay_buffer(steps + 1000, env=env)
buffer = d3rlpy.dataset.MixedReplayBuffer(recent, dataset, 0.5)


def half_and_half(size: int) -> d3rlpy.dataset.TransitionMiniBatch:
    """As the mixed buffer draws, but with the log's half gathered from arrays."""
    first, second = recent.sample_transition_batch(size // 2), dataset.sample_transition_batch(size // 2)
    names = [name for name in vars(first) if name != "transitions"]
    both = {name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in names}
    return dataclasses.replace(first, **{name: values.astype(np.float32) for name, values in both.items()})


def save(algo: d3rlpy.algos.QLearningAlgoBase, _: int, step: int) -> None:
    global began
    if not step % every:
        paused = time.process_time()
        algo.save_policy(str(folder / f"{step}.pt"))
        began += time.process_time() - paused


buffer.sample_transition_batch = half_and_half
while not recent.transition_count:  # it draws only from finished episodes
    algo.collect(env, recent, d3rlpy.algos.NormalNoise(0, 0.1), n_steps=500, show_progress=False)
began = time.process_time()
algo.fit_online(env, buffer, d3rlpy.algos.NormalNoise(0, 0.1), steps, steps, callback=save, **quiet)
(folder / "seconds.json").write_text(json.dumps(time.process_time() - began))
