"""Records a Pendulum log with a noisy scripted controller, in D4RL's layout: python pendulum_log.py FILE"""

import sys
from pathlib import Path

import gymnasium
import h5py
import numpy as np


def controller(obs: np.ndarray) -> float:
    """Pump energy in until the pendulum nears the top, then balance it."""
    cos, sin, speed = obs
    if cos > 0.85:
        return -10 * np.arctan2(sin, cos) - 2 * speed
    energy_short_of_top = 15 * (1 - cos) - speed**2 / 2
    return 2 * np.sign(speed * energy_short_of_top)


def record(path: Path, episodes: int = 200, noise: float = 2.5) -> None:
    env, random, steps = gymnasium.make("Pendulum-v1"), np.random.default_rng(0), []
    for episode in range(episodes):
        obs, truncated = env.reset(seed=1000 + episode)[0], False  # evaluation uses the seeds from 0
        while not truncated:
            action = np.clip(np.clip(controller(obs), -2, 2) + random.normal(0, noise, 1), -2, 2).astype(np.float32)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, reward, next_obs, terminated, truncated))
            obs = next_obs
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
        for name, column in zip(names, zip(*steps, strict=True), strict=True):
            file[name] = np.array(column)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
