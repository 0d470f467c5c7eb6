"""d3rlpy's FQE, printed as JSON: python d3rlpy_fqe.py LOG GAMMA TARGET_EVERY

LOG holds the policy's action at each observation and next observation.
"""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch
from d3rlpy_locomotion import fuse_adam

STEPS = 10_000

torch.set_num_threads(1)
log, gamma, target_every = dict(np.load(sys.argv[1])), float(sys.argv[2]), int(sys.argv[3])
lengths, (mean, std) = log["lengths"], (log["obs"].mean(0), log["obs"].std(0))
obs, next_obs = ((log[name] - mean) / std for name in ("obs", "next_obs"))
last = np.isin(np.arange(len(obs)), lengths.cumsum() - 1)
scale = 0.1 / np.sqrt(np.square(log["reward"]).mean())  # values of some tens, which a new network soon reaches
reward, done = (log["reward"] * scale)[:, None].astype(np.float32), log["done"][:, None].astype(np.float32)
dataset = d3rlpy.dataset.MDPDataset(obs, log["action"], reward, log["done"], last & ~log["done"])
algo, rows = d3rlpy.algos.BCConfig().create(), None
algo.build_with_dataset(dataset)


def sample(size: int) -> d3rlpy.dataset.TransitionMiniBatch:
    global rows
    rows = np.random.randint(len(obs), size=size)
    parts = obs[rows], log["action"][rows], reward[rows], next_obs[rows], log["action"][rows], done[rows]
    return d3rlpy.dataset.TransitionMiniBatch(*parts, np.ones((size, 1), np.float32), [])


dataset.sample_transition_batch = sample
algo.impl.inner_predict_best_action = lambda _: torch.tensor(log["own_next_obs"][rows], dtype=torch.float32)
d3rlpy.seed(0)
began = time.process_time()
fqe = d3rlpy.ope.FQE(algo, d3rlpy.ope.FQEConfig(gamma=gamma, target_update_interval=target_every, learning_rate=3e-4))
fqe.build_with_dataset(dataset)
fuse_adam(fqe)
fqe.fit(dataset, STEPS, STEPS, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
starts = lengths.cumsum() - lengths
value = float(fqe.predict_value(obs[starts], log["own_obs"][starts].astype(np.float32)).mean() / scale)
print(json.dumps({"value": value, "seconds": time.process_time() - began}))
