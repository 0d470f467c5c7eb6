"""A prioritised batch of 256 and its priority update, beside a TD3+BC update: python benchmarks/priorities.py [ROWS]"""

import itertools
import sys

import harness
import numpy as np
import synthetic
from synthetic import BATCH


def measure(rows: int) -> None:
    from ding_ext import OfflineDataset, OfflineMemoryDataFetcher, OfflineTrainer, PrioritisedSampler, make_policy

    dataset = OfflineDataset.from_arrays(**synthetic.columns(rows))
    random = np.random.default_rng(0)
    errors = itertools.cycle(random.exponential(size=(100, BATCH)).tolist())
    sampler = PrioritisedSampler()
    sampler.sample(rows, BATCH, random)
    sampler.update(np.arange(rows), random.exponential(size=rows))
    cfg, policy = make_policy("td3_bc", dataset, batch_size=BATCH, cuda=False)
    other_policy = make_policy("td3_bc", dataset, batch_size=BATCH, cuda=False)[1]

    def give_priorities(ctx) -> None:
        ctx.train_output = {"priority": next(errors)}

    def sampler_alone() -> None:
        sampler.update(sampler.sample(rows, BATCH, random)[0], next(errors))

    def prioritised() -> OfflineMemoryDataFetcher:
        return OfflineMemoryDataFetcher(cfg, dataset, sampler=sampler)

    contenders = {
        "a TD3+BC update": harness.through_task(
            lambda: [OfflineMemoryDataFetcher(cfg, dataset), OfflineTrainer(cfg, policy)], 200, 20
        ),
        "a prioritised batch, gathered and scaled, and its priority update": harness.through_task(
            lambda: [prioritised(), give_priorities], 1000, 20
        ),
        "of that, the sampler": harness.repeated(sampler_alone, 1000),
        "a TD3+BC update on prioritised batches": harness.through_task(
            lambda: [prioritised(), OfflineTrainer(cfg, other_policy)], 200, 20
        ),
    }
    harness.print_table(f"{rows:,} rows", harness.compare(contenders, rounds=7), "µs", against="a TD3+BC update")


if __name__ == "__main__":
    harness.quiet_single_thread()
    measure(int(sys.argv[1]) if sys.argv[1:] else 10**6)
