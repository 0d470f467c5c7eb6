"""Train one d3rlpy algorithm, and save its greedy policy as TorchScript every so many updates.

Runs in the peers' environment: python d3rlpy_locomotion.py ALGORITHM LOG SEED STEPS EVERY FOLDER
"""

import dataclasses
import json
import sys
import time
from pathlib import Path

import d3rlpy
import numpy as np
import torch
from d3rlpy_learning import read


def configure(algorithm: str) -> d3rlpy.base.LearnableConfig:
    """Observations are standardised, as ours are. TD3+BC's and IQL's defaults are the same as ours."""
    scaled = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    if algorithm != "rebrac":
        return {"td3_bc": d3rlpy.algos.TD3PlusBCConfig, "iql": d3rlpy.algos.IQLConfig}[algorithm](**scaled)
    # Its own defaults have no layer norm, and the betas of one D4RL log. It gets ours.
    critic = d3rlpy.models.VectorEncoderFactory([256, 256], use_layer_norm=True)
    ours = dict(batch_size=256, tau=0.02, actor_beta=0.03, critic_beta=0.01, critic_encoder_factory=critic)
    return d3rlpy.algos.ReBRACConfig(**ours, **scaled)


def gather_from_arrays(dataset: d3rlpy.dataset.ReplayBuffer) -> None:
    """The rows that d3rlpy would draw, without its Python loop over them, which is a quarter of its time."""
    picked = [dataset.transition_picker(*dataset.buffer[row]) for row in range(dataset.transition_count)]
    whole = d3rlpy.dataset.TransitionMiniBatch.from_transitions(picked)
    columns = {name: values for name, values in vars(whole).items() if name != "transitions"}

    def sample(size: int) -> d3rlpy.dataset.TransitionMiniBatch:
        rows = np.random.randint(len(picked), size=size)
        return dataclasses.replace(whole, **{name: values[rows] for name, values in columns.items()}, transitions=[])

    dataset.sample_transition_batch = sample


def fuse_adam(algo: d3rlpy.algos.QLearningAlgoBase) -> None:
    for part in vars(algo.impl.modules).values():
        for group in part.optim.param_groups if hasattr(part, "optim") else ():
            group["fused"] = True


def main(algorithm: str, log: str, seed: int, steps: int, every: int, folder: Path) -> None:
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    algo, dataset, seconds = configure(algorithm).create(), read(log), {}
    algo.build_with_dataset(dataset)
    gather_from_arrays(dataset)
    fuse_adam(algo)
    folder.mkdir(exist_ok=True)
    quiet = dict(logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    spent, began = 0.0, time.process_time()
    for epoch, _ in algo.fitter(dataset, n_steps=steps, n_steps_per_epoch=every, **quiet):
        spent += time.process_time() - began
        seconds[epoch * every] = spent
        algo.save_policy(str(folder / f"{epoch * every}.pt"))
        began = time.process_time()
    (folder / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:6]), Path(sys.argv[6]))
