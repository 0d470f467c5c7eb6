"""A batch of 256, through task.run and ready for the policy: python benchmarks/fetch.py [ROWS...]"""

import sys
from contextlib import ExitStack

import harness
import synthetic
from synthetic import BATCH


def measure(rows: int) -> None:
    import torch
    from ding.framework.middleware import offline_data_fetcher
    from ding.utils.data import default_collate
    from easydict import EasyDict

    from ding_ext import OfflineDataset, OfflineMemoryDataFetcher

    data = synthetic.columns(rows)
    dataset = OfflineDataset.from_arrays(**data)
    cfg = EasyDict(policy=dict(cuda=False, learn=dict(batch_size=BATCH)))
    normalising = EasyDict(cfg, offline=dict(normalize_obs=True))
    # Whole epochs, so that ordering them counts, but short of gathering ahead into one more.
    steps = max(rows, 2 * 10**6) // BATCH - 64

    tensors = [torch.from_numpy(data[name]) for name in ("obs", "action", "reward", "next_obs", "terminated")]
    indices = torch.randint(rows, (4000, BATCH)).unbind()

    def bare() -> None:
        for index in indices:
            for column in tensors:
                column.index_select(0, index)

    def drawing() -> None:
        index = torch.randint(rows, (BATCH,))
        for column in tensors:
            column.index_select(0, index)

    stock = offline_data_fetcher(cfg, harness.Rows(data), collate_fn=default_collate)
    with ExitStack() as stack:
        contenders = {
            "ours": harness.through_task(lambda: [OfflineMemoryDataFetcher(cfg, dataset)], steps, 0),
            "ours, normalising": harness.through_task(
                lambda: [OfflineMemoryDataFetcher(normalising, dataset)], steps, 0
            ),
            "index_select on each column": harness.repeated(drawing, 4000),
            "the same, rows drawn beforehand": lambda: harness.repeated(bare, 1)() / len(indices),
            "DI-engine offline_data_fetcher": harness.through_task(lambda: [stock], 40, 1),
            "DI-engine OfflineMemoryDataFetcher": stack.enter_context(
                harness.peer("sampling.py", "ding", rows, here=True)
            ),
            "TorchRL": stack.enter_context(harness.peer("sampling.py", "torchrl", rows)),
            "d3rlpy": stack.enter_context(harness.peer("sampling.py", "d3rlpy", rows)),
        }
        harness.print_table(f"{rows:,} rows", harness.compare(contenders, rounds=5), "µs")

    def epoch() -> None:
        training = dataset.split(0.1)[0]
        harness.through_task(lambda: [OfflineMemoryDataFetcher(normalising, training)], rows // BATCH, 0)()

    extra, size = harness.extra_memory(epoch), sum(values.nbytes for values in data.values())
    print(f"A split, normalised epoch adds {extra / 1e6:.1f} MB to {size / 1e6:.0f} MB of data: {extra / size:.1%}.")


if __name__ == "__main__":
    harness.quiet_single_thread()
    for size in sys.argv[1:] or [10**5, 10**6, 10**7]:
        measure(int(size))
