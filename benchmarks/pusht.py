"""Push-T from human demonstrations: python benchmarks/pusht.py LOG WORK [--only RUN...] [--seeds N...]

It needs gym-pusht, with pymunk<7. The score is the mean of the best reward within 300 steps, over 50 episodes seeded
from 100000. Each result is kept in WORK.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import gymnasium
import harness
import numpy as np

SEEDS = range(100_000, 100_050)
#: The policy, its updates and its settings.
RUNS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "bc": ("bc", 50_000, dict(action_chunk=8)),
    "flow_bc": ("flow_bc", 50_000, dict(action_chunk=8)),
    "pictures": ("flow_bc", 8000, dict(action_chunk=16, chunk_steps=8)),
}


def by_state() -> gymnasium.Env:
    return gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state")


def by_pictures() -> gymnasium.Env:
    return gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")


def rendered(log: Path) -> Any:
    """The log, with each state as its picture and the pusher's position."""
    from ding_ext import OfflineDataset

    columns, env = dict(np.load(log)), by_pictures().unwrapped
    env.reset(seed=0)

    def picture(state: np.ndarray) -> np.ndarray:
        env.agent.position, env.block.angle = state[:2].tolist(), float(state[4])
        env.block.position = state[2:4].tolist()  # after the angle, which turns the block about another point
        env.space.step(1e-9)
        return env.get_obs()["pixels"]

    obs = {"agent_pos": columns["obs"][:, :2].copy(), "pixels": np.stack(list(map(picture, columns["obs"])))}
    return OfflineDataset.from_arrays(**{**columns, "obs": obs})


def measured(name: str, log: Path, seed: int, folder: Path) -> dict:
    from ding.framework import OfflineRLContext, task
    from ding.utils import set_pkg_seed

    import ding_ext

    (algorithm, steps, settings), data = RUNS[name], rendered(log) if name == "pictures" else ding_ext.load_dataset(log)
    cfg, policy = ding_ext.make_policy(
        algorithm, data, exp_name=str(folder), seed=seed, checkpoint_every=steps, **settings
    )
    set_pkg_seed(seed, use_cuda=False)
    began = time.process_time()
    with task.start(ctx=OfflineRLContext()):
        task.use(ding_ext.OfflineMemoryDataFetcher(cfg, data))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.run(max_step=steps)
    seconds, agent, best = time.process_time() - began, ding_ext.load_policy(folder), np.zeros(len(SEEDS))
    env = f"pusht:{'by_pictures' if name == 'pictures' else 'by_state'}"
    for index, step in agent.actor.play(env, SEEDS):
        best[index] = max(best[index], step["reward"])
    return {"score": best.mean(), "error": best.std() / len(best) ** 0.5, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("log", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    print("| Run | Score, by seed | Mean | CPU seconds |\n" + "|---" * 4 + "|")
    for name in args.only:
        folders = {seed: args.work / f"{name}-{seed}" for seed in args.seeds}
        found = [
            harness.kept(Path(f"{path}.json"), seed, measured, name, args.log, seed, path)
            for seed, path in folders.items()
        ]
        scores, seconds = ([each[key] for each in found] for key in ("score", "seconds"))
        by_seed = " / ".join(f"{each:.2f}" for each in scores)
        print(f"| {name} | {by_seed} | {np.mean(scores):.2f} | {np.mean(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    harness.quiet_single_thread()
    main()
