"""A clinic whose best policy is known, and the layouts in which people write such a log.

A stay has 8 days. `treat` costs 1 and adds 1 to health. The last day also pays 5 times its health. Random actions earn
14, and the best policy 28.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import ding_ext

DAYS, BEST = 8, 28
COLUMNS = {"obs": ["day", "health"], "episode": "patient"}


def log(patients=400, seed=0, lengths=None):
    """With `lengths`, stays start on later days, and so are shorter."""
    random, rows = np.random.default_rng(seed), []
    for patient in range(patients):
        health = 0
        for step, day in enumerate(range(DAYS - (DAYS if lengths is None else lengths[patient]), DAYS)):
            treat, last = bool(random.integers(2)), day == DAYS - 1
            reward = 5.0 * health * last - treat
            rows.append((patient, step, day, health, "treat" if treat else "wait", reward, last))
            health += treat
    return pd.DataFrame(rows, columns=["patient", "step", "day", "health", "action", "reward", "done"])


def truth(table):
    """Each transition as (day, health, treated, reward, next day, next health), with -1 after a terminal one."""
    treated = (table["action"] == "treat").astype(int)
    following = [np.where(table["done"], -1, values) for values in (table["day"] + 1, table["health"] + treated)]
    return sorted(zip(table["day"], table["health"], treated, table["reward"], *following, strict=True))


def transitions(batch):
    """The same, from a batch. Its actions are places among the sorted labels, so `treat` is 0."""
    obs, next_obs, done = (np.asarray(batch[name]) for name in ("obs", "next_obs", "done"))
    following = np.where(done[:, None], -1, next_obs)
    columns = *obs.T, 1 - np.asarray(batch["action"]), np.asarray(batch["reward"]), *following.T
    return sorted(zip(*(each.tolist() for each in columns), strict=True))


def earned(run):
    policy, health, total = ding_ext.load_policy(run), 0, 0
    for day in range(DAYS):
        treat = policy.predict([{"day": day, "health": health}])[0] == "treat"
        total += 5 * health * (day == DAYS - 1) - treat
        health += treat
    return total


def with_outcome_rows(table, features=True):
    """The payoff stands in a row of its own, which has no action."""
    last = table[table["done"]]
    treated = last["action"] == "treat"
    outcomes = last.assign(step=last["step"] + 1, action=None, reward=5.0 * last["health"])
    outcomes = (
        outcomes.assign(day=DAYS, health=last["health"] + treated)
        if features
        else outcomes.assign(day=None, health=None)
    )
    decisions = table.assign(reward=-1.0 * (table["action"] == "treat"), done=False)
    return pd.concat([decisions, outcomes]).sort_values(["patient", "step"], ignore_index=True)


def lagged(table):
    """Each row holds the action and the reward that led to it."""
    health = table["health"] + (table["action"] == "treat")
    later = table.assign(step=table["step"] + 1, day=table["day"] + 1, health=health)
    first = table[table["step"] == 0].assign(action=None, reward=np.nan, done=False)
    return pd.concat([first, later]).sort_values(["patient", "step"], ignore_index=True)


def padded(table, how, length=12):
    last = table[table["done"]]
    filler = {"repeats": {}, "zeros": dict(day=0, health=0, action="wait", reward=0.0)}[how]
    rows = [last.assign(step=step, **filler)[last["step"] < step] for step in range(length)]
    return pd.concat([table, *rows]).sort_values(["patient", "step"], ignore_index=True)


ROWS = {
    "plain": lambda table: table,
    "outcome": with_outcome_rows,
    "bare outcome": lambda table: with_outcome_rows(table, features=False),
    "lagged": lagged,
}
#: From the step numbers, with gaps that differ from patient to patient, to the name and the cells of their column.
STEPS = {
    "numbers": lambda steps, _: ("step", steps),
    "t": lambda steps, _: ("t", steps),
    "fives": lambda steps, _: ("timestep", 5 * steps),
    "gaps": lambda _, spaced: ("step", spaced),
    "seconds": lambda _, spaced: ("timestamp", 1_700_000_000 + 60 * spaced),
    "working days": lambda steps, _: ("date", np.busday_offset("2025-01-08", steps).astype(str)),
    "visits": lambda _, spaced: ("date", (np.datetime64("2025-02-20") + spaced.to_numpy()).astype(str)),
    "months": lambda steps, _: ("date", (2024 + (steps + 9) // 12) * 100 + (steps + 9) % 12 + 1),
}
ENDS = {
    "none": lambda done: {},
    "done": lambda done: {"done": done},
    "terminated": lambda done: {"terminated": done.astype(int)},
    "both": lambda done: {"terminated": done, "truncated": False},
    "not_done": lambda done: {"not_done": ~done},
    "discount": lambda done: {"discount": 0.99 * ~done},
    "masks": lambda done: {"masks": 1.0 * ~done},
}
SAVE = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "parquet": lambda table, path: table.to_parquet(path, index=False),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
}
CHOICES = {
    "rows": list(ROWS),
    "padding": [None, None, "zeros", "repeats"],
    "steps": list(STEPS),
    "ends": list(ENDS),
    "order": ["by patient", "by step", "newest first", "shuffled"],
    "copies": [None, "some", "all"],
    "files": ["one", "by day", "by patient", "at random"],
    "kind": list(SAVE),
}


@dataclass(frozen=True)
class Layout:
    rows: str = "plain"
    padding: str | None = None
    steps: str = "numbers"
    ends: str = "done"
    order: str = "by patient"
    copies: str | None = None
    files: str = "one"
    kind: str = "csv"

    @classmethod
    def drawn(cls, random):
        return cls(**{name: options[random.integers(len(options))] for name, options in CHOICES.items()})

    def write(self, table, folder, random):
        table = ROWS[self.rows](table)
        if self.padding and self.ends != "none":  # with no flag, nothing says that a row is padding
            table = padded(table, self.padding)
        spaced = pd.Series(random.integers(1, 5, len(table))).groupby(table["patient"]).cumsum()
        name, steps = STEPS[self.steps](table["step"], spaced)
        parts = {"one": 0, "by day": table["step"], "by patient": table["patient"] % 40}
        file = parts.get(self.files, random.integers(0, 5, len(table)))
        table = table.drop(columns=["step", "done"]).assign(
            **{name: steps}, **ENDS[self.ends](table["done"]), file=file, place=table["step"]
        )
        if self.copies == "some":
            table = pd.concat([table, table.sample(3, random_state=random)])
        table = {
            "by patient": table,
            "by step": table.sort_values("place", kind="stable"),
            "newest first": table[::-1],
            "shuffled": table.sample(frac=1, random_state=random),
        }[self.order]
        table = pd.concat([table, table]) if self.copies == "all" else table
        Path(folder).mkdir()
        for number, rows in table.groupby("file"):
            names = random.permutation([each for each in table if each not in ("file", "place")])
            SAVE[self.kind](rows[names], Path(folder, f"part{number}.{self.kind}"))
        return folder
