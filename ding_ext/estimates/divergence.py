"""Policy divergence: how a policy's actions differ from the log's, and how often they are out of distribution."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.order import permutation
from ding_ext.estimates.candidates import Candidate
from ding_ext.estimates.transitions import MOST_FEATURES, Transitions
from ding_ext.models.states import flattened
from ding_ext.spec.inputs import Observation
from ding_ext.spec.parts import stored_values
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK, Spec

_SAMPLE, _MOST_ACTIONS, _FEATURES, _BINS, _MOST_GROUPS, _GRID = 20_000, 6, 3, 6, 24, 20
_PROBES, _NEIGHBOURS = 500, 30
#: In the policy's units, where actions span 2: a difference this small is never out of distribution.
_NEAR = 0.1


def share_out_of_distribution(data: Transitions) -> float:
    """The share of states in which the policy's action is unlike any that is logged in the nearest states.

    The share of logged actions that fail the same test is subtracted, so a sparse log is not held against the policy.
    """
    pool = torch.randperm(len(data.obs))[:_SAMPLE]
    probes = pool[:_PROBES]
    if len(pool) < 2:
        return 0.0
    distances = torch.cdist(data.obs[probes], data.obs[pool]).fill_diagonal_(torch.inf)
    nearby = data.action[pool[distances.topk(min(_NEIGHBOURS, len(pool) - 1), largest=False).indices]]
    if data.actions:
        chances = data.chances(probes)
        unseen = torch.ones_like(chances).scatter_(1, nearby, 0)
        own, logged = (unseen * chances).sum(1), unseen.gather(1, data.action[probes, None])
        return max(float(own.mean() - logged.mean()), 0)
    own, logged = (
        (actions[:, None] - nearby).square().mean(2).sqrt().amin(1)
        for actions in (data.choice[probes, 0], data.action[probes])
    )
    far = max(float(logged.quantile(0.95)), _NEAR)
    return max(float((own > far).float().mean() - (logged > far).float().mean()), 0)


def policy_divergence(
    data: OfflineDataset, processor: Processor, labels: list[Any], candidate: Candidate
) -> dict[str, Any]:
    """Plain data for a report: the policy's actions against the log's, overall and by the features that explain most.

    `data` is in the codes of `processor`, and has those discrete actions if any.
    """
    sample = permutation(len(data), 0, "divergence")[:_SAMPLE].astype(np.int64)
    batch, spec = data[sample], processor.spec
    mask = batch[MASK] != 0 if spec.has_mask_column else processor.mask_in(batch["obs"])
    seen = Observation(batch["obs"], mask, history=candidate.history_at(data, sample))
    choice, count, pairs = candidate.choice(seen), len(batch["action"]), list[Any]()
    if labels:
        actions, rows = np.array(batch["action"].reshape(-1)), np.arange(count)
        chances = csr_array(
            choice.numpy() if choice.is_floating_point() else (np.ones(count), (rows, np.array(choice))),
            shape=(count, len(labels)),
        )
        taken = np.bincount(actions, minlength=len(labels)) + chances.sum(0)
        kept = np.sort(np.argsort(-taken, kind="stable")[: min(_MOST_ACTIONS, np.count_nonzero(taken))])
        logged, own = (actions[:, None] == kept) * 1.0, chances[:, kept].toarray()
        names = [str(labels[place]) for place in kept]
        if np.count_nonzero(taken) > len(kept):
            logged, own = (np.column_stack([each, 1 - each.sum(1)]) for each in (logged, own))
            names.append("(others)")
        pairs = (logged.T @ own / count).round(4).tolist()
        more = {"changed": float(1 - chances[rows, actions.copy()].mean())}
    else:
        logged, own = (each.reshape(count, -1).numpy()[:, :_MOST_ACTIONS] for each in (batch["action"], choice))
        name, size, space = spec.action.name, logged.shape[1], spec.action
        names = [f"{name}[{place}]" for place in range(size)] if size > 1 else [name]
        names = list(space.parts[:size]) if len(space.parts) == len(space.labels) > 0 else names
        for place, (first, second) in enumerate(zip(logged.T, own.T, strict=True)):
            if space.is_mixed and space.labels[place]:
                flags = [each[:, None] == stored_values(space.labels[place]) for each in (first, second)]
                pairs.append({"part": names[place], **_label_pairs(space.labels[place], *flags)})
                # By a feature, the part is shown as the share of the label that changes most often.
                changed = int((flags[0] != flags[1]).sum(0).argmax())
                names[place] = f"{names[place]} = {space.labels[place][changed]}"
                first[:], second[:] = (each[:, changed] for each in flags)
                continue
            edges = np.histogram_bin_edges(np.append(first, second), _GRID)
            pairs.append({"edges": edges.tolist(), "counts": np.histogram2d(first, second, [edges, edges])[0].tolist()})
        more = {}
    shifts = (own - logged) / (1 if labels else logged.std(0) + 1e-12)
    values = flattened(batch["obs"], None)[:, :MOST_FEATURES]
    features = [_by_feature(*each, shifts, logged, own) for each in _grouped(values, spec)]
    features = sorted(features, key=lambda each: -each["explains"])[:_FEATURES]
    return {"discrete": bool(labels), "actions": names, "pairs": pairs, "features": features, **more}


def _label_pairs(labels: Sequence[Any], logged: np.ndarray, own: np.ndarray) -> dict[str, Any]:
    """How often each of the usual labels of one part meets each in the policy's action, from (N, labels) flags."""
    kept = np.sort(np.argsort(-logged.sum(0) - own.sum(0), kind="stable")[:_MOST_ACTIONS])
    shares = logged[:, kept].T @ own[:, kept].astype(float) / len(own)
    return {"labels": [str(labels[place]) for place in kept], "shares": shares.round(4).tolist()}


def _grouped(values: np.ndarray, spec: Spec) -> Iterator[tuple[str, list[str], np.ndarray]]:
    """For each feature: its name, the names of its groups (values or ranges), and each row's group, or -1 for none."""
    for feature, span in spec.spans():
        for place, column in enumerate(values.T[span]):
            levels, groups = np.unique(column, return_inverse=True)
            if feature.is_text:
                kept = np.sort(np.argsort(-np.bincount(groups), kind="stable")[:_MOST_GROUPS])
                names = [feature.categories[int(level)] for level in levels[kept]]
                groups = np.where(np.isin(groups, kept), kept.searchsorted(groups), -1)
            elif len(levels) <= _MOST_GROUPS:
                names = ["(missing)" if np.isnan(level) else f"{level:.6g}" for level in levels]
            else:
                edges = np.unique(np.nanquantile(column, np.linspace(0, 1, _BINS + 1)))
                decimals = 1 - int(np.floor(np.log10(np.diff(edges).min())))  # two digits of the narrowest range
                shown = edges.astype(np.float64).round(decimals) + 0.0
                names = [f"{low:.12g} to {high:.12g}" for low, high in pairwise(shown)]
                groups = np.where(np.isnan(column), -1, edges[1:-1].searchsorted(column))
            if len(names) > 1:
                yield f"{feature.name}[{place}]" if feature.shape else feature.name, names, groups


def _by_feature(
    name: str, names: list[str], groups: np.ndarray, shifts: np.ndarray, logged: np.ndarray, own: np.ndarray
) -> dict[str, Any]:
    """`explains` is the share of the variance in the policy's divergence that lies between the groups."""
    members = {label: rows for place, label in enumerate(names) if (rows := groups == place).any()}
    between = sum(rows.mean() * np.square(shifts[rows].mean(0) - shifts.mean(0)) for rows in members.values())
    return {
        "name": name,
        "explains": float(np.sum(between) / (shifts.var(0).sum() or 1)),
        "action": int(np.argmax(between)),
        "groups": [
            {"name": label, "log": logged[rows].mean(0).tolist(), "policy": own[rows].mean(0).tolist()}
            for label, rows in members.items()
        ],
    }
