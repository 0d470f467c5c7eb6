"""Plants with a mixed action, a dead time and a limit: what `ding-ext train` earns from the log, in their simulators.

    python benchmarks/plants.py WORK [--kiln FILE] [--only PLANT...] [--limits MOST...] [--seeds N] [-- FLAG...]

The dryer is the project's example. A kiln's FILE has `FLAGS`, `make_log(seed)`, `operators()` and `truth(controller)`.
It does only what WORK does not have yet. Flags after `--` go to `ding-ext train`, such as `--policy svg --history 12`.
"""

import argparse
import json
import resource
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import harness

from dizoo_examples import dryer

HEADINGS = "Plant | Limit | Seed | Verdict | Profit | The log's | Limited column | Its estimate | CPU seconds"
ROLES = "episode=dryer", "step=time", "obs=inlet,outlet,tariff", "action=belt,burner", "reward=profit"
#: The limited column of each plant, and the limits to try.
LIMITS = {"dryer": ("too_wet", [0.02]), "kiln": ("too_hot", [0.01, 0.1])}


def command(*arguments: Any) -> str:
    words = [sys.executable, "-m", "ding_ext", *map(str, arguments)]
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(plant: dict[str, Any], seed: int, flags: list[str], folder: Path) -> dict[str, Any]:
    from ding_ext import load_policy

    log, run = folder / "log.csv", folder / "run"
    plant["make_log"](seed).to_csv(log, index=False)
    shutil.rmtree(run, ignore_errors=True)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    (folder / "output.txt").write_text(command("train", "--data", log, "--out", run, *plant["FLAGS"], *flags))
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    judged, policy = json.loads(command("evaluate", run, "--json")), load_policy(run)
    truth = plant["truth"](lambda rows, earlier: policy.predict(rows, history=earlier))
    return {"truth": truth, "logged": plant["truth"](plant["operators"]()), "judged": judged, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--kiln", type=Path)
    parser.add_argument("--only", nargs="+", choices=LIMITS)
    parser.add_argument("--limits", nargs="+", type=float)
    parser.add_argument("--seeds", type=int, default=3, help="of the log")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    harness.quiet_single_thread()
    plants = {"dryer": {**vars(dryer), "FLAGS": [f"--column={role}" for role in ROLES]}}
    plants |= {"kiln": runpy.run_path(str(args.kiln))} if args.kiln else {}
    print(f"| {HEADINGS} |\n" + "|---" * (HEADINGS.count("|") + 1) + "|", flush=True)
    for name in (each for each in plants if each in (args.only or plants)):
        column, limits = LIMITS[name]
        for most, seed in ((most, seed) for most in args.limits or limits for seed in range(args.seeds)):
            folder = args.work.resolve() / f"{name}-{most}-seed{seed}"
            folder.mkdir(parents=True, exist_ok=True)
            asked = [f"--limit={column}={most}", *flags]
            found = harness.kept(folder / "result.json", "result", measure, plants[name], seed, asked, folder)
            truth, judged = found["truth"], found["judged"]
            estimate = "{value:.4f} ({low:.4f} to {high:.4f})".format(**judged["limits"][column])
            cells = [name, most, seed, judged["improvement"]["verdict"], truth["profit"], found["logged"]["profit"]]
            print(f"| {' | '.join(map(str, [*cells, truth[column], estimate, round(found['seconds'])]))} |", flush=True)


if __name__ == "__main__":
    main()
