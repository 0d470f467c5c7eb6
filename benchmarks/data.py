"""Loading, converting, views and shared memory: python benchmarks/data.py [load] [csv] [views] [mapped]

It writes up to 5 GB to the temporary folder.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import harness
import numpy as np
import psutil
import synthetic
from synthetic import BATCH

D4RL = dict(
    observations="obs",
    actions="action",
    rewards="reward",
    next_observations="next_obs",
    terminals="terminated",
    timeouts="truncated",
)


def load(scratch: Path) -> None:
    from ding_ext import load_dataset
    from ding_ext.data.formats.convert import convert

    def measure(rows: int) -> None:
        path, data = scratch / "log.hdf5", synthetic.columns(rows)
        with h5py.File(path, "w") as file:
            for theirs, ours in D4RL.items():
                file[theirs] = data.pop(ours)

        def raw() -> list:
            with h5py.File(path) as file:
                return [file[name][()] for name in file]

        contenders = {"ours": harness.repeated(lambda: load_dataset(path), 1), "h5py": harness.repeated(raw, 1)}
        harness.print_table(f"Load {rows:,} rows", harness.compare(contenders, rounds=7), "ms", against="h5py")
        loading = harness.extra_memory(lambda: load_dataset(path))
        converting = harness.extra_memory(lambda: convert(path, scratch / str(rows), to_minari=False))
        opening = harness.repeated(lambda: load_dataset(scratch / str(rows)), 5)()
        print(
            f"The file has {path.stat().st_size / 1e6:,.0f} MB. Loading peaks at {loading / 1e6:,.0f} MB, converting "
            f"at {converting / 1e6:,.0f} MB. The converted folder opens in {opening * 1e3:.1f} ms."
        )
        path.unlink()

    measure(10**6)
    measure(10**7)


def csv(scratch: Path) -> None:
    import pyarrow as pa
    import pyarrow.csv

    from ding_ext import load_dataset

    def measure(rows: int, width: int, digits: int | None) -> None:
        random, path, row = np.random.default_rng(0), scratch / "log.csv", np.arange(rows)
        features = random.normal(size=(width - 4, rows))
        columns = {
            f"obs_{index}": each if digits is None else each.round(digits) for index, each in enumerate(features)
        }
        own = dict(episode=row // 100, step=row % 100, action=random.integers(0, 4, rows), reward=random.random(rows))
        pyarrow.csv.write_csv(pa.table({**own, **columns}), path)
        contenders = {
            "ours": harness.repeated(lambda: load_dataset(path), 1),
            "pyarrow": harness.repeated(lambda: pyarrow.csv.read_csv(path), 1),
        }
        title = (
            f"{rows:,} rows by {width} columns, with {digits or 'all'} decimals, {path.stat().st_size / 1e6:,.0f} MB"
        )
        for threads in sorted({1, os.cpu_count() or 1}):
            pa.set_cpu_count(threads)
            harness.print_table(f"{title}, {threads} threads", harness.compare(contenders, rounds=3), "ms", "pyarrow")
        code = f"harness.extra_memory(lambda: load_dataset({str(path)!r}))"
        script = f"import harness; from ding_ext import load_dataset; print({code})"
        threaded = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        peak = float(subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent, env=threaded))
        arrays = load_dataset(path).log.nbytes
        print(f"A new process peaks {peak / 1e6:,.0f} MB higher, {peak / arrays:.1f} times the arrays' memory.")

    for rows, width in ((10**6, 20), (10**5, 500)):
        measure(rows, width, None)
        measure(rows, width, 3)


def views(_: Path) -> None:
    from ding.framework import OfflineRLContext

    from ding_ext import OfflineDataset, OfflineMemoryDataFetcher

    cfg = {"policy": {"batch_size": BATCH}}

    def measure(name: str, rows: int, steps: int, view_of: object) -> None:
        view = view_of(
            OfflineDataset.from_arrays(**{**synthetic.columns(rows, images=name == "stacks"), "next_obs": None})
        )
        fetcher, ctx = OfflineMemoryDataFetcher(cfg, view), OfflineRLContext()
        fetcher(ctx)
        batch = list(ctx.train_data.values())
        draws = itertools.cycle(np.random.default_rng(0).integers(len(view), size=(50, BATCH)))
        gathered = list(view[next(draws)].values())
        with harness.peer("sampling.py", f"d3rlpy:{name}", rows) as d3rlpy:
            contenders = {
                "ours": harness.repeated(lambda: fetcher(ctx), steps),
                "d3rlpy": d3rlpy,
                "a copy of the batch's bytes": harness.repeated(lambda: [each.clone() for each in batch], steps),
            }
            if name == "stacks":
                contenders["ours, as uint8"] = harness.repeated(lambda: view[next(draws)], steps)
                contenders["a copy, as uint8"] = harness.repeated(lambda: [each.clone() for each in gathered], steps)
            harness.print_table(name, harness.compare(contenders, rounds=5), "µs")

    measure("n-step", 10**6, 1000, lambda dataset: dataset.n_step(3, 0.99))
    measure("windows", 10**6, 200, lambda dataset: dataset.windows(20))
    measure("stacks", 50_000, 15, lambda dataset: dataset.stack_frames(4))


def mapped(scratch: Path) -> None:
    """Proportional set size counts a page that two processes share as half in each."""
    from ding_ext import OfflineDataset
    from ding_ext.data.formats import folder

    rows, path, run = 500_000, scratch / "mapped", scratch / "run"
    obs = np.random.default_rng(0).random((rows, 1000), np.float32)
    folder.write(OfflineDataset.from_arrays(**{**synthetic.columns(rows), "obs": obs, "next_obs": None}), path, [])
    flags = f"--data {path} --out {run} --policy bc --learners 2 --steps 1000000 --set offline.eval_every=1000000"
    with subprocess.Popen(
        [sys.executable, "-m", "ding_ext", "train", *flags.split()], stdout=subprocess.DEVNULL
    ) as job:
        while job.poll() is None and not (run / "ckpt/iteration_1000.pth.tar").exists():  # an epoch is 879 steps
            time.sleep(0.5)
        maps = [
            [each for each in node.memory_maps() if str(path) in each.path]
            for node in psutil.Process(job.pid).children()
        ]
        private = [node.memory_full_info().uss for node in psutil.Process(job.pid).children()]
        job.terminate()
    touched, held = (sum(getattr(each, kind) for node in maps for each in node) for kind in ("rss", "pss"))
    print(
        f"\nTwo learners on {obs.nbytes / 1e9:.2f} GB have touched {touched / 1e9:.2f} GB between them, and hold "
        f"{held / 1e9:.2f} GB. The larger one has {max(private) / 1e9:.2f} GB to itself."
    )


if __name__ == "__main__":
    harness.quiet_single_thread()
    for part in sys.argv[1:] or ["load", "csv", "views", "mapped"]:
        with tempfile.TemporaryDirectory() as folder_name:
            {"load": load, "csv": csv, "views": views, "mapped": mapped}[part](Path(folder_name))
