"""How often `familiar` flags held-out rows, and rows with a feature in the wrong unit.

    python benchmarks/familiar.py [PUBLIC_DATA]

A fifth of each log is held out, with five seeds. Each numeric feature in turn is then put in another unit, and the rows
that this takes outside the training rows' range are counted.
"""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ding_ext import OfflineDataset, load_dataset
from ding_ext.models.ranges import Ranges, features_of

#: (factor, offset): cents, thousands, a tenfold, kilometres for miles, and Fahrenheit.
UNITS = ((100, 0), (0.001, 0), (10, 0), (1.609, 0), (1.8, 32))
HILLSTROM = ["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]
PUBLIC = {
    "hillstrom/hillstrom.csv.gz": {
        "bandit": True,
        "columns": {"obs": HILLSTROM, "action": "segment", "reward": "visit"},
    },
    "d3rlpy/pendulum_replay.h5": {},
    "d3rlpy/cartpole_replay.h5": {},
    "minari/door-human-v2": {},
    "neorl2/DMSD.npz": {},
    "neorl2/SafetyHalfCheetah.npz": {},
    "d4rl/hopper_medium_9k.npz": {},
    "d4rl/hopper_medium_replay_8k.npz": {},
    "pusht/pusht_human.npz": {},
}


def bandit(columns: dict[str, np.ndarray]) -> OfflineDataset:
    rows = len(next(iter(columns.values())))
    table = pd.DataFrame(columns).assign(action=np.arange(rows) % 2, reward=np.arange(rows) % 3)
    return load_dataset(table, bandit=True, columns={"obs": list(columns)})


def logs(public: Path | None) -> Iterator[tuple[str, OfflineDataset]]:
    random = np.random.default_rng(0)

    def numbered(values: np.ndarray) -> dict[str, np.ndarray]:
        return {f"x{place}": column for place, column in enumerate(values.T)}

    yield "5 uniform, 500 rows", bandit(numbered(random.uniform(10, 50, (500, 5))))
    yield "200 normal, 3,000 rows", bandit(numbered(random.normal(20, 5, (3000, 200))))
    yield "10 log-normal, 5,000 rows", bandit(numbered(random.lognormal(3, 1.5, (5000, 10))))
    yield "5 Pareto, 5,000 rows", bandit(numbered(1 + random.pareto(1.1, (5000, 5))))
    yield "100 log-normal, 5,000 rows", bandit(numbered(random.lognormal(3, 1, (5000, 100))))
    yield "300 sparse counts, 2,000 rows", bandit(numbered(random.poisson(np.geomspace(1e-4, 1, 300), (2000, 300))))
    towns = np.char.add("town", random.zipf(1.4, 3000).astype(str))
    gappy = np.where(random.random((3000, 40)) < np.geomspace(1e-4, 0.3, 40), np.nan, random.gamma(2, 9, (3000, 40)))
    yield "towns and 40 with gaps, 3,000 rows", bandit({"town": towns, **numbered(gappy)})
    if public is not None:
        yield from ((name, load_dataset(public / name, **reading)) for name, reading in PUBLIC.items())
        path = public / "open_bandit/bts_men.csv.gz"
        obs = [name for name in pd.read_csv(path, nrows=1) if name.startswith(("user", "position", "timestamp"))]
        yield (
            "open_bandit",
            load_dataset(path, bandit=True, columns={"obs": obs, "action": "item_id", "reward": "click"}),
        )


def measure(log: OfflineDataset, seed: int) -> tuple[float, np.ndarray]:
    """The share of held-out rows that is flagged; and for each unit, the rows flagged and the rows outside."""
    training, held_out = log.split(0.2, seed)
    ranges = Ranges.fit(training)
    seen, fresh = (ranges.logged(each, np.arange(len(each))) for each in (training, held_out))
    some, counts = fresh[:: len(fresh) // 2000 + 1], np.zeros((len(UNITS), 2))
    is_number = np.array([each.standardised for _, each in features_of(log.log.spec, ranges.sizes)])
    low, high = np.nanmin(seen, 0), np.nanmax(seen, 0)
    for place, (factor, offset) in enumerate(UNITS):
        changed = some * factor + offset  # each column is judged alone
        outside = ((changed < low) | (changed > high)) & is_number
        counts[place] = (ranges.outside(changed) & outside).sum(), outside.sum()
    return ranges.outside(fresh).any(1).mean(), counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{'log':36} held out: mean, most   flagged: all   x100  /1000    x10   x1.6      F")
    for name, log in logs(Path(sys.argv[1]) if sys.argv[1:] else None):
        shares, counts = zip(*(measure(log, seed) for seed in range(5)), strict=True)
        flagged, outside = np.sum(counts, 0).T
        each = " ".join(f"{share:6.1%}" for share in flagged / outside)
        print(f"{name:36} {np.mean(shares):14.2%} {max(shares):5.2%} {flagged.sum() / outside.sum():14.1%} {each}")
