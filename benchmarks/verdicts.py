"""How often a verdict is right, over pairs of a log and a policy whose true returns are known.

    python benchmarks/verdicts.py prepare WORK [--public FOLDER] [--plants FILE] [--locomotion FOLDER] [--heating FILE]
    python benchmarks/verdicts.py judge WORK [--label NAME] [--verbose]

Both take `--families design|unseen|all` and `--only LOG_OR_FAMILY...`, and do only what WORK does not have yet.
`prepare` makes the logs, the policies and their truths, in WORK/logs. It skips a log whose paths are not given.
`judge` estimates, and keeps the results in WORK/results/NAME. It unpickles what `prepare` wrote.
"""

import argparse
import inspect
import json
import pickle
import sys
import time
import traceback
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
import harness
import numpy as np
from problems import DESIGN, UNSEEN
from problems.problem import PEEKED, Log, Problem, Training

PATHS = {
    "public": "a folder with NeoRL-2's logs in neorl2/ and DOPE's policies in dope/, as npz files",
    "plants": "simulators of NeoRL-2's tasks: dmsd(act, episodes) and safety_half_cheetah(act) give returns",
    "locomotion": "a folder with the locomotion logs that docs/benchmarks.md describes",
    "heating": "a simulator of heated buildings, with make_log, logged_policy, Sim and ACTIONS",
}
HEADINGS = (
    "Family | Logs | Policies | Better / worse / unclear | Wrong | Trusted improvements that hold | "
    "Trusted returns that hold | Gains of a tenth found | CPU seconds"
)


@dataclass(frozen=True)
class Prepared:
    log: Log
    horizon: int
    discount: float
    explores: bool
    #: Each function is pickled alone, so that what it draws does not depend on the others. None for a trained run.
    policies: dict[str, bytes | None]


def trained(dataset: Any, training: Training, folder: Path) -> Any:
    from ding.framework import OfflineRLContext, task

    import ding_ext

    if not (folder / "ckpt/final.pth.tar").exists():
        rows = dataset.split(0.1)[0]
        cfg, policy = ding_ext.make_policy(training.algorithm, dataset, exp_name=str(folder), seed=training.seed)
        with task.start(ctx=OfflineRLContext()):
            task.use(ding_ext.OfflineMemoryDataFetcher(cfg, rows))
            task.use(ding_ext.OfflineTrainer(cfg, policy))
            task.use(ding_ext.OfflineCheckpointer(cfg, policy))
            task.run(max_step=training.steps)
    return ding_ext.load_policy(folder)


def standard_error(values: np.ndarray) -> float:
    return float(np.std(values) / np.sqrt(np.size(values)))


def prepare(problem: Problem, folder: Path) -> None:
    dataset = problem.log.load()
    logged = dataset.episode_returns if problem.logger is None else problem.returns(problem.logger)
    baseline = float(np.mean(logged))

    def truth(name: str) -> dict[str, float]:
        policy = problem.policies[name]
        if isinstance(policy, Training):
            policy = trained(dataset, policy, folder / name).predict
        own = logged if policy is problem.logger else problem.returns(policy)
        value, error = float(np.mean(own)), standard_error(own)
        if problem.logger is None:  # by neighbours' differences, since a log may be several policies' in turn
            gain_error = float(np.hypot(error, standard_error(np.diff(logged)) / np.sqrt(2)))
        else:
            gain_error = standard_error(own - logged)
        gain = round(value - baseline, 9)  # exactly 0 where actions change nothing
        return dict(logged=baseline, value=value, error=error, gain=gain, gain_error=gain_error)

    folder.mkdir(parents=True, exist_ok=True)
    for name in problem.policies:
        harness.kept(folder / "truths.json", name, truth, name)
    policies = {
        name: None if isinstance(policy, Training) else cloudpickle.dumps(policy)
        for name, policy in problem.policies.items()
    }
    prepared = Prepared(problem.log, problem.horizon, problem.discount, problem.explores, policies)
    (folder / "prepared.pickle").write_bytes(pickle.dumps(vars(prepared)))


def prepare_all(logs: dict[str, Callable[..., Problem]], args: argparse.Namespace) -> None:
    for log, make in logs.items():
        folder, began = args.work / "logs" / log, time.process_time()
        if (folder / "prepared.pickle").exists():
            continue
        given = {**vars(args), "random": np.random.default_rng(zlib.crc32(log.encode()) + args.draw)}
        needed = {name: given[name] for name in inspect.signature(make).parameters}
        if missing := [f"--{name}" for name, value in needed.items() if value is None]:
            print(f"{log}: skipped, as it needs {' and '.join(missing)}", flush=True)
            continue
        prepare(make(**needed), folder)
        print(f"{log}: prepared in {time.process_time() - began:.0f} CPU seconds", flush=True)


def judge(folder: Path, results: Path, verbose: bool) -> list[dict]:
    """A result for each policy. One that fails has the verdict "failed", and is tried again the next time."""
    import ding_ext

    prepared = Prepared(**pickle.loads((folder / "prepared.pickle").read_bytes()))
    truths, dataset = json.loads((folder / "truths.json").read_text()), cache(prepared.log.load)

    def estimated(name: str) -> dict:
        pickled, data = prepared.policies[name], dataset()
        policy = ding_ext.load_policy(folder / name) if pickled is None else pickle.loads(pickled)
        began = time.process_time()
        found = ding_ext.estimate_return(policy, data, horizon=prepared.horizon, discount=prepared.discount)
        seconds, gain = time.process_time() - began, found.improvement
        return dict(value=figures(found), gain=figures(gain), verdict=gain.verdict, seconds=seconds)

    pairs = []
    for name, truth in truths.items():
        if prepared.log.is_cost:
            truth["value"] = -truth["value"]
        pair = dict(log=folder.name, policy=name, explores=prepared.explores, truth=truth)
        try:
            pair |= harness.kept(results, name, estimated, name)
        except Exception:
            print(f"{folder.name}, {name}: {traceback.format_exc()}", file=sys.stderr)
            pair |= dict(verdict="failed", seconds=0)
        pairs.append(pair)
        if verbose and pair["verdict"] != "failed":
            print(line(pair), flush=True)
    return pairs


def figures(estimate: Any) -> dict:
    ends = {name: getattr(estimate, name) for name in ("value", "low", "high")}
    ends = {name: None if each is None else float(each) for name, each in ends.items()}
    return dict(ends, trusted=bool(estimate.trusted), warnings=list(estimate.warnings))


def true_share(pair: dict) -> float:
    return pair["truth"]["gain"] / abs(pair["truth"]["logged"])


def is_wrong(pair: dict) -> bool:
    gain = pair["truth"]["gain"]
    return (pair["verdict"] == "better" and gain <= 0) or (pair["verdict"] == "worse" and gain >= 0)


def holds(pair: dict, figure: str) -> bool | None:
    """Whether the interval of the "gain" or the "value" holds the truth, up to rounding. None if it is not trusted."""
    found, rounding = pair.get(figure), 1e-6 * abs(pair["truth"]["logged"])
    if not found or not found["trusted"]:
        return None
    return found["low"] is not None and found["low"] - rounding <= pair["truth"][figure] <= found["high"] + rounding


def line(pair: dict) -> str:
    def shown(figure: str, error: str) -> str:
        value, low, high = ("none" if pair[figure][end] is None else f"{pair[figure][end]:.4g}" for end in ends)
        mark = {True: "", False: " MISSES", None: " untrusted"}[holds(pair, figure)]
        return f"{pair['truth'][figure]:.4g} ± {pair['truth'][error]:.1g} as {value} ({low} to {high}){mark}"

    ends = "value", "low", "high"
    cells = [f"{pair['log']}, {pair['policy']} ({true_share(pair):+.0%})", pair["verdict"] + " WRONG" * is_wrong(pair)]
    cells += [f"gain {shown('gain', 'gain_error')}", f"return {shown('value', 'error')}", f"{pair['seconds']:.1f} s"]
    return " | ".join([*cells, *(pair["gain"]["warnings"] or pair["value"]["warnings"])[:1]])


def row(title: str, pairs: list[dict]) -> str:
    verdicts = [pair["verdict"] for pair in pairs]
    held = ([each for pair in pairs if (each := holds(pair, figure)) is not None] for figure in ("gain", "value"))
    gainers = [pair for pair in pairs if pair["explores"] and true_share(pair) >= 0.1]
    cells = [title, len({pair["log"] for pair in pairs}), len(pairs)]
    cells += [" / ".join(str(verdicts.count(each)) for each in ("better", "worse", "unclear"))]
    cells += [sum(map(is_wrong, pairs))]
    cells += [f"{sum(each)} of {len(each)}" for each in (*held, [pair["verdict"] == "better" for pair in gainers])]
    cells += [f"{sum(pair['seconds'] for pair in pairs):.0f}"]
    return f"| {' | '.join(map(str, cells))} |"


def judge_all(families: dict[str, dict], args: argparse.Namespace) -> None:
    results, found = args.work / "results" / args.label, {family: [] for family in families}
    results.mkdir(parents=True, exist_ok=True)
    for family, logs in families.items():
        for log in logs:
            if (args.work / "logs" / log / "prepared.pickle").exists():
                found[family] += judge(args.work / "logs" / log, results / f"{log}.json", args.verbose)
            else:
                print(f"{log}: skipped, as it is not prepared", flush=True)
    groups = {"**design**": DESIGN, "**unseen**": UNSEEN, "**all**": families if args.families == "all" else {}}
    totals = {title: [pair for family in group for pair in found.get(family, [])] for title, group in groups.items()}
    pairs = totals["**design**"] + totals["**unseen**"]
    totals["of those, functions fitted on the rows that judge them"] = [p for p in pairs if p["policy"] == PEEKED]
    print(f"\n| {HEADINGS} |\n" + "|---" * (HEADINGS.count("|") + 1) + "|")
    print("\n".join(row(title, each) for title, each in (found | totals).items() if each))
    if failed := [f"{pair['log']}, {pair['policy']}" for pair in pairs if pair["verdict"] == "failed"]:
        sys.exit(f"These raised an error: {'; '.join(failed)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=("prepare", "judge"))
    parser.add_argument("work", type=Path)
    for name, meaning in PATHS.items():
        parser.add_argument(f"--{name}", type=lambda path: Path(path).resolve(), help=meaning)
    parser.add_argument("--families", choices=("design", "unseen", "all"), default="design")
    parser.add_argument("--only", nargs="+", metavar="LOG_OR_FAMILY")
    parser.add_argument("--draw", type=int, default=0, help="for other draws of the simulated logs, in another WORK")
    parser.add_argument("--label", default="latest", help="a name for the results of this version of the code")
    parser.add_argument("--verbose", action="store_true", help="print a line for each policy")
    args = parser.parse_args()
    families = {"design": DESIGN, "unseen": UNSEEN, "all": DESIGN | UNSEEN}[args.families]
    known = [name for family, logs in families.items() for name in (family, *logs)]
    if unknown := [name for name in args.only or () if name not in known]:
        parser.error(f"--families {args.families} has no {unknown[0]}. It has: {', '.join(known)}.")
    families = {
        family: {log: make for log, make in logs.items() if not args.only or {family, log} & {*args.only}}
        for family, logs in families.items()
    }
    harness.quiet_single_thread()
    if args.stage == "prepare":
        prepare_all({log: make for logs in families.values() for log, make in logs.items()}, args)
    else:
        warnings.simplefilter("ignore")  # `prepare` has shown what reading each log assumes
        judge_all(families, args)


if __name__ == "__main__":
    main()
