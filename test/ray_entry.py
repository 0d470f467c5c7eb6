"""Starts a real Ray that reaches nothing but loopback, runs the Ray example, and prints what other sources give."""

import json
import os
import runpy
import tempfile
from pathlib import Path


def main():
    import numpy as np
    import pipelines
    import ray

    from ding_ext import OfflineStreamFetcher, TrainingData

    def rows(source, steps, **options):
        seen, cfg = [], {"policy": {"learn": {"batch_size": 4}}, "offline": {"iter_batches_kwargs": options}}
        pipelines.run(
            steps,
            lambda: [OfflineStreamFetcher(cfg, source), lambda ctx: seen.extend(ctx.train_data["obs"]["x"].tolist())],
        )
        return seen

    runpy.run_path(str(Path(__file__).parents[1] / "dizoo_examples/pendulum_ray.py"), run_name="__main__")
    table = ray.data.from_items([{"obs/x": float(row)} for row in range(12)], override_num_blocks=1)
    failed = ray.remote(lambda: 1 / 0).remote()
    references = TrainingData(batch_refs=[ray.put({"x": np.arange(3)}), failed])
    found = {
        "iterator": rows(table.iterator(), 4),
        "split": rows(TrainingData(iterators=table.streaming_split(1, equal=True)), 4),
    }
    shuffled = rows(table, 3, local_shuffle_buffer_size=12, prefetch_batches=2)
    found["shuffled"] = sorted(shuffled) == list(range(12)) != shuffled
    found.update(references=next(iter(references.minibatches()))["x"].tolist(), lost=references.lost)
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        # Without these, Ray aims a socket at a public address to find its own, and asks cloud metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        import ray

        ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=home)
        try:
            main()
        finally:
            ray.shutdown()
