"""Whether a policy earns, in a later log, what its verdict estimated."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from ding_ext.acting.actor import Actor
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.formats.served import POLICY_ID
from ding_ext.estimates.comparison import Comparison
from ding_ext.estimates.estimators import FEWEST_EPISODES
from ding_ext.estimates.objective import Objective, covered_steps
from ding_ext.estimates.results import Estimate, LimitEstimate, bootstrap_mean, logged_return
from ding_ext.explain.probe import Probe
from ding_ext.models.fitting import Stages
from ding_ext.run.policy_id import policy_id

_PROBES = 20_000
#: A log in which the policy's action is taken this often has no exploration to allow for.
_FOLLOWED = 0.995
#: Episodes with this share of the verdict's steps are whole.
_WHOLE = 0.98


@dataclass(frozen=True)
class Promise:
    """Returns are rewards, so higher is better."""

    promised: Estimate
    #: The episodes that count: the policy's own, if the log says which those are.
    episodes: int
    is_served: bool
    #: The share of their rows that have the policy's action, and what they earned.
    followed: float
    earned: Estimate
    #: What the policy earns in the new log with no exploration.
    now: Estimate
    #: Each limited column's mean a step in those episodes, exploration included.
    limits: list[LimitEstimate]

    @property
    def difference(self) -> Estimate:
        """The two logs are independent, so their errors add in squares."""
        warnings = [f"The verdict's estimate is in doubt. {each}" for each in self.promised.warnings[:1]]
        warnings += self.now.warnings
        if self.now.low is None or self.promised.low is None:
            return Estimate(warnings=warnings)
        (now, below, above), (promised, less, more) = self.now.margins, self.promised.margins
        return Estimate(warnings=warnings).with_margins(
            now - promised, math.hypot(below, more), math.hypot(above, less)
        )

    @property
    def status(self) -> str:
        if not self.difference.trusted:
            return "unclear"
        return "as promised" if self.difference.sign == "unclear" else self.difference.sign


def decided_by(actor: Actor, log: OfflineDataset) -> np.ndarray | None:
    """(episodes,) whether the policy made all of an episode's decisions. None if the log does not say."""
    if POLICY_ID not in log.log.columns:
        return None
    is_own = log.log.columns[POLICY_ID].span(slice(None)).reshape(-1) == int(policy_id(actor), 16)
    return np.logical_and.reduceat(is_own, log.log.starts[:-1])[log.episode_numbers]


def promise_in(log: OfflineDataset, actor: Actor, promised: Estimate, objective: Objective, stages: Stages) -> Promise:
    """The log has episodes of the policy's own, or else does not say whose they are."""
    is_own = decided_by(actor, log)
    own = log if is_own is None else replace(log, episode_numbers=log.episode_numbers[is_own])
    followed, earned = _share_followed(Probe(actor, own), is_own is not None), logged_return(own, objective)
    if (covered := covered_steps(own)) < _WHOLE * len(objective.weights):
        earned = earned.with_warnings(f"Its outcomes cover only the first {covered:,.0f} steps so far.")
    if (count := np.count_nonzero(own.start_weights)) < FEWEST_EPISODES:
        now = Estimate(warnings=[f"A check takes {FEWEST_EPISODES} episodes, and there are {count}."])
    elif followed >= _FOLLOWED or earned.warnings:
        now = earned
    else:
        comparison = Comparison(_to_estimate_on(log, is_own), actor.settings, torch.device("cpu"), stages, None)
        now = comparison.judge(actor, objective).policy
    return Promise(promised, count, is_own is not None, followed, earned, now, _limits(own))


def _share_followed(probe: Probe, is_served: bool) -> float:
    """A server's fallback for an unfamiliar row is part of the policy as it was deployed."""
    transitions = probe.sample(min(_PROBES, max(10_000_000 // probe.width, 100)))
    rows, batch = probe.logged(transitions), probe.log[transitions]
    logged = batch["action"].numpy().reshape(len(rows), -1)
    same = (abs(probe.actions(rows) - logged) <= 1e-4 * (logged.std(0) + abs(logged)).clip(max=1e3)).all(1)
    if is_served:
        same |= ~probe.actor.reference.ranges.familiar(batch["obs"]).numpy()
    return float(same.mean())


def _to_estimate_on(log: OfflineDataset, is_own: np.ndarray | None) -> OfflineDataset:
    """Beside a baseline, a propensity is that of both policies together, and does not hold for either's rows alone.

    So a bandit log keeps all the rows of the time in which the policy served. Episodes need no propensities.
    """
    if is_own is None:
        return log
    times = np.arange(len(is_own)) if log.episode_times is None else log.episode_times
    meanwhile = (times >= times[is_own].min()) & (times <= times[is_own].max())
    if is_own[meanwhile].all() or log.episode_lengths.max() == 1:
        return replace(log, episode_numbers=log.episode_numbers[meanwhile])
    columns = {name: column for name, column in log.log.columns.items() if name != "action_logp"}
    return replace(log, log=replace(log.log, columns=columns), episode_numbers=log.episode_numbers[is_own])


def _limits(log: OfflineDataset) -> list[LimitEstimate]:
    episodes = np.repeat(np.arange(len(log.episode_lengths)), log.episode_lengths)
    weights, found = log.row_weights, []
    sizes = np.bincount(episodes, weights)
    for limit, values in zip(log.log.spec.objective.limits, log.limited.T, strict=True):
        means = np.bincount(episodes, weights * values)[sizes > 0] / sizes[sizes > 0]
        mean = bootstrap_mean(torch.from_numpy(means), 0, torch.from_numpy(sizes[sizes > 0]))
        mean = mean if len(means) >= FEWEST_EPISODES else mean.with_warnings("There are too few episodes.")
        found.append(LimitEstimate(**vars(mean), name=limit.name, most=limit.most, logged=mean.margins[0]))
    return found
