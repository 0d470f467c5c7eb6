"""How often `inspect --against` reports drift between two logs from one source, and how often it finds a real change.

python benchmarks/drift.py [TRIALS]
"""

import sys
import warnings

import numpy as np
from scipy.signal import lfilter

from ding_ext import OfflineDataset
from ding_ext.explain.drift import drift_between

#: The episodes of the old log and of the new, their length, and the number of features.
SOURCES = {
    "independent rows": (4000, 1000, 1, 8),
    "100 features": (1000, 500, 1, 100),
    "correlated episodes": (100, 30, 50, 8),
    "five new episodes": (100, 5, 50, 8),
}
#: Of the first feature, whose mean is 5 and whose standard deviation is about 1.
CHANGES = {
    "none": lambda values: values,
    "+0.5 sd": lambda values: values + 0.5,
    "+1 sd": lambda values: values + 1,
    "x100": lambda values: values * 100,
    "/100": lambda values: values / 100,
}


def log_of(random, episodes, length, features, change):
    """Half of the variance is an episode's own level, and half is a slow process within it. Odd features are skewed."""
    slow = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], random.normal(size=(episodes, length + 30, features)), axis=1)
    values = ((slow[:, 30:] + random.normal(size=(episodes, 1, features))) / np.sqrt(2)).reshape(-1, features)
    values[:, 1::2] = np.exp(values[:, 1::2])
    values[:, 0] = change(values[:, 0] + 5)
    ends = np.arange(len(values)) % length == length - 1
    return OfflineDataset.from_arrays(
        obs=values.astype(np.float32), action=ends * 1, reward=ends * 1.0, terminated=ends
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    trials, random = int(sys.argv[1]) if sys.argv[1:] else 100, np.random.default_rng(0)
    for source, (old, new, *shape) in SOURCES.items():
        for name, change in CHANGES.items():
            count, found, units = trials if name == "none" else max(trials // 10, 1), 0, 0
            for _ in range(count):
                logs = log_of(random, old, *shape, CHANGES["none"]), log_of(random, new, *shape, change)
                drifts = [each for each in drift_between(*logs) if name == "none" or each.feature == "obs[0]"]
                found += bool(drifts)
                units += any(each.kind == "unit" for each in drifts)
            print(f"{source:<20} {name:<8} reported in {found} of {count}, as another unit in {units}", flush=True)
