"""What `ding-ext train` chooses from the log alone, beside the best of the same candidates in a simulator.

    python benchmarks/choice.py WORK [--public FOLDER] [--plants FILE] [--locomotion FOLDER] [--heating FILE]
        [--only LOG...] [--unseen] [--seeds N] [--cost | --peer]

It does only what WORK does not have yet, and skips a log whose paths are not given. `--unseen` takes the logs that
the choice was not designed on, in place of the others.
"""

import argparse
import inspect
import json
import resource
import runpy
import shutil
import subprocess
import sys
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from problems import DESIGN, UNSEEN
from problems.problem import Log, Policy, Problem, Returns
from verdicts import PATHS

EPISODES = 20
#: d3rlpy has no default length, and gets that of our IQL and TD3+BC.
PEER_STEPS = 10_000
HEADINGS = (
    "Log | Seed | Chosen | Verdict | Choice | Log's mean | Clone | Best candidate | Share of its gain | CPU seconds"
)


@dataclass(frozen=True)
class Case:
    log: Log
    returns: Returns
    #: With none, the baseline is the mean return of the log's own episodes.
    logger: Policy | None = None
    #: A policy to show beside the candidates, and the benchmark's own score of a return.
    rival: Policy | None = None
    score: Callable[[float], float] | None = None


def played(log: Path, env_id: str) -> Case:
    from playing import returns_of

    return Case(Log(log), lambda policy: returns_of(policy, env_id, EPISODES))


def neorl2(task: str, simulator: str, public: Path, plants: Path) -> Case:
    names = runpy.run_path(str(plants))
    return Case(Log(public / f"neorl2/{task}.npz"), names[simulator], score=partial(names["normalised"], task))


def hillstrom(public: Path, seed: int) -> Case:
    """Half of the rows are the log. The arms were drawn evenly, so weighted sums over the rest are unbiased."""
    table = pd.read_csv(public / "hillstrom/hillstrom.csv.gz").sample(frac=1, random_state=seed)
    features = [name for name in table if name not in ("segment", "visit", "conversion", "spend")]
    log, fresh = table[: len(table) // 2], table[len(table) // 2 :]
    weights = len(fresh) / fresh.groupby("segment").visit.transform("size")
    reading = dict(columns={"obs": features, "action": "segment", "reward": "visit"}, bandit=True)

    def returns(policy: Policy) -> np.ndarray:
        return (weights * fresh.visit * (fresh.segment == policy(fresh[features]))).to_numpy()

    return Case(Log(log, reading), returns, rival=lambda rows: np.full(len(rows), "Mens E-Mail"))


def walking(name: str, env_id: str, locomotion: Path) -> Case:
    return played(locomotion / f"{name}.hdf5", env_id)


def published(path: str, env_id: str, public: Path) -> Case:
    return played(public / path, env_id)


LOGS: dict[str, Callable[..., Case | Problem]] = {
    "dmsd": partial(neorl2, "DMSD", "dmsd"),
    "safety-half-cheetah": partial(neorl2, "SafetyHalfCheetah", "safety_half_cheetah"),
    "hopper-mixed": partial(walking, "hopper-mixed", "Hopper-v5"),
    "hopper-medium": partial(walking, "hopper-medium", "Hopper-v5"),
    "halfcheetah-mixed": partial(walking, "halfcheetah-mixed", "HalfCheetah-v5"),
    "hopper-medium-9k": partial(published, "d4rl/hopper_medium_9k.npz", "Hopper-v5"),
    "pendulum": partial(published, "d3rlpy/pendulum_replay.h5", "Pendulum-v1"),
    "cartpole": partial(published, "d3rlpy/cartpole_replay.h5", "CartPole-v1"),
    "heating": DESIGN["first-pairs"]["heating"],
    "fares": DESIGN["first-pairs"]["fares"],
    "hillstrom": hillstrom,
}
UNSEEN_LOGS: dict[str, Callable[..., Case | Problem]] = {
    "halfcheetah-medium": partial(walking, "halfcheetah-medium", "HalfCheetah-v5"),
    "hopper-medium-replay-8k": partial(published, "d4rl/hopper_medium_replay_8k.npz", "Hopper-v5"),
    "icu-sepsis": UNSEEN["icu-sepsis"]["sepsis-categories"],
}


def train(log: Log, seed: int, folder: Path, *more: str) -> float:
    """Run the one command. Return the CPU seconds of all its processes."""
    path = log.source
    if isinstance(path, pd.DataFrame):
        log.source.to_parquet(path := folder / "log.parquet", index=False)
    elif isinstance(path, dict):
        np.savez(path := folder / "log.npz", **log.source)
    shutil.rmtree(folder / "run", ignore_errors=True)  # a resumed one would seem cheaper than it is
    flags = [f"--data={path}", f"--seed={seed}", f"--out={folder / 'run'}", *more]
    flags += [f"--set=offline.{name}={json.dumps(value)}" for name, value in log.reading.items()]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with (folder / "output.txt").open("w") as output:
        subprocess.run([sys.executable, "-m", "ding_ext", "train", *flags], stdout=output, stderr=output, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(case: Case | Problem, seed: int, folder: Path) -> dict:
    """Returns are as rewards, also for a log of costs."""
    from ding_ext import load_policy
    from ding_ext.run import layout
    from ding_ext.sweep.plan import Plan

    def truth(run: Path, checkpoint: str) -> float:
        return float(np.mean(case.returns(load_policy(run, checkpoint).predict)))

    seconds = harness.kept(folder / "steps.json", "seconds", train, case.log, seed, folder)
    plan, candidates = Plan.at(folder / "run" / layout.CANDIDATES), {}
    for trial in filter(plan.is_trained, plan.trials):
        run = plan.folder / trial.name
        for name in plan.checkpoints(run):
            key = f"{trial.name}:{trial.steps if name == 'final' else name.partition('_')[2]}"
            candidates[key] = harness.kept(folder / "steps.json", key, truth, run, name)
    logged = case.log.load().episode_returns if case.logger is None else case.returns(case.logger)
    found = dict(chosen=plan.chosen, choice=candidates[plan.chosen], logged=float(np.mean(logged)), seconds=seconds)
    found |= dict(clone=next(iter(candidates.values())), candidates=candidates)
    found["verdict"] = (folder / "output.txt").read_text().rpartition("Verdict: ")[2].partition(".")[0]
    if getattr(case, "rival", None):
        found["over_rival"] = found["choice"] - float(np.mean(case.returns(case.rival)))
    if getattr(case, "score", None):
        found["score"] = case.score(found["choice"])
    return found


def beside_rebrac(case: Case | Problem, seed: int, folder: Path) -> dict:
    """`measure`, between two default runs of ReBRAC, whose mean time is the unit of its cost."""
    (rebrac := folder / "rebrac").mkdir(exist_ok=True)
    before = train(case.log, seed, rebrac, "--policy=rebrac")
    found = measure(case, seed, folder)
    return {**found, "runs": 2 * found["seconds"] / (before + train(case.log, seed, rebrac, "--policy=rebrac"))}


def peer_return(case: Case, algorithm: str, seed: int, folder: Path) -> float:
    """Of d3rlpy with its defaults, on the whole of a log with continuous actions in [-1, 1]."""
    import h5py
    from playing import scripted

    dataset = case.log.load()
    rows, ends = dataset[:], np.isin(np.arange(1, len(dataset) + 1), dataset.episode_lengths.cumsum())
    with h5py.File(log := folder / "log.hdf5", "w") as file:
        file.update(observations=rows["obs"], actions=rows["action"], rewards=rows["reward"])
        file.update(terminals=rows["done"], timeouts=ends)
    command = harness.peer_command("d3rlpy_locomotion.py", algorithm, log, seed, PEER_STEPS, PEER_STEPS, folder)
    subprocess.run(command, check=True, capture_output=True)
    earned = float(np.mean(case.returns(scripted(folder / f"{PEER_STEPS}.pt"))))
    return earned if case.score is None else case.score(earned)


def share_of_gain(found: dict) -> float | None:
    """None where no candidate beats the log."""
    gain = max(found["candidates"].values()) - found["logged"]
    return (found["choice"] - found["logged"]) / gain if gain > 0 else None


def does_harm(found: dict) -> bool:
    return found["choice"] < min(found["logged"] - abs(found["logged"]) / 20, found["clone"])


def row(log: str, seed: int, found: dict) -> str:
    def named(key: str) -> str:
        return key.replace(f"-seed{seed}:", " at ").replace("-", " ")

    best, share = max(found["candidates"], key=found["candidates"].get), share_of_gain(found)
    choice = f"{found['choice']:.4g}" + " **too low**" * does_harm(found)
    choice += f" (score {found['score']:.1f})" if "score" in found else ""
    choice += f" ({found['over_rival']:+.4f} on the men's e-mail)" if "over_rival" in found else ""
    cells = [log, seed, named(found["chosen"]), found["verdict"], choice, f"{found['logged']:.4g}"]
    cells += [f"{found['clone']:.4g}", f"{found['candidates'][best]:.4g} ({named(best)})"]
    cells += ["" if share is None else f"{share:.0%}", f"{found['seconds']:.0f}"]
    cells[-1] += f" ({found['runs']:.1f} runs of ReBRAC)" if "runs" in found else ""
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    for name, meaning in (PATHS | {"public": "a folder with neorl2/, d4rl/, d3rlpy/ and hillstrom/"}).items():
        parser.add_argument(f"--{name}", type=lambda path: Path(path).resolve(), help=meaning)
    parser.add_argument("--only", nargs="+", metavar="LOG", choices=[*LOGS, *UNSEEN_LOGS])
    parser.add_argument("--unseen", action="store_true")
    parser.add_argument("--cost", action="store_true", help="time ReBRAC too, for logs with continuous actions")
    parser.add_argument("--peer", action="store_true", help="run d3rlpy instead, on logs with continuous actions")
    parser.add_argument("--seeds", type=int, default=3, help="for Hillstrom, each is another split too")
    args = parser.parse_args()
    harness.quiet_single_thread()
    warnings.simplefilter("ignore")  # each run's output.txt has them
    print(f"| {HEADINGS} |\n" + "|---" * (HEADINGS.count("|") + 1) + "|", flush=True)
    results = []
    for log in args.only or (UNSEEN_LOGS if args.unseen else LOGS):
        make = (LOGS | UNSEEN_LOGS)[log]
        for seed in range(args.seeds):
            given = {**vars(args), "seed": seed, "random": np.random.default_rng(zlib.crc32(log.encode()))}
            needed = {name: given[name] for name in inspect.signature(make).parameters}
            if missing := [f"--{name}" for name, value in needed.items() if value is None]:
                print(f"{log}: skipped, as it needs {' and '.join(missing)}", file=sys.stderr)
                break
            folder = args.work / f"{log}-seed{seed}"
            folder.mkdir(parents=True, exist_ok=True)
            if args.peer:
                for name in ("td3_bc", "iql"):
                    earned = harness.kept(folder / "peer.json", name, peer_return, make(**needed), name, seed, folder)
                    print(f"| {log} | {seed} | d3rlpy's {name} | | {earned:.4g} |", flush=True)
                continue
            work = beside_rebrac if args.cost else measure
            found = harness.kept(folder / "result.json", "result", work, make(**needed), seed, folder)
            print(row(log, seed, found), flush=True)
            results += [] if "over_rival" in found else [found]  # there the best candidate is the luckiest
    if shares := [share for share in map(share_of_gain, results) if share is not None]:
        harmed = sum(map(does_harm, results))
        print(f"\nMean share of the best gain: {np.mean(shares):.0%}. Too low: {harmed} of {len(results)}.")


if __name__ == "__main__":
    main()
