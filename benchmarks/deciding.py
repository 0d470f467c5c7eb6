"""`ding-ext predict` on a million rows, beside reading the file and running the network; and a single row.

    python benchmarks/deciding.py [ROWS]

Times are CPU seconds on one thread, less those for a file of one row. The network gets ready inputs.
"""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

import ding_ext
from ding_ext.acting.deciding.decider import Decider
from ding_ext.algorithms.acting import greedy
from ding_ext.cli.main import commands
from ding_ext.models.reference import Reference

NUMBERS = [f"x{index}" for index in range(8)]
COLUMNS = {"obs": [*NUMBERS, "region", "plan"], "action": "offer", "reward": "profit"}


def customers(rows: int) -> pa.Table:
    random = np.random.default_rng(rows)
    labels = {"region": ["north", "south", "east", "west"], "plan": ["basic", "plus"]}
    columns = {name: random.gamma(3, 20, rows).round(2) for name in NUMBERS}
    columns |= {name: pa.array(each).take(random.integers(0, len(each), rows)) for name, each in labels.items()}
    return pa.table({"customer": np.arange(rows), **columns})


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        work(*arguments)
    return time.process_time() - start


def predict(*paths: Path) -> None:
    commands.main(["predict", *map(str, paths), "--explore", "0.1"], standalone_mode=False)


def main(rows: int, folder: Path) -> None:
    log = customers(20_000).to_pandas()
    log["offer"] = np.random.default_rng(0).choice(["none", "coupon", "gift"], len(log))
    log["profit"] = (log["offer"] == "gift") * (log["x0"] - 60)
    data, table = ding_ext.load_dataset(log, columns=COLUMNS, bandit=True), customers(rows)
    print(f"ranges and clone of 20,000 rows: {seconds(Reference.fit, [data], True):.2f} s")
    pa.csv.write_csv(table, folder / "in.csv")
    pa.csv.write_csv(table[:1], folder / "one.csv")
    pa.parquet.write_table(table, folder / "in.parquet")
    readers = {"csv": (pd.read_csv, pa.csv.read_csv), "parquet": (pd.read_parquet, pa.parquet.read_table)}
    reading = {kind: [seconds(read, folder / f"in.{kind}") for read in each] for kind, each in readers.items()}
    for name in ("discrete_iql", "discrete_linear"):
        with contextlib.redirect_stdout(io.StringIO()):
            actor = ding_ext.fit(data, name, steps=20, out=folder / name, held_out=0).actor
        inputs = actor.greedy.inputs(data[np.arange(rows) % len(data)]["obs"]).split(4096)
        network = sum(seconds(greedy, actor.algorithm, each) for each in inputs)
        for kind, (pandas, arrow) in reading.items():
            start = [seconds(predict, folder / name, folder / "one.csv", folder / f"{name}{at}.{kind}") for at in "ab"]
            ours = seconds(predict, folder / name, folder / f"in.{kind}", folder / f"{name}.{kind}") - min(start)
            rest = ours - network
            print(
                f"{name}, {kind}: predict {ours:.2f} s, network {network:.2f} s, reading {pandas:.2f} s (pandas) or "
                f"{arrow:.2f} s (Arrow); the rest is {rest / pandas:.1f} or {rest / arrow:.1f} readings"
            )
        decider, records = Decider(actor, explore=0.1), table[:2000].to_pylist()
        decider.warm_up()
        for label, change in (("familiar", {}), ("unfamiliar", {"x0": 1e6})):
            times = [seconds(lambda row, d=decider: d.decide([row]).actions(), row | change) for row in records]
            median, slow = 1e6 * np.quantile(times, [0.5, 0.99])
            print(f"{name}, one {label} row: median {median:.0f} µs, 99% {slow:.0f} µs")


if __name__ == "__main__":
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    with tempfile.TemporaryDirectory() as temporary:
        main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, Path(temporary))
