"""The verdict on a log of one-step episodes. docs/reference/estimates.md says how it is reached."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.random_projection import SparseRandomProjection
from threadpoolctl import threadpool_limits

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.columns import blocks
from ding_ext.data.order import permutation
from ding_ext.estimates import limits
from ding_ext.estimates.candidates import Candidate
from ding_ext.estimates.doubly_robust import Choice, Decisions, Scores
from ding_ext.estimates.objective import Objective
from ding_ext.estimates.results import Baseline, Estimate, HiddenBias, Improvement, LimitEstimate
from ding_ext.models.fitting import Stages
from ding_ext.models.periods import category_features, time_features
from ding_ext.models.tabular import Contexts
from ding_ext.spec.inputs import Observation
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK
from ding_ext.tree import Tree, leaves, map_tree, stack_rows

#: Wider inputs are projected: to the first width for the longest logs, and at most to the second.
_WIDTHS, _MOST_VALUES = (512, 1536), 100_000_000
#: The flags of a longer mask are no features.
_LONGEST_MASK = 64
_FURTHEST = 10
#: The strongest feature is sought in this many rows, among at most this many values. A larger factor says no more.
_PROBES, _MOST_PROBED, _MOST_ODDS = 1000, 200, 1000.0
_ALL_ALIKE = "Every logged reward is the same, so the log cannot tell actions apart."


class Bandit:
    """The models are fitted once. One thread fits them, so that the result does not depend on the machine."""

    def __init__(self, data: OfflineDataset, processor: Processor, labels: list[Any], stages: Stages) -> None:
        """`data` is in the codes of `processor`, and has those discrete actions if any."""
        advance = stages("Learning models of the log", 1)
        self._data, self._processor, self._labels = data, processor, labels
        order = permutation(len(data), 0, "folds").astype(np.int64)
        #: The dataset's row for each of ours.
        self._rows = order[data.row_weights[order] > 0]
        first = data[self._rows[:1]]
        self._row_bytes = 8 * (len(labels) + sum(part.numel() for part in leaves(first["obs"]).values()))
        self._projection = None
        width, most = self._inputs(first["obs"]).shape[1], int(np.clip(_MOST_VALUES // len(data), *_WIDTHS))
        if width > most:
            self._projection = SparseRandomProjection(most, random_state=0).fit(np.zeros((1, width), np.float32))

        parts = blocks(len(self._rows), self._row_bytes + 8 * width)
        columns = stack_rows([self._columns(data[self._rows[part]]) for part in parts], np.concatenate)
        weights = data.row_weights[self._rows]
        weights /= weights.mean()
        actions, mask, log_volume = columns["action"], columns.get(MASK), 0.0
        one_hots = sum(processor.actions.label_counts)
        if labels:
            #: The log's index of each action. The models number them from the most frequent.
            self._by_count = np.argsort(-np.bincount(actions.reshape(-1), minlength=len(labels)), kind="stable")
            if mask is not None:
                mask[np.arange(len(mask)), actions.reshape(-1)] = True
                mask = mask[:, self._by_count]
        else:
            flat = self._flat(actions).astype(np.float64)
            self._centre = flat.mean(0)
            self._std = np.where(np.ptp(flat, axis=0) > 0, flat.std(0), 1e-3 * np.abs(self._centre).clip(1e-3))
            self._centre[:one_hots], self._std[:one_hots] = 0, 1
            log_volume = float(np.log(self._std[np.ptp(flat, axis=0) > 0]).sum())
            log_volume += processor.actions.log_volume if one_hots else 0
            mask = None if mask is None else mask | (flat[:, : mask.shape[1]] > 0)
        logged = np.exp(columns["action_logp"] + log_volume) if "action_logp" in columns else None
        features, actions, rewards = columns.pop("features"), self._encoded(actions), columns["reward"]
        of_categories, self._sources = category_features(features, actions, rewards, weights)
        if of_categories.size:
            features = np.column_stack([features, of_categories])
        #: The features from this one on are those of the time. Before it is one for each column in `_sources`.
        self._first_of_time = features.shape[1]
        if (times := data.episode_times) is not None:
            features = np.column_stack([features, time_features(times[self._rows], actions, rewards, weights)])
        contexts = Contexts(features, weights)
        with threadpool_limits(1):
            self._log = Decisions(contexts, actions, rewards, logged, len(labels), mask, one_hots)
            self._limited = [self._log.of_outcome(each) for each in data.limited[self._rows].T.astype(np.float64)]
            self._strongest = (None, None) if logged is not None else self._strongest_feature(contexts)
        #: For the rows that were last scored: the best constant action's choices, and the fair one's scores.
        self._constant: tuple[np.ndarray, str, Choice, Choice, Scores] | None = None
        advance()

    def improvement(
        self, candidate: Candidate, baseline: Candidate | None, objective: Objective, fresh: np.ndarray
    ) -> Improvement:
        """Over the baseline, or with None over the log, on the `fresh` episodes."""
        log, scored = self._log, np.flatnonzero(fresh[self._rows])
        if not len(scored):
            mean = float(np.average(log.rewards, weights=log.weights))
            return Improvement.unknown(objective, mean, 0, "Every row that did not train the policy has a weight of 0.")
        choices = [self._choice(each, scored) for each in (candidate, baseline) if each is not None]
        with threadpool_limits(1):
            own, *others = (log.scores(scored, each) for each in choices)
            constant = self._best_constant(scored, choices[0], own)
        everywhere, weights = np.ones(len(scored), bool), log.weights[scored]
        rival = others[0] if others else Scores.known(log.rewards[scored], 1)
        differ = choices[0].differs_from(choices[1]) if others else everywhere
        gain = self._gain(scored, own, rival, differ)

        doubts = [*[_ALL_ALIKE] * (not np.ptp(log.rewards)), *self._doubts(objective)]
        policy = self._value(scored, own).with_warnings(*doubts)
        hidden = None
        if log.propensities is None:
            hidden = HiddenBias(log.overturning_odds(scored, gain, own, rival, differ), *self._strongest)
        return Improvement(
            **vars(gain.with_warnings(*doubts)),
            objective=objective,
            episodes=len(scored),
            logged=float(np.average(log.rewards[scored], weights=weights)),
            policy=policy,
            baseline=float(np.average(rival.values, weights=weights)) if others else None,
            best_constant=constant,
            hidden_bias=hidden,
            by_estimator={"dr": policy},
            share_outside=float(np.average(own.unknown, weights=weights)),
            limits=self._limits(candidate, baseline, fresh[self._rows], objective) if self._limited else [],
        )

    def _limits(
        self, candidate: Candidate, baseline: Candidate | None, fresh: np.ndarray, objective: Objective
    ) -> list[LimitEstimate]:
        rows, found = np.arange(len(fresh)), []
        own, *others = (self._choice(each, rows) for each in (candidate, baseline) if each is not None)
        rivals = self._uses(rows, others[0]) if others else [None] * len(self._limited)
        with threadpool_limits(1):
            for place, log in enumerate(self._limited):
                use = limits.of_decisions(log, own, fresh).with_warnings(*self._doubts(objective))
                found.append(limits.described(self._data, place, use, rivals[place]))
        return found

    def _uses(self, scored: np.ndarray, choice: Choice) -> list[float]:
        return [self._share(scored, log.scores(scored, choice).values) for log in self._limited]

    def _gain(self, scored: np.ndarray, own: Scores, rival: Scores, differ: np.ndarray) -> Estimate:
        sampled, gain = self._log.difference(scored, own, rival, differ)
        sides = {"policy": own, "baseline": rival} if differ.any() else {}
        warnings = [f"The {role}'s {fault}" for role, each in sides.items() for fault in each.faults]
        if gain.sign == "unclear" and (sampled.sign != "unclear" or _is_mostly_bounds(sampled, gain)):
            shares = {role: self._share(scored, each.unknown * differ) for role, each in sides.items()}
            warnings.insert(0, _no_overlap(*max(shares.items(), key=lambda each: each[1])))
        return gain.with_warnings(*warnings)

    def _value(self, scored: np.ndarray, own: Scores) -> Estimate:
        log, nothing = self._log, Scores.known(np.zeros(len(scored)), 0)
        sampled, found = log.difference(scored, own, nothing, np.ones(len(scored), bool))
        value, below, above = found.margins
        below, above = min(below, value - log.rewards.min()), min(above, log.rewards.max() - value)
        warnings = (
            [_no_overlap("policy", self._share(scored, own.unknown))] if _is_mostly_bounds(sampled, found) else []
        )
        weights = log.weights[scored] * own.ratios
        return replace(
            found.with_margins(value, max(float(below), 0), max(float(above), 0)),
            warnings=[*warnings, *(f"The policy's {fault}" for fault in own.faults)],
            effective_episodes=float(weights.sum() ** 2 / (weights @ weights)),
            behaviour="fitted" if log.propensities is None else "logged",
        )

    def _share(self, scored: np.ndarray, values: np.ndarray) -> float:
        return float(np.average(values, weights=self._log.weights[scored]))

    def _doubts(self, objective: Objective) -> Iterator[str]:
        if objective.horizon > 1 and not self._data.episode_terminated.all():
            yield "The log's episodes are cut off after one step, so it says nothing of later rewards."
        if self._projection is not None and self._log.propensities is None:
            yield (
                f"The models see only {self._projection.n_components} mixtures of the features, and may miss what the "
                "decisions went by. Give the actions' probabilities: --column action_prob=NAME."
            )

    def _best_constant(self, scored: np.ndarray, choice: Choice, own: Scores) -> Baseline:
        if self._constant is None or not np.array_equal(self._constant[0], scored):
            action, named, fair = self._log.best_constant(scored)
            self._constant = scored, self._name(action), named, fair, self._log.scores(scored, fair)
        _, name, named, fair, rival = self._constant
        if not choice.differs_from(named).any():
            fair, rival = choice, own
        gain = self._gain(scored, own, rival, choice.differs_from(fair))
        return Baseline(name, self._share(scored, rival.values), gain, self._uses(scored, fair))

    def _name(self, action: np.ndarray) -> str:
        if self._labels:
            return str(self._labels[self._by_count[action]])
        values, kind = action * self._std + self._centre, self._processor.actions
        if kind.label_counts:
            values = np.asarray(kind.logged(kind.decode(torch.tensor(values[None]).float()).numpy()))[0]
        return ",".join(part if isinstance(part, str) else f"{part:.6g}" for part in values)

    def _choice(self, candidate: Candidate, scored: np.ndarray) -> Choice:
        """A policy's draws are the same random numbers as any other's."""
        random, parts = np.random.default_rng(0), []
        for block in blocks(len(scored), self._row_bytes):
            rows = scored[block]
            batch = self._data[self._rows[rows]]
            choice = candidate.choice(Observation(batch["obs"], self._mask_in(batch))).numpy()
            if not self._labels or choice.dtype.kind != "f":
                parts.append(self._log.choice_of(rows, self._encoded(choice)))
                continue
            chances = choice[:, self._by_count].astype(float)
            places, logged = np.arange(len(rows)), self._log.actions[rows]
            agreement = chances[places, logged] / chances.sum(1)
            chances[places, logged] = 0
            sums = chances.cumsum(1)
            other = (sums > random.random((len(rows), 1)) * sums[:, -1:]).argmax(1)
            parts.append(Choice(agreement, other, chances[places, other]))
        return Choice(**stack_rows(list(map(vars, parts)), np.concatenate))

    def _encoded(self, actions: np.ndarray) -> np.ndarray:
        if self._labels:
            return np.argsort(self._by_count)[actions.reshape(-1)]
        return (self._flat(actions) - self._centre) / self._std

    def _flat(self, actions: np.ndarray) -> np.ndarray:
        """A mixed action as its one-hots and numbers."""
        kind = self._processor.actions
        return kind.encode(torch.tensor(actions)).numpy() if kind.label_counts else actions.reshape(len(actions), -1)

    def _mask_in(self, batch: dict[str, Any]) -> torch.Tensor | None:
        return batch[MASK] != 0 if self._processor.spec.has_mask_column else self._processor.mask_in(batch["obs"])

    def _inputs(self, obs: Tree) -> np.ndarray:
        parts = leaves(self._processor(map_tree(torch.clone, obs))).values()
        inputs = torch.cat([part.reshape(len(part), -1) for part in parts], 1).clamp(-_FURTHEST, _FURTHEST).numpy()
        return inputs if self._projection is None else self._projection.transform(inputs)

    def _columns(self, batch: dict[str, Any]) -> dict[str, np.ndarray]:
        """The features are the observation's inputs, then a short mask's flags."""
        found = {name: batch[name].double().reshape(-1).numpy() for name in batch.keys() & {"reward", "action_logp"}}
        features = [self._inputs(batch["obs"])]
        if (mask := self._mask_in(batch)) is not None:
            found[MASK] = mask.numpy()
            features += [found[MASK]] if mask.shape[1] <= _LONGEST_MASK else []
        return {**found, "action": batch["action"].numpy(), "features": np.column_stack(features)}

    def _strongest_feature(self, contexts: Contexts) -> tuple[str | None, float | None]:
        """The feature that moves the odds of the logged actions most, and its typical factor on them.

        Another row's value in a feature's place moves the log odds √2 times as far as leaving the feature out would.
        """
        features, actions = contexts.features[:_PROBES], self._log.actions[:_PROBES]
        usual, moves = self._log.logger.log_odds(features, actions), {}
        for name, changed in self._with_each_shuffled(features) if self._log.logger.uses_features else ():
            moves[name] = math.sqrt(np.square(self._log.logger.log_odds(changed, actions) - usual).mean() / 2)
        if not moves:
            return None, None
        return max(moves, key=moves.__getitem__), min(math.exp(max(moves.values())), _MOST_ODDS)

    def _with_each_shuffled(self, features: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        others, of_time = np.hsplit(features, [self._first_of_time])
        if of_time.size:
            yield "time", np.column_stack([others, np.roll(of_time, 1, 0)])
        if self._row_bytes > 8 * (len(self._labels) + _MOST_PROBED):
            return
        obs = self._data[self._rows[:_PROBES]]["obs"]
        plain, of_categories = np.hsplit(others, [self._first_of_time - len(self._sources)])
        for part_name, part in leaves(obs, "obs").items():
            for feature, values in self._processor.spec.values_of(part_name, part):
                for place, column in enumerate(values.view(len(values), -1).T):
                    column.copy_(column.roll(1))
                    inputs = self._inputs(obs)
                    column.copy_(column.roll(-1))
                    name = f"{feature.name}[{place}]" if feature.size > 1 else feature.name
                    changed = np.column_stack([inputs, plain[:, inputs.shape[1] :]])
                    moved = (changed != plain)[:, self._sources].any(0)
                    encoded = np.where(moved, np.roll(of_categories, 1, 0), of_categories)
                    yield name, np.column_stack([changed, encoded, of_time])


def _is_mostly_bounds(sampled: Estimate, bounded: Estimate) -> bool:
    return sum(bounded.margins[1:]) > 2 * sum(sampled.margins[1:])


def _no_overlap(role: str, share: float) -> str:
    return (
        f"In {share:.{0 if share >= 0.01 else 2}%} of rows the log next to never takes the {role}'s action, so it "
        f"cannot show what that earns. Take the {role}'s action there at random in a share of decisions, and log it."
    )
