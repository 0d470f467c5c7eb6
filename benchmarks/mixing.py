"""A mixed batch beside one from a single source, and the memory of an online run: python benchmarks/mixing.py"""

import tempfile
from pathlib import Path
from typing import Any

import harness
import numpy as np
import synthetic
from synthetic import BATCH


def fetching() -> None:
    from easydict import EasyDict

    from ding_ext import FileStream, OfflineDataset, OfflineMemoryDataFetcher, OfflineStreamFetcher

    def turn(fetcher: Any, data: Any, steps: int) -> harness.Turn:
        mix = {"mix": [1] * len(data)} if isinstance(data, list) else {}
        cfg = EasyDict(policy=dict(cuda=False, learn=dict(batch_size=BATCH)), offline=dict(normalize_obs=True, **mix))
        return harness.through_task(lambda: [fetcher(cfg, data)], steps, 1)

    few, many, more = (OfflineDataset.from_arrays(**synthetic.columns(rows)) for rows in (5000, 200_000, 200_000))
    cases = {"one source": many, "5,000 rows and 200,000": [few, many], "200,000 rows twice": [more, many]}
    turns = {name: turn(OfflineMemoryDataFetcher, data, 10_000) for name, data in cases.items()}
    harness.print_table("In memory", harness.compare(turns, 7), "µs", against="one source")
    with tempfile.TemporaryDirectory() as folder:
        for index in range(16):
            np.savez(Path(folder, f"{index}.npz"), **synthetic.columns(10_000))
        stream = FileStream(folder, workers=0)
        cases = {"one source": stream, "5,000 rows in memory and a stream": [few, stream]}
        turns = {name: turn(OfflineStreamFetcher, data, 2000) for name, data in cases.items()}
        harness.print_table("Streamed", harness.compare(turns, 5), "µs", against="one source")


def memory() -> None:
    import psutil
    from ding.framework import OfflineRLContext, task
    from online import recorded

    import ding_ext

    data, seen = recorded("Pendulum-v1", 10, 0), {}
    with tempfile.TemporaryDirectory() as folder, task.start(ctx=OfflineRLContext()):
        settings = dict(online_steps=60_000, online_buffer=10_000, online_updates=0.02)
        cfg, policy = ding_ext.make_policy("rebrac", data, exp_name=folder, **settings)
        task.use(ding_ext.OfflineMemoryDataFetcher(cfg, data))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OnlineCollector(cfg, policy, "Pendulum-v1"))
        task.use(lambda ctx: ctx.env_step % 10_000 or seen.update({ctx.env_step: psutil.Process().memory_info().rss}))
        task.run()
    print("\nResident MB, with a buffer of 10,000:", {steps: round(size / 1e6, 1) for steps, size in seen.items()})


if __name__ == "__main__":
    harness.quiet_single_thread()
    fetching()
    memory()
