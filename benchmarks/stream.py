"""Samples a second from files, and peak memory as they multiply: python benchmarks/stream.py

The files are compressed npz. Each contender has one worker process, and makes whole passes in batches of 256.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
import synthetic

FILES, ROWS, GROUP = 200, 10_000, 8


def read(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        return dict(file)


def ours(files: list[Path], workers: int = 1) -> None:
    from ding.framework import OfflineRLContext, task

    from ding_ext import FileStream, OfflineStreamFetcher

    stream = FileStream(files, read, epochs=1, group=GROUP, workers=workers)
    with task.start(ctx=OfflineRLContext()):
        task.use(OfflineStreamFetcher({"policy": {"batch_size": synthetic.BATCH}}, stream))
        task.run()


def data_loader(files: list[Path]) -> None:
    from torch.utils.data import DataLoader, IterableDataset

    class Shuffled(IterableDataset):
        def __iter__(self) -> Iterator[dict]:
            buffer: list[dict] = []
            for columns in map(read, random.sample(files, len(files))):
                for row in range(ROWS):
                    buffer.append({name: values[row] for name, values in columns.items()})
                    if len(buffer) > GROUP * ROWS:
                        place = random.randrange(len(buffer))
                        buffer[place], buffer[-1] = buffer[-1], buffer[place]
                        yield buffer.pop()
            yield from buffer

    for _ in DataLoader(Shuffled(), synthetic.BATCH, num_workers=1):
        pass


def per_sample(work: object, files: list[Path]) -> harness.Turn:
    def turn() -> float:
        began = time.perf_counter()
        work(files)
        return (time.perf_counter() - began) / (len(files) * ROWS)

    return turn


def bare(files: list[Path]) -> None:
    for path in files:
        read(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.npz") for number in range(2 * FILES)]
        np.savez_compressed(files[0], **synthetic.columns(ROWS))
        for path in files[1:]:
            path.hardlink_to(files[0])
        contenders = {
            "ours": per_sample(ours, files[:FILES]),
            "ours, with no worker": per_sample(lambda files: ours(files, 0), files[:FILES]),
            "decoding alone": per_sample(bare, files[:FILES]),
            "DataLoader over a shuffle buffer": per_sample(data_loader, files[: FILES // 4]),
        }
        harness.print_table("a sample", harness.compare(contenders, rounds=5), "µs")
        print("\n| Files | Decoded | Peak memory of the learner |\n|---|---|---|")
        for count in (FILES // 5, 2 * FILES):
            peak = int(subprocess.check_output([sys.executable, __file__, *files[:count]]))
            size = sum(each.nbytes for each in read(files[0]).values())
            print(f"| {count} | {count * size / 1e6:,.0f} MB | {peak / 1e6:.0f} MB |")


if __name__ == "__main__":
    harness.quiet_single_thread()
    if paths := [Path(each) for each in sys.argv[1:]]:
        ours(paths[:1])  # so that imports are not counted
        print(harness.extra_memory(lambda: ours(paths)))
    else:
        main()
