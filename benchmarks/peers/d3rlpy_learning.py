"""Train one d3rlpy algorithm on a flat HDF5 log and print its mean return as JSON.

Runs in the peers' environment: python d3rlpy_learning.py ALGORITHM LOG ENV SEED STEPS EPISODES
"""

import json
import sys

import d3rlpy
import gymnasium
import h5py
import numpy as np
import torch


def read(path: str) -> d3rlpy.dataset.MDPDataset:
    with h5py.File(path) as file:
        terminals = file["terminals"][:].reshape(-1) > 0
        ends = file["episode_terminals" if "episode_terminals" in file else "timeouts"][:].reshape(-1) > 0
        if "episode_terminals" in file:
            terminals &= ends
        obs, actions, rewards = (file[name][:] for name in ("observations", "actions", "rewards"))
    return d3rlpy.dataset.MDPDataset(obs, actions, rewards, terminals, ends & ~terminals)


def configure(algorithm: str, largest_return: float) -> d3rlpy.base.LearnableConfig:
    """d3rlpy's defaults, with the scaling that ours apply, BCQ's ten samples from the paper and our size of DT."""
    obs = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    both = {**obs, "action_scaler": d3rlpy.preprocessing.MinMaxActionScaler()}
    return {
        "td3_bc": d3rlpy.algos.TD3PlusBCConfig(**both),
        "iql": d3rlpy.algos.IQLConfig(**both),
        "cql": d3rlpy.algos.CQLConfig(**both),
        "bcq": d3rlpy.algos.BCQConfig(n_action_samples=10, **both),
        "discrete_cql": d3rlpy.algos.DiscreteCQLConfig(**obs),
        "dt": d3rlpy.algos.DecisionTransformerConfig(
            context_size=10,
            learning_rate=1e-3,
            encoder_factory=d3rlpy.models.VectorEncoderFactory([64], exclude_last_activation=True),
            optim_factory=d3rlpy.optimizers.AdamWFactory(
                weight_decay=1e-4,
                clip_grad_norm=0.25,
                lr_scheduler_factory=d3rlpy.optimizers.WarmupSchedulerFactory(1000),
            ),
            reward_scaler=d3rlpy.preprocessing.MultiplyRewardScaler(1 / largest_return),
            **both,
        ),
    }[algorithm]


def main(algorithm: str, log: str, env_id: str, seed: int, steps: int, episodes: int) -> None:
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    dataset = read(log)
    logged = np.array([episode.compute_return() for episode in dataset.episodes])
    algo = configure(algorithm, float(np.abs(logged).max())).create()
    quiet = d3rlpy.logging.NoopAdapterFactory()
    algo.fit(dataset, n_steps=steps, n_steps_per_epoch=steps, logger_adapter=quiet, show_progress=False)
    env, returns = gymnasium.make(env_id), np.zeros(episodes)
    for episode in range(episodes):
        obs, over = env.reset(seed=episode)[0], False
        actor, reward = algo.as_stateful_wrapper(float(logged.max())) if algorithm == "dt" else None, 0.0
        while not over:
            action = algo.predict(obs[None])[0] if actor is None else actor.predict(obs, reward)
            obs, reward, terminated, truncated, _ = env.step(action)
            returns[episode] += float(reward)
            over = terminated or truncated
    print(json.dumps({"return": returns.mean()}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], *map(int, sys.argv[4:7]))
