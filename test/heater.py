"""A heater whose action is a fuel and a power, as a table and as an environment. The best of each is known."""

import gymnasium
import numpy as np
import pandas as pd
from gymnasium import spaces

FUELS = np.array(["electric", "gas", "wood"])
#: The best power for each fuel, and what that earns at a price of 0 and for each unit of price.
BEST_POWER, BASE, SLOPE = np.array([30.0, 70.0, 50.0]), np.array([1.0, 0.0, -1.0]), np.array([-1.0, 1.0, 0.0])
COLUMNS = {"obs": ["price", "site"], "action": ["fuel", "power"], "reward": "profit"}


def profit(price, fuel, power):
    """The expected profit. `fuel` is an index."""
    return BASE[fuel] + SLOPE[fuel] * price - np.square((power - BEST_POWER[fuel]) / 40)


def worth(rows, actions):
    fuel = FUELS.searchsorted(np.asarray(actions["fuel"], str))
    return float(profit(rows["price"].to_numpy(), fuel, np.asarray(actions["power"], float)).mean())


def best(rows):
    fuel = (rows["price"].to_numpy() > 0.5) * 1
    return pd.DataFrame({"power": BEST_POWER[fuel], "fuel": FUELS[fuel]})


def table(rows, seed=0):
    """The logger favours gas where the price is low, which is wrong, and draws a power that depends on the fuel."""
    random = np.random.default_rng(seed)
    price = random.random(rows)
    chances = np.column_stack([0.2 + 0.4 * price, 0.6 - 0.4 * price, np.full(rows, 0.2)])
    fuel = (chances.cumsum(1) > random.random((rows, 1))).argmax(1)
    offset = random.uniform(-30, 30, rows)
    power = np.array([45.0, 55.0, 50.0])[fuel] + offset
    return pd.DataFrame(
        {
            "price": price,
            "site": random.choice(["north", "south"], rows),
            "fuel": FUELS[fuel],
            "power": power,
            "profit": profit(price, fuel, power) + random.normal(0, 0.1, rows),
            "chance": chances[np.arange(rows), fuel] / 60,
        }
    )


class Heater(gymnasium.Env):
    """Five steps. It refuses an action that is not of its space. The `vents` only cost."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, kind="dict"):
        parts = {"fuel": spaces.Discrete(3), "power": spaces.Box(0, 100, (1,)), "vents": spaces.Box(-1, 1, (2,))}
        self.action_space = spaces.Tuple(parts.values()) if kind == "tuple" else spaces.Dict(parts)
        self._is_masked = kind == "masked"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._next()

    def step(self, action):
        assert self.action_space.contains(action), action
        fuel, power, vents = action.values() if isinstance(action, dict) else action
        assert self._allowed[fuel]
        reward = profit(self._price, fuel, power[0]) - 0.1 * np.square(vents).sum()
        self._steps += 1
        obs, info = self._next()
        return obs, float(reward), self._steps == 5, False, info

    def _next(self):
        self._price = self.np_random.random()
        self._allowed = np.array([not self._is_masked or self.np_random.random() < 0.5, 1, 1], np.int8)
        info = {"action_mask": {"fuel": self._allowed, "power": None, "vents": None}} if self._is_masked else {}
        return np.array([self._price], np.float32), info


def as_tuple():
    return Heater("tuple")


def masked():
    return Heater("masked")


def with_other_parts():
    env = Heater()
    env.action_space = spaces.Dict({"fuel": env.action_space["fuel"], "speed": env.action_space["power"]})
    return env
