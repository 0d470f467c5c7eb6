"""FQL beside the flow that it starts from, on the mixed locomotion logs: python benchmarks/flows.py LOGS WORK

The method is locomotion.py's. Each result is kept in WORK.
"""

import argparse
import json
from pathlib import Path

from harness import quiet_single_thread
from locomotion import LOGS, STEPS, mean_return, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("logs", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", choices=LOGS, default=["hopper-mixed", "halfcheetah-mixed"])
    args = parser.parse_args()
    print("| Log | Policy | Return | CPU seconds |\n" + "|---" * 4 + "|")
    for log in args.only:
        for policy in ("flow_bc", "fql"):
            train("ours", policy, args.logs / f"{log}.hdf5", 0, folder := args.work / f"ours-{policy}-{log}-0")
            seconds = json.loads((folder / "seconds.json").read_text())[str(STEPS)]
            print(f"| {log} | {policy} | {mean_return('ours', LOGS[log], folder):,.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    quiet_single_thread()
    main()
