"""`make demo`: record a noisy log, train on it, and compare the policy with the log."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from pendulum_log import record

from ding_ext import load_dataset

LOG = Path("runs/pendulum.hdf5")


def ding_ext(*arguments: object) -> None:
    print("\n$ ding-ext", *arguments, flush=True)
    if code := subprocess.call([sys.executable, "-m", "ding_ext", *map(str, arguments)]):
        sys.exit(code)


def main() -> None:
    if not LOG.exists():
        print(f"Recording 200 episodes of a noisy scripted controller to {LOG}.")
        record(LOG)
    run = next(path for number in itertools.count(1) if not (path := Path(f"runs/demo-{number}")).exists())
    ding_ext("inspect", LOG)
    flags = ["--policy", "td3_bc", "--env", "Pendulum-v1", "--steps", 4000, "--set", "offline.eval_episodes=50"]
    ding_ext("train", "--data", LOG, *flags, "--out", run)

    played = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval/episode_return"]
    logged = np.mean(load_dataset(LOG).episode_returns)
    verdict = "beats" if played > logged else "does not beat"
    print(f"\nThe policy {verdict} the log: {played:.0f} against {logged:.0f}, as mean returns.")
    sys.exit(0 if played > logged else 1)


if __name__ == "__main__":
    main()
