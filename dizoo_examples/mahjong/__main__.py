"""Makes teacher games, trains the rank predictor and the agent, and plays a match. Run it again to resume."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import logging
import math
import os
import sys
from pathlib import Path

import ding_ext


def last_figures(run: Path) -> dict[str, float]:
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def run(args: argparse.Namespace) -> None:
    logging.disable(logging.WARNING)  # DI-engine's import has notes on packages that play no part here
    with contextlib.redirect_stderr(io.StringIO()):
        from dizoo_examples.mahjong import table, train
    logging.disable(logging.NOTSET)

    logs = args.logs or args.work / "logs"
    if args.logs is None:
        print(f"Playing {args.games:,} teacher games into {logs}.", flush=True)
        table.write_teacher_games(logs, args.games)
    print("Training the rank predictor.", flush=True)
    train.train_rank_predictor(logs, args.work)
    loss = last_figures(args.work / "rank")["eval/total_loss"]
    print(f"  held-out cross-entropy {loss:.3f}, where a uniform guess has {math.log(24):.3f}")
    print("Training the agent.", flush=True)
    train.train_agent(logs, args.work, args.steps or train.AGENT_STEPS, args.workers, args.augment)
    print(f"Playing {args.match:,} games against three teachers.", flush=True)
    ranks = table.play_match(ding_ext.load_policy(args.work / "agent").predict, args.match)
    error = ranks.std(ddof=1) / math.sqrt(len(ranks))
    print(f"  mean rank {ranks.mean():.2f} with a standard error of {error:.2f}; 2.5 is parity, and lower is better")


def main() -> None:
    parser = argparse.ArgumentParser("python -m dizoo_examples.mahjong", description=__doc__)
    parser.add_argument("logs", nargs="?", type=Path, help="a folder of mjai logs, in place of teacher games")
    parser.add_argument("--work", type=Path, default=Path("runs/mahjong"), help="where logs and runs go")
    parser.add_argument("--games", type=int, default=400, help="teacher games to make")
    parser.add_argument("--steps", type=int, help="the agent's updates")
    parser.add_argument("--workers", type=int, default=1, help="processes that decode logs")
    parser.add_argument("--augment", action="store_true", help="add a pass with two suits swapped")
    parser.add_argument("--match", type=int, default=200, help="games to play at the end")
    args = parser.parse_args()
    if args.match < 2:
        parser.error("--match needs two games or more")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the other cores are the workers'
    try:
        run(args)
    except (ding_ext.OfflineError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
