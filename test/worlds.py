"""Small environments for learning online. Nothing here imports DI-engine."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Drift(gymnasium.Env):
    """It fits the sample logs. Each step's reward is written to a file named for the process, before it is returned."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, discrete=False, seeded=True, fault=None, pause=0):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (2,))
        self.seeded, self.fault, self.pause, self.steps = seeded, fault, pause, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.state, self.time = self.np_random.normal(size=3), 0
        return self.state, {}

    def step(self, action):
        self.steps, self.time = self.steps + 1, self.time + 1
        time.sleep(self.pause)
        self.state *= 0.5  # in place, and with numpy's global generator, as careless environments do
        self.state += np.sum(action) + self.np_random.normal(size=3) + np.random.normal()
        reward = np.float32(self.state[0])
        if self.steps == 25 and self.fault:
            if self.fault == "raise":
                raise ZeroDivisionError("on purpose")
            time.sleep(1000 * (self.fault == "hang"))
            return (
                self.state * (np.nan if self.fault == "obs" else 1),
                np.nan if self.fault == "reward" else 0,
                0,
                0,
                {},
            )
        with open(f"played-{os.getpid()}", "ab") as file:
            file.write(reward.tobytes())
        return self.state, reward, self.state[1] > 3, self.time == 12, {}


def rig():
    return Drift(seeded=False, pause=0.002)


def played():
    """The rewards of all steps, by process."""
    return [np.fromfile(path, np.float32) for path in Path().glob("played-*")]
