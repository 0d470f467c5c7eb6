"""Returns after learning online, for three seeds, and what mixing a few good episodes into a poor log gains.

    python benchmarks/online.py WORK [--hopper LOG] [--only NAME...] [--seeds N...]

LOG is the medium Hopper log that docs/benchmarks.md describes. Each result is kept in WORK. Remove the
folder of a run that was cut short.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import harness
import numpy as np

HOPPER, UPDATES, STEPS, EVERY, EPISODES = "Hopper-v5", 15_000, 30_000, 2500, 10


def recorded(env_id: str, episodes: int, seed: int, actor: Any = None) -> Any:
    from ding_ext import OfflineDataset
    from ding_ext.acting.collect import Uniform, record
    from ding_ext.acting.play import steps_of

    actor = actor or Uniform(env_id, seed)
    return OfflineDataset.from_arrays(**record(lambda seeds: steps_of(actor, env_id, seeds), episodes, None, seed))


def trained(name: str, data: Any, env_id: str, folder: Path, updates: int, **settings: Any) -> dict:
    """The return at each evaluation, by update, and the CPU seconds of the online updates without those."""
    from ding.framework import OfflineRLContext, task
    from ding.utils import set_pkg_seed

    import ding_ext

    cfg, policy = ding_ext.make_policy(name, data, exp_name=str(folder), **settings)
    set_pkg_seed(cfg.seed, use_cuda=False)
    returns, seconds, began = {}, [0.0], [0.0]

    def stop_clock(ctx: Any) -> None:
        seconds[0] += (time.process_time() - began[0]) * hasattr(ctx, "env_step")

    def note(ctx: Any) -> None:
        if ctx.eval_output:
            returns[ctx.train_iter] = ctx.eval_output["episode_return"]

    with task.start(ctx=OfflineRLContext()):
        task.use(lambda _: began.__setitem__(0, time.process_time()))
        task.use(ding_ext.OfflineMemoryDataFetcher(cfg, data))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        if "online_steps" in settings:
            task.use(ding_ext.OnlineCollector(cfg, policy, env_id))
        task.use(stop_clock)
        task.use(ding_ext.OfflineEvaluator(cfg, policy, None, env_id))
        task.use(note)
        task.run(max_step=updates)
    return {"returns": list(returns.items()), "seconds": seconds[0]}


def from_random(name: str, env_id: str, seed: int, folder: Path) -> dict:
    settings = dict(seed=seed, online_after=3000, online_steps=15_000, eval_every=3000, eval_episodes=50)
    found = trained(name, recorded(env_id, 10, seed), env_id, folder, 18_000, **settings)
    return {**found, "returns": [value for _, value in found["returns"]]}


def hopper(log: Path, seed: int, folder: Path, with_log: bool) -> dict:
    """With no log, the log still gives the scaling."""
    from ding_ext import load_dataset

    settings = dict(online_after=UPDATES) if with_log else dict(online_share=1, actor_beta=0, critic_beta=0)
    settings.update(seed=seed, online_steps=STEPS, eval_every=EVERY, eval_episodes=EPISODES)
    found = trained("rebrac", load_dataset(log), HOPPER, folder, UPDATES + STEPS, **settings)
    return {**found, "returns": [value for update, value in found["returns"] if update >= UPDATES * with_log]}


def d3rlpy(log: Path, seed: int, folder: Path) -> dict:
    import torch
    from playing import returns_of

    command = harness.peer_command("d3rlpy_online.py", log, HOPPER, seed, UPDATES, STEPS, EVERY, folder)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def played(module: Any) -> float:
        return float(returns_of(lambda obs: module(torch.tensor(obs).float()).detach(), HOPPER, EPISODES).mean())

    returns = [played(torch.jit.load(folder / f"{step}.pt")) for step in range(0, STEPS + 1, EVERY)]
    return {"returns": returns, "seconds": json.loads((folder / "seconds.json").read_text())}


def with_demonstrations(name: str, mixed: bool, seed: int, folder: Path) -> dict:
    """Pendulum: five episodes of a scripted controller, and 200,000 random steps."""
    from ding_ext import OfflineDataset
    from ding_ext.acting.rollout import State
    from dizoo_examples.pendulum_log import controller

    class Expert:
        def act(self, obs: np.ndarray, *_: Any) -> tuple[np.ndarray, State]:
            actions = np.array([[controller(each)] for each in obs], np.float32).clip(-2, 2)
            return actions, State(log_prob=np.zeros(len(obs)))

    sources = [recorded("Pendulum-v1", 5, seed, Expert()), recorded("Pendulum-v1", 1000, seed + 100)]
    data, settings = (sources, {"mix": [0.5, 0.5]}) if mixed else (OfflineDataset.join(sources), {})
    found = trained(name, data, "Pendulum-v1", folder, 5000, seed=seed, eval_every=5000, eval_episodes=50, **settings)
    return {"returns": [found["returns"][-1][1]]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--hopper", type=Path)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    rows = {
        "pendulum": lambda *run: from_random("rebrac", "Pendulum-v1", *run),
        "cartpole": lambda *run: from_random("discrete_iql", "CartPole-v1", *run),
        "mixed": lambda *run: with_demonstrations("td3_bc", True, *run),
        "joined": lambda *run: with_demonstrations("td3_bc", False, *run),
    }
    if args.hopper:
        rows["hopper"] = lambda *run: hopper(args.hopper, *run, with_log=True)
        rows["hopper-no-log"] = lambda *run: hopper(args.hopper, *run, with_log=False)
        rows["hopper-d3rlpy"] = lambda *run: d3rlpy(args.hopper, *run)
    args.work.mkdir(parents=True, exist_ok=True)
    print(
        "| Run | First evaluation | Lowest after it | Last, by seed | Mean | Online CPU seconds |\n" + "|---" * 6 + "|"
    )
    for name in args.only or rows:
        folders = {seed: args.work / f"{name}-{seed}" for seed in args.seeds}
        found = [harness.kept(Path(f"{path}.json"), seed, rows[name], seed, path) for seed, path in folders.items()]
        curves = [each["returns"] for each in found]
        columns = [
            [each[0] for each in curves],
            [min(each[1:] or each) for each in curves],
            [each[-1] for each in curves],
        ]
        cells = [" / ".join(f"{value:,.0f}" for value in column) for column in columns]
        cells += [
            f"{statistics.mean(column):,.0f}" for column in (columns[2], [each.get("seconds", 0) for each in found])
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    harness.quiet_single_thread()
    main()
