"""Logs that the benchmarks make for themselves, in D4RL's layout."""

from pathlib import Path

import gymnasium
import h5py
import numpy as np


def random_play(env_id: str, rows: int, path: Path) -> Path:
    """Record `rows` steps of uniformly random actions."""
    env = gymnasium.make(env_id)
    env.action_space.seed(0)
    obs, steps = env.reset(seed=0)[0], []
    for _ in range(rows):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, reward, terminated, truncated, next_obs))
        obs = env.reset()[0] if terminated or truncated else next_obs
    names = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
    with h5py.File(path, "w") as file:
        for name, column in zip(names, zip(*steps, strict=True), strict=True):
            file[name] = np.array(column)
    return path
