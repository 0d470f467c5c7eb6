"""The CPU time of a first verdict, beside another checkout's: python benchmarks/first_verdict.py OTHER_CHECKOUT LOG

Each checkout trains a clone for a few updates, and then runs `ding-ext evaluate` on it. Start-up counts.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path


def cpu_seconds(checkout: Path, *arguments: str) -> float:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    environment, before = {**os.environ, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}, used()
    command = [sys.executable, "-m", "ding_ext", *arguments]
    subprocess.run(command, cwd=checkout, env=environment, check=True, capture_output=True)
    return used() - before


def first_verdict(checkout: Path, log: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        cpu_seconds(checkout, "train", f"--data={log}", "--policy=bc", "--steps=1000", f"--out={folder}/run")
        return cpu_seconds(checkout, "evaluate", f"{folder}/run")


if __name__ == "__main__":
    other, log = (Path(each).absolute() for each in sys.argv[1:])
    ours, theirs = (first_verdict(each, log) for each in (Path(__file__).absolute().parents[1], other))
    print(f"This: {ours:.0f} CPU seconds. The other: {theirs:.0f}. Ratio: {ours / theirs:.2f}.")
