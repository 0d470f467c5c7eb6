"""The report's tree: its rules, how often they agree with the policy, and what following them would cost."""

from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ding_ext.algorithms.adapter import adapter_of
from ding_ext.estimates.comparison import fresh_in, in_episodes
from ding_ext.estimates.results import Estimate
from ding_ext.explain.probe import Probe
from ding_ext.explain.tree import PolicyTree, TreeActor
from ding_ext.explain.variables import shown
from ding_ext.models.learned import METHOD
from ding_ext.run.assessment import Assessment, Assessor, cached
from ding_ext.run.trained import load_policy
from ding_ext.training.state import digest

_MOST_ROWS, _MOST_VALUES = 20_000, 400_000
#: If the policy has learned from none of the log, or from all, this share of it tests the tree.
_HELD_OUT = 0.2
_CACHE_VERSION = 2


@dataclass(frozen=True)
class Rule:
    """A node of the tree. Figures are over held-out rows."""

    depth: int
    condition: str
    share: float
    #: A leaf's action, and then those that it takes where the mask forbids that one.
    actions: list[str]
    #: For a leaf with rows: the share in which the policy has the same labels; and its numbers' mean distance.
    agreement: float | None = None
    errors: list[float] | None = None


@dataclass(frozen=True)
class Number:
    """How close the tree comes in one of an action's numbers."""

    name: str
    mean_error: float
    #: The share of the policy's variance that the tree accounts for.
    explained: float


@dataclass(frozen=True)
class Summary:
    rules: list[Rule]
    rows: int
    #: The share of rows in which the tree's labels are the policy's, and that of the policy's commonest labels.
    agreement: float | None
    commonest: float | None
    numbers: list[Number]
    #: The policy's improvement over the tree.
    loss: Estimate
    #: The tree's mean a step of each limited column.
    limits: dict[str, float]


def summary_of(run: Path, module: str, judged: Assessment, assessor: Assessor) -> Summary | None:
    """None for a policy that no tree of single values can stand for: one that sees pictures, or has a memory."""
    actor = load_policy(run, judged.names[0], module=module).actor
    actor.settings = actor.settings.model_copy(update=assessor.overrides.get("offline", {}))
    data = assessor.logs.of(run, module)
    log, objective = in_episodes(data.whole or data.episodes, actor.settings.horizon), judged.result.objective
    if actor.remembers or not adapter_of(actor.algorithm).can_act or (log.episode_lengths > 0).sum() < 2:
        return None
    probe = Probe(actor, log)
    if not probe.present or not all(each.is_single for each in probe.present):
        return None

    def summary() -> Summary:
        fresh = np.ones(len(log.episode_numbers), bool) if actor.trained_on is None else fresh_in(log, actor.trained_on)
        parts = [replace(probe.log, episode_numbers=log.episode_numbers[each]) for each in (~fresh, fresh)]
        most = min(_MOST_ROWS, max(_MOST_VALUES // len(probe.variables), _MOST_ROWS // 10))
        fitted, held_out = (
            probe.logged(probe.sample(most, each), each)
            for each in (parts if all(map(len, parts)) else probe.log.split_episodes(_HELD_OUT, 0))
        )
        tree = PolicyTree(probe, fitted)
        loss, limits = Estimate(warnings=judged.result.warnings[:1]), {}
        if judged.result.value is not None:
            found = assessor.comparison(run, log, actor).judge(actor, objective, TreeActor(tree, probe))
            warnings = [each.replace("baseline", "tree") for each in found.warnings]
            loss = Estimate(found.value, found.low, found.high, warnings)
            limits = {each.name: each.baseline for each in found.limits if each.baseline is not None}
        return _tested(tree, probe, held_out, loss, limits)

    code = version("ding-ext"), METHOD, _CACHE_VERSION
    inputs = code, actor.settings.model_dump(), objective, digest(actor.algorithm.policy), judged.log
    return cached(run, inputs, Summary, summary)


def _tested(tree: PolicyTree, probe: Probe, rows: np.ndarray, loss: Estimate, limits: dict[str, float]) -> Summary:
    own, policys = tree.actions(rows), probe.actions(rows)
    is_label = np.array([bool(part.labels) for part in probe.parts])
    agrees, misses = (own == policys)[:, is_label].all(1), (own - policys)[:, ~is_label]
    rules = []
    for path, node, places in tree.walk(rows):
        rule = Rule(len(path), path[-1] if path else "always", len(places) / len(rows), [])
        if not node.children:
            taken = [each for place, each in enumerate(node.actions) if not place or (own[places] == each).all(1).any()]
            rule = replace(rule, actions=list(map(shown, probe.named(np.array(taken)))))
        if not node.children and len(places):
            agreement = float(agrees[places].mean()) if is_label.any() else None
            rule = replace(rule, agreement=agreement, errors=abs(misses[places]).mean(0).tolist())
        rules += [rule] if path or not node.children else []
    names = [part.name for part in probe.parts if not part.labels]
    numbers = [
        Number(name, float(abs(miss).mean()), float(1 - np.square(miss).mean() / variance) if variance > 1e-12 else 1.0)
        for name, miss, variance in zip(names, misses.T, policys[:, ~is_label].var(0), strict=True)
    ]
    if not is_label.any():
        return Summary(rules, len(rows), None, None, numbers, loss, limits)
    commonest = np.unique(policys[:, is_label], axis=0, return_counts=True)[1].max() / len(rows)
    return Summary(rules, len(rows), float(agrees.mean()), float(commonest), numbers, loss, limits)
