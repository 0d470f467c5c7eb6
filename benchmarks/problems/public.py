"""Logs that others made: NeoRL-2's, and those of DOPE's walking policies. The baseline is the log's own mean."""

import runpy
import warnings
from functools import cache
from pathlib import Path

import h5py
import numpy as np
from candidates import ENVS, dope_policy
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from problems.policies import constant, noisy
from problems.problem import Log, Policy, Problem, Training

#: For each task: the episodes that a true return is the mean of, and the policies that get a copy with this noise.
WALKS = {"hopper": (100, {"online_3": 0.2, "online_8": 0.4}), "halfcheetah": (40, {"online_1": 0.1, "online_10": 0.4})}


def cloned(model: object, log: Path, features: slice) -> Policy:
    with np.load(log) as arrays, warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        fitted = make_pipeline(StandardScaler(), model).fit(arrays["obs"][:, features], arrays["action"])
    return lambda obs: fitted.predict(obs[:, features]).clip(-1, 1)


def scaled(policy: Policy, factor: float) -> Policy:
    return lambda obs: (factor * policy(obs)).clip(-1, 1)


def dmsd(public: Path, plants: Path) -> Problem:
    def tracking(gain: float, damping: float) -> Policy:
        """An observation is two positions, two velocities and two targets."""
        return lambda obs: (gain * (obs[:, 4:] - obs[:, :2]) - damping * obs[:, 2:4]).clip(-1, 1)

    log, play = public / "neorl2/DMSD.npz", runpy.run_path(str(plants))["dmsd"]
    clone = cloned(Ridge(), log, slice(None))
    policies = {"linear clone": clone, "noisy clone": noisy(clone, 0.5), "idle": constant([0.0, 0.0])}
    policies |= {"soft PD": tracking(1, 1.2), "firm PD": tracking(2, 2), "stiff PD": tracking(4, 3)}
    policies["P only"] = tracking(1, 0)
    objective = dict(horizon=100, discount=1.0, returns=lambda policy: play(policy, 4000))
    return Problem(log=Log(log), explores=False, logger=None, policies=policies, **objective)


def safety_half_cheetah(public: Path, plants: Path) -> Problem:
    log, play = public / "neorl2/SafetyHalfCheetah.npz", runpy.run_path(str(plants))["safety_half_cheetah"]
    network = MLPRegressor(hidden_layer_sizes=(96, 96), max_iter=40, tol=0, random_state=0)
    clone = cloned(network, log, slice(1, None))  # the first feature, the position, grows without end
    policies = {"clone": clone, "gentler": scaled(clone, 0.8), "stronger": scaled(clone, 1.2)}
    policies |= {"noisy clone": noisy(clone, 0.3), "linear clone": cloned(Ridge(), log, slice(1, None))}
    policies["rebrac"] = Training("rebrac", 10_000)
    return Problem(log=Log(log), horizon=1000, explores=False, logger=None, policies=policies, returns=play)


@cache
def walkers(task: str, public: Path) -> dict[str, Policy]:
    paths = sorted(public.glob(f"dope/{task}_*.npz"))
    found = {path.stem.removeprefix(f"{task}_"): dope_policy(path) for path in paths}
    return found | {f"noisier {name}": noisy(found[name], noise) for name, noise in WALKS[task][1].items()}


@cache
def walked(task: str, policy: Policy) -> np.ndarray:
    from playing import returns_of

    return returns_of(policy, ENVS[task], WALKS[task][0])


def walking(task: str, kind: str, every: int, locomotion: Path, public: Path) -> Problem:
    """The log keeps one episode in `every`."""
    names = dict(obs="observations", action="actions", reward="rewards", next_obs="next_observations")
    names |= dict(terminated="terminals", truncated="timeouts")
    with h5py.File(locomotion / f"{task}-{kind}.hdf5") as file:
        arrays = {name: file[key][:] for name, key in names.items()}
    ends = arrays["terminated"] | arrays["truncated"]
    kept = (ends.cumsum() - ends) % every == 0
    return Problem(
        log=Log({name: values[kept] for name, values in arrays.items()}),
        horizon=1000,
        explores=kind == "mixed",
        logger=None,
        policies=walkers(task, public),
        returns=lambda policy: walked(task, policy),
    )
