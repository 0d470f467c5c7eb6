"""Updates a second by the number of threads, up to this host's cores: python benchmarks/threads.py"""

import os

import harness
import synthetic

from ding_ext.cli.console import import_di_engine

CASES = {
    "td3_bc": ("td3_bc", {}, 60),
    "iql": ("iql", {}, 50),
    "cql": ("cql", {}, 10),
    "iql, width 64": ("iql", {"hidden_sizes": [64, 64]}, 200),
}


def main() -> None:
    import torch

    from ding_ext import OfflineDataset, OfflineMemoryDataFetcher, OfflineTrainer, make_policy

    dataset = OfflineDataset.from_arrays(**synthetic.columns(100_000))
    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    for title, (kind, settings, steps) in CASES.items():
        cfg, policy = make_policy(kind, dataset, cuda=False, **settings)
        parts = (OfflineMemoryDataFetcher, dataset), (OfflineTrainer, policy)
        turn = harness.through_task(lambda cfg=cfg, parts=parts: [each(cfg, given) for each, given in parts], steps, 2)
        turns = {str(count): lambda count=count, turn=turn: torch.set_num_threads(count) or turn() for count in counts}
        harness.print_table(f"{title}, threads", harness.compare(turns, rounds=7), "ms", against="1")


if __name__ == "__main__":
    import_di_engine()
    main()
