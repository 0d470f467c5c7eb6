"""ICU-Sepsis (Choudhary and others, 2024; `pip install icu-sepsis`), whose matrices give exact returns."""

from functools import cache
from importlib.metadata import distribution

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.sparse import csr_array
from sklearn.metrics import pairwise_distances_argmin

from problems.policies import draw
from problems.problem import Log, Policy, Problem

#: The states of a patient in care. Death follows them, and then survival, which earns 1.
STATES, SURVIVED, ACTIONS, HORIZON = 713, 714, 25, 40
CLUSTERS = pd.Index([f"cluster {state}" for state in range(STATES)])


@cache
def process() -> tuple[csr_array, np.ndarray, np.ndarray, np.ndarray]:
    """The (states * actions, next states) transitions, the starts, the clinicians' policy and the states' features."""
    with np.load(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz")) as file:
        transitions = csr_array(file["tx_mat"][:STATES].reshape(STATES * ACTIONS, -1))
        return transitions, *(file[name][:STATES] for name in ("d_0", "expert_policy", "state_cluster_centers"))


def action_values(transitions: csr_array, policy: np.ndarray | None, sign: int = 1) -> np.ndarray:
    """Of a (states, actions) policy; or with none, of the best one for a reward of `sign`."""
    later = np.zeros(transitions.shape[1])
    later[SURVIVED] = sign
    for _ in range(HORIZON):
        values = (transitions @ later).reshape(STATES, ACTIONS)
        later[:STATES] = values.max(1) if policy is None else (values * policy).sum(1)
    return values


def stays(policy: np.ndarray, count: int, random: Generator) -> pd.DataFrame:
    transitions, starts, _, _ = process()
    state, patient, steps = random.choice(STATES, count, p=starts), np.arange(count), []
    while len(state):
        action = draw(policy[state], random)
        after = draw(transitions[state * ACTIONS + action].toarray(), random)
        steps.append(pd.DataFrame(dict(episode=patient, step=len(steps), state=state, action=action, after=after)))
        state, patient = after[after < STATES], patient[after < STATES]
    table = pd.concat(steps).sort_values(["episode", "step"], ignore_index=True)
    return table.assign(reward=1.0 * (table.after == SURVIVED), terminated=table.after >= STATES)


def planned(table: pd.DataFrame) -> np.ndarray:
    """The best actions in the table's own counts, where an action that was never tried is worth nothing."""
    pairs = (table.state * ACTIONS + table.action).to_numpy()
    counted = csr_array((1 / np.bincount(pairs)[pairs], (pairs, table.after)), process()[0].shape)
    return action_values(counted, None).argmax(1)


def sepsis(as_numbers: bool, patients: int, exploration: float, random: Generator) -> Problem:
    transitions, starts, clinicians, centres = process()
    features = pd.DataFrame(centres).add_prefix("x") if as_numbers else pd.DataFrame(dict(cluster=CLUSTERS))

    def by_state(choices: np.ndarray) -> Policy:
        if as_numbers:
            return lambda rows: choices[pairwise_distances_argmin(np.asarray(rows, float), centres)]
        return lambda rows: choices[CLUSTERS.get_indexer(rows.cluster)]

    def returns(policy: Policy) -> float:
        choices = policy(features)
        chances = choices if choices.ndim == 2 else np.eye(ACTIONS)[choices]
        return float(starts @ (action_values(transitions, chances) * chances).sum(1))

    logger = (1 - exploration) * clinicians + exploration / ACTIONS
    best, worst = (action_values(transitions, None, sign).argmax(1) for sign in (1, -1))
    choices = {"best": best, "worst": worst, "half best": (logger + np.eye(ACTIONS)[best]) / 2}
    choices |= {"commonest": clinicians.argmax(1), "no treatment": np.zeros(STATES, int)}
    choices |= {"uniform": np.full_like(logger, 1 / ACTIONS), "planned": planned(stays(logger, patients, random))}
    table = stays(logger, patients, random)
    roles = ["episode", "step", "action", "reward", "terminated"]
    columns = {"obs": list(features), **{role: role for role in roles}}
    return Problem(
        log=Log(table.join(features, on="state")[[*features, *roles]], dict(columns=columns)),
        horizon=HORIZON,
        explores=True,
        logger=by_state(logger),
        policies={name: by_state(each) for name, each in choices.items()},
        returns=returns,
    )
