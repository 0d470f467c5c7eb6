"""Random tables, and later rows of them as people really type those."""

import unicodedata
from dataclasses import dataclass

import numpy as np
import pandas as pd

LABELS = ["North", "São Paulo", "Straße 5", "Việt Nam", "office", "ΟΔΟΣ", "a+b (c)", "서울", "etc..", "3.5 t"]
ACTIONS = ["hold", "buy", "sell"]
ROWS, EPISODE = 240, 8
RESPELLINGS = [
    str,
    str.upper,
    str.swapcase,
    " {}".format,
    "{}\u00a0\t".format,
    "'{}".format,
    lambda label: label if label.endswith(".") else f"{label}.",
    lambda label: unicodedata.normalize("NFD", label),
    lambda label: label.replace("ffi", "ﬃ").replace("5", "\uff15"),
]


@dataclass
class Table:
    log: pd.DataFrame
    columns: dict
    #: Later rows with every label as the log spells it, and the same rows respelled.
    clean: pd.DataFrame
    untidy: pd.DataFrame
    #: (rows, actions) for the later rows, in the order of `actions`; or None.
    allowed: np.ndarray | None
    actions: list
    #: For an action of several parts: each one's labels, or none for a number. `actions` are then the masked part's.
    parts: dict | None = None


def draw(seed, discrete):
    random = np.random.default_rng(seed)
    kinds = ["number", *random.permutation(["category", "category", "gaps", "flag", "time", "whole"])[: seed % 4 + 2]]
    names = [f"{kind} {place}" for place, kind in enumerate(kinds)]
    names[0] = "action" if seed % 2 else names[0]
    units = 10.0 ** random.integers(-3, 4, len(kinds))
    both = pd.DataFrame(
        {name: _cells(kind, unit, random) for name, kind, unit in zip(names, kinds, units, strict=True)}
    )
    columns = {"obs": names, "episode": "run", "reward": "gain", "action": "move"}
    both["run"], both["gain"] = np.arange(len(both)) // EPISODE, random.normal(1, 1, len(both))
    allowed, actions = None, []
    if discrete:
        actions = [ACTIONS, [0, 1, 2], [-5, 10, 20]][seed % 3]
        taken = random.integers(3, size=len(both))
        both["move"] = np.array(actions)[taken]
        if form := [None, "list", "columns", "list"][seed % 4]:
            allowed = (random.random((len(both), 3)) < 0.5) | (np.arange(3) == taken[:, None])
            columns["action_mask"] = add_mask(
                both, form if min(map(str, actions)) != "-5" else "list", allowed, actions
            )
    else:
        columns["action"] = ["move", "turn"][: 1 + seed % 2]
        for name in columns["action"]:
            both[name] = random.uniform(3, 7, len(both)) * 10.0 ** random.integers(-2, 3)
    log, clean = both[:ROWS].copy(), both[ROWS:].reset_index(drop=True)
    clean.loc[3, names[0]] = np.nan  # a gap where the log had none
    untidy = clean.copy()
    for name in (name for name, kind in zip(names, kinds, strict=True) if kind == "category"):
        clean.loc[[1, 2], name] = ["never seen", ""]
        untidy[name] = [RESPELLINGS[random.integers(len(RESPELLINGS))](label) for label in clean[name]]
    return Table(log, columns, clean, untidy, None if allowed is None else allowed[ROWS:], actions)


def draw_mixed(seed):
    """The action of `draw` becomes one part, among others: a number, a text or a switch, in any order."""
    table, random = draw(seed, discrete=True), np.random.default_rng(seed)
    others = [
        {"power": [], "tone": LABELS[:3]},
        {"tone": LABELS[3:7], "power": [], "angle": []},
        {"tone": LABELS[7:], "switch": [0, 1]},
        {"power": [], "switch": [0, 1]},
    ][seed // 2 % 4]
    for name, labels in others.items():
        numbers = random.uniform(3, 7, ROWS) * 10.0 ** random.integers(-2, 3)
        column = np.array(labels)[random.integers(len(labels), size=ROWS)] if labels else numbers
        for rows in (table.log, table.clean, table.untidy):
            rows[name] = column[: len(rows)]
    parts = {"move": table.actions, **others}
    table.parts = {name: parts[name] for name in random.permutation(list(parts)).tolist()}
    table.columns["action"] = list(table.parts)
    return table


def add_mask(frame, form, allowed, actions):
    """Return the mask's column, or its columns."""
    if form == "list":
        frame["may"] = ["|".join(str(each) for each in np.array(actions)[row]) for row in allowed]
        return "may"
    frame[[f"may_{each}" for each in actions]] = allowed
    return [f"may_{each}" for each in reversed(actions)]


def _cells(kind, unit, random):
    count = ROWS + 40
    numbers = random.normal(2, 1, count) * unit
    if kind == "category":
        return random.choice(random.permutation(LABELS)[:5], count).astype(object)
    if kind == "time":
        return pd.Timestamp("2025-03-01") + pd.to_timedelta(random.integers(10**7, size=count), "s")
    others = {"gaps": np.where(random.random(count) < 0.2, np.nan, numbers), "flag": random.random(count) < 0.5}
    return {**others, "number": numbers, "whole": random.integers(9, size=count)}[kind]
