"""Times this checkout beside another, such as the last release: python benchmarks/release.py OTHER_CHECKOUT

Each has a process of its own, and they take turns. The other needs its C kernels built, or copied from this one.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

TURNS = 9
#: name: (the log, the policy, whether it updates, the steps of a turn)
STEPS = {
    "a batch of arrays": ("arrays", "iql", False, 8000),
    "a batch of a table": ("table", "discrete_iql", False, 8000),
    "a batch of windows": ("arrays", "dt", False, 2000),
    **{f"an update of {name}": ("arrays", name, True, 100) for name in ("bc", "td3_bc", "iql", "rebrac")},
    "an update of cql": ("arrays", "cql", True, 10),
    "an update of dt": ("arrays", "dt", True, 20),
    "an update of discrete_iql": ("table", "discrete_iql", True, 100),
}
CASES = [*STEPS, "make_policy and the fetcher's scaling"]


def logs() -> dict[str, Any]:
    import numpy as np
    import pandas as pd

    import ding_ext

    random, rows = np.random.default_rng(0), 200_000
    obs, ends = random.normal(size=(rows, 17)).astype("f4"), np.arange(rows) % 1000 == 999
    arrays = dict(obs=obs, action=np.tanh(obs[:, :6]), reward=obs[:, 0], terminated=ends)
    features = {"heat": obs[:, 0], "load": np.where(obs[:, 1] > 1, np.nan, obs[:, 2])}
    features.update({name: random.choice([*"abcdefgh"], rows) for name in ("site", "sky")})
    table = pd.DataFrame({**features, "action": random.choice(["off", "on"], rows), "reward": obs[:, 3], "done": ends})
    return {
        "arrays": ding_ext.OfflineDataset.from_arrays(**arrays),
        "table": ding_ext.load_dataset(table, columns={"obs": list(features)}),
    }


def turn_of(case: str, data: dict[str, Any]) -> Callable[[], float]:
    from harness import repeated, through_task

    import ding_ext

    if case not in STEPS:
        log = data["arrays"]
        return repeated(lambda: ding_ext.OfflineMemoryDataFetcher(ding_ext.make_policy("iql", log)[0], log), 1)
    name, algorithm, updates, steps = STEPS[case]
    cfg, policy = ding_ext.make_policy(algorithm, data[name])

    def middleware() -> list[Any]:
        trainer = [ding_ext.OfflineTrainer(cfg, policy)] if updates else []
        return [ding_ext.OfflineMemoryDataFetcher(cfg, data[name]), *trainer]

    return through_task(middleware, steps, warm_up=8)


def work() -> None:
    """Take a turn at each case that is named on standard input."""
    data, turns = logs(), dict[str, Callable[[], float]]()
    for case in map(str.strip, sys.stdin):
        turns[case] = turns.get(case) or turn_of(case, data)
        print("seconds", turns[case](), flush=True)


def seconds_of(worker: Any, case: str) -> float:
    print(case, file=worker.stdin, flush=True)
    return next(float(line.split()[1]) for line in worker.stdout if line.startswith("seconds"))


def main(other: str) -> None:
    pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with ExitStack() as stack:
        workers = []
        for checkout in (Path(__file__).absolute().parents[1], Path(other).absolute()):
            environment = {**os.environ, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
            workers.append(stack.enter_context(subprocess.Popen([sys.executable, __file__], env=environment, **pipes)))
        print("| | This, ms | The other, ms | Ratio |\n|---|---|---|---|")
        for case in CASES:
            turns = [[seconds_of(worker, case) for worker in workers] for _ in range(TURNS)]
            ours, theirs = (1000 * statistics.median(each) for each in zip(*turns, strict=True))
            ratio = statistics.median(first / second for first, second in turns)
            print(f"| {case} | {ours:.3g} | {theirs:.3g} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else work()
