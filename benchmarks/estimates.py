"""How well FQE ranks policies, and how long it takes, beside d3rlpy's.

    python benchmarks/estimates.py LOGS WORK [--only ENV...] [--libraries NAME...]

LOGS holds pendulum_replay.h5 and cartpole_replay.h5. The policies are kept in WORK. They are checkpoints of short
runs, chosen by their true return alone so as to spread evenly from the worst to the best.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import harness
import numpy as np

GAMMA, EPISODES, POLICIES = 0.99, 100, 10
#: So slow that the first checkpoints of CartPole are still bad.
SLOWLY = "--set=policy.learn.learning_rate=3e-6"
#: The log, and for each run its policy, its updates, the updates between its checkpoints and further flags.
TASKS = {
    "Pendulum-v1": ("pendulum_replay.h5", [("td3_bc", 2000, 100), ("bc", 100, 5)]),
    "CartPole-v1": ("cartpole_replay.h5", [("discrete_cql", 200, 10), ("bc", 120, 3, SLOWLY)]),
}


def true_return(checkpoint: Path, env: str) -> float:
    from ding_ext import load_policy
    from ding_ext.evaluation.play import steps_of

    returns, discounts = np.zeros(EPISODES), np.ones(EPISODES)
    for index, step in steps_of(load_policy(checkpoint)._act, env, range(EPISODES), 1):
        returns[index] += discounts[index] * step["reward"]
        discounts[index] *= GAMMA
    return float(returns.mean())


def spread_of_policies(env: str, log: Path, work: Path) -> dict[str, float]:
    kept = work / f"{env}.json"
    if not kept.exists():
        truth = {}
        for policy, steps, every, *more in TASKS[env][1]:
            run = work / f"{env}-{policy}"
            settings = dict(checkpoint_every=every, keep_checkpoints=100, held_out=0)
            flags = [f"--data={log}", f"--policy={policy}", f"--steps={steps}", f"--out={run}", "--resume", *more]
            flags += [f"--set=offline.{name}={value}" for name, value in settings.items()]
            subprocess.run([sys.executable, "-m", "ding_ext", "train", *flags], check=True, capture_output=True)
            truth.update({str(path): true_return(path, env) for path in sorted(run.glob("ckpt/iteration_*"))})
        chosen = {}
        for level in np.linspace(min(truth.values()), max(truth.values()), POLICIES)[[0, -1, *range(1, POLICIES - 1)]]:
            nearest = min(truth, key=lambda path, level=level: abs(truth[path] - level))
            chosen[nearest] = truth.pop(nearest)
        kept.write_text(json.dumps(dict(sorted(chosen.items(), key=lambda item: item[1]))))
    return json.loads(kept.read_text())


def ours(checkpoint: str, dataset: object, _: Path) -> dict:
    from ding_ext import load_policy
    from ding_ext.evaluation.estimates import estimate

    agent, began = load_policy(checkpoint), time.perf_counter()
    found = estimate(["fqe"], agent._algorithm, dataset, None, agent._scaler, agent._settings, GAMMA, 0)["fqe"]
    return {**vars(found), "seconds": time.perf_counter() - began}


def d3rlpy(checkpoint: str, dataset: object, work: Path) -> dict:
    """It gets the same policy, traced, and the same transitions in the policy's units."""
    import torch

    from ding_ext import load_policy

    agent = load_policy(checkpoint)
    batch = agent._scaler.batch(dataset[:])
    agent._algorithm.model.requires_grad_(False)
    torch.jit.trace(lambda obs: agent._algorithm.act(obs), batch["obs"][:8]).save(str(work / "policy.pt"))
    np.savez(work / "log.npz", lengths=dataset.episode_lengths, **batch)
    command = harness.peer_command("d3rlpy_fqe.py", work / "policy.pt", work / "log.npz", GAMMA)
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])


def main() -> None:
    from scipy.stats import spearmanr

    from ding_ext import load_dataset

    libraries = {"ours": ours, "d3rlpy": d3rlpy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=list(libraries))
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for env in args.only:
        log = args.logs / TASKS[env][0]
        truth, dataset = spread_of_policies(env, log, args.work), load_dataset(log)
        found: dict[str, list[dict]] = {name: [] for name in args.libraries}
        for checkpoint, value in truth.items():
            for name in args.libraries:
                found[name].append(libraries[name](checkpoint, dataset, args.work))
                print(f"true {value:.1f}, {name} {found[name][-1]}", file=sys.stderr, flush=True)
        true = np.array(list(truth.values()))
        print(f"\n| {env}, {true.min():.0f} to {true.max():.0f} | Spearman | Pick's shortfall | Mean error | Seconds |")
        print("|---|---|---|---|---|")
        for name, results in found.items():
            values, seconds = (np.array([each[key] for each in results]) for key in ("value", "seconds"))
            shortfall = (true.max() - true[values.argmax()]) / np.ptp(true)
            cells = f"{spearmanr(values, true).statistic:.2f} | {shortfall:.1%} | {np.abs(values - true).mean():.1f}"
            print(f"| {name} | {cells} | {np.median(seconds):.1f} |", flush=True)


if __name__ == "__main__":
    harness.quiet_single_thread()
    main()
