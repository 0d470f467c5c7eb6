"""Policies for the locomotion logs, with their played returns: DOPE's, and checkpoints of our own."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

ENVS = {"hopper": "Hopper-v5", "halfcheetah": "HalfCheetah-v5"}
#: A policy and its updates. There is a checkpoint every 5,000.
RUNS, EPISODES = {"rebrac": 30_000, "bc": 5000, "iql": 5000}, 50


def dope_policy(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """A tanh-Gaussian with two hidden layers, which draws its actions as it did for the logs."""
    weights, random = dict(np.load(path)), np.random.default_rng(0)

    def layer(name: str, values: np.ndarray) -> np.ndarray:
        return values @ weights[f"{name}/weight"].T + weights[f"{name}/bias"]

    def act(obs: np.ndarray) -> np.ndarray:
        hidden = layer("fc1", layer("fc0", np.asarray(obs, np.float32)).clip(min=0)).clip(min=0)
        mean, log_std = layer("last_fc", hidden), layer("last_fc_log_std", hidden).clip(-5, 2)
        return np.tanh(mean + np.exp(log_std) * random.standard_normal(mean.shape, np.float32))

    return act


def policy_at(path: Path) -> object:
    from ding_ext import load_policy

    return dope_policy(path) if path.suffix == ".npz" else load_policy(path)


def true_returns(task: str, log: Path, dope: Path, work: Path) -> dict[Path, float]:
    """Train and play what WORK does not have yet."""
    from playing import returns_of

    paths = sorted(dope.glob(f"{task}_*.npz"))
    for policy, steps in RUNS.items():
        if not (run := work / f"{task}-{policy}").exists():
            settings = dict(checkpoint_every=5000, keep_checkpoints=100, eval_every=steps)
            flags = [f"--data={log}", f"--policy={policy}", f"--steps={steps}", f"--out={run}"]
            flags += [f"--set=offline.{name}={value}" for name, value in settings.items()]
            subprocess.run([sys.executable, "-m", "ding_ext", "train", *flags], check=True, capture_output=True)
        paths += sorted(run.glob("ckpt/iteration_*"))
    kept = work / f"{task}-truth.json"
    truth = json.loads(kept.read_text()) if kept.exists() else {}
    for path in (path for path in paths if str(path) not in truth):
        act = getattr(policy := policy_at(path), "predict", policy)
        returns = returns_of(act, ENVS[task], EPISODES)
        truth[str(path)] = returns.mean()
        kept.write_text(json.dumps(truth))
    return {path: truth[str(path)] for path in paths}
