"""Time and memory from a table to a fitted spec, at two sizes: python benchmarks/tables.py"""

import tempfile
import time
from functools import partial

import harness
import pyarrow

COLUMNS = dict(episode="trip", step="date", action="fare", reward="revenue", action_mask="on_sale")
COLUMNS["obs"] = ["route", "days_left", "seats_left", "rival_fare"]


def prepare(source: object) -> None:
    from ding_ext import OfflineMemoryDataFetcher, load_dataset, make_policy

    dataset = load_dataset(source, columns=COLUMNS)
    OfflineMemoryDataFetcher(make_policy("discrete_iql", dataset)[0], dataset.split(0.1)[0])


def main() -> None:
    from dizoo_examples.fares import make_log

    prepare(make_log(100))
    print("| Source | Rows | Seconds | Peak MB | Ten times the rows: time | memory |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        logs = [make_log(trips) for trips in (6000, 60_000)]
        for kind in ("CSV", "Parquet", "DataFrame"):
            found = []
            for log in logs:
                source = log if kind == "DataFrame" else f"{folder}/log"
                if kind != "DataFrame":
                    (log.to_csv if kind == "CSV" else log.to_parquet)(source, index=False)
                pyarrow.default_memory_pool().release_unused()
                start = time.process_time()
                memory = harness.extra_memory(partial(prepare, source))
                found.append((time.process_time() - start, memory))
            (seconds, memory), (longer, more) = found
            sizes = f"{len(logs[0]):,} | {seconds:.2f} | {memory / 1e6:.0f}"
            print(f"| {kind} | {sizes} | {longer / seconds:.1f}x | {more / memory:.1f}x |")


if __name__ == "__main__":
    harness.quiet_single_thread()
    main()
