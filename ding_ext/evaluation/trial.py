"""One evaluation, cut into units of work. A unit's figures do not depend on who runs it, or after what."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ding_ext.data.dataset import OfflineDataset
from ding_ext.data.scaling import Scaler
from ding_ext.data.sources import ColumnSource, RowSource, Source
from ding_ext.errors import DataError
from ding_ext.evaluation.agent import Agent
from ding_ext.evaluation.play import play
from ding_ext.policy.access import device_of
from ding_ext.policy.acting import can_act, greedy, is_sequence_model, sequence_actions
from ding_ext.policy.batches import Arrangement, for_policy, treetensor
from ding_ext.policy.held_still import held_still, losses
from ding_ext.policy.randomness import derived_seed, seeded
from ding_ext.settings import batch_size_of, seed_of, settings_of

#: For each figure, its mean over a unit and the number of rows or episodes behind it.
Tally = dict[str, tuple[float, float]]
_EPISODES_A_UNIT = 10
#: Evaluation batches are this many training batches: quicker, and within the memory that training needs.
_BATCHES_A_UNIT = 2


class Trial:
    def __init__(self, cfg: Mapping[str, Any], policy: Any, held_out: Any, env_id: str | None) -> None:
        self._policy, self._env_id, self._seed = policy, env_id, seed_of(cfg)
        self._settings, self._arrange = settings_of(cfg), Arrangement(cfg)
        self._held_out = self._arrange.view(held_out) if isinstance(held_out, OfflineDataset) else held_out
        size = 0 if held_out is None else self._source(Scaler()).size
        if not size and env_id is None:
            raise DataError("There is nothing to evaluate on. Pass held-out data, a Gymnasium id, or both.")
        # Batches of even size, so that none is a single row, which some policies cannot take.
        batches = math.ceil(size / (_BATCHES_A_UNIT * max(batch_size_of(cfg), 128)))
        self._bounds = np.linspace(0, size, batches + 1).round().astype(int)
        episodes = range(self._settings.eval_episodes if env_id else 0)
        self._seeds = [episodes[first : first + _EPISODES_A_UNIT] for first in episodes[::_EPISODES_A_UNIT]]
        self.units = batches + len(self._seeds)

    def fingerprint(self) -> dict[str, str]:
        return {} if self._held_out is None else self._source(Scaler()).fingerprint()

    def run(self, scaler: Scaler, units: Iterable[int], advance: Callable[[], None]) -> dict[int, Tally]:
        source = None if self._held_out is None else self._source(scaler)
        tallies = {}
        with held_still(self._policy) as put_back:
            for unit in units:
                with seeded(derived_seed(self._seed, unit), device_of(self._policy)):
                    if source is not None and unit < len(self._bounds) - 1:
                        rows = np.arange(self._bounds[unit], self._bounds[unit + 1])
                        tallies[unit] = self._on_rows(source, rows, scaler)
                    else:
                        tallies[unit] = self._by_playing(self._seeds[unit - self.units], scaler, advance)
                put_back()
                advance()
        return tallies

    def _source(self, scaler: Scaler) -> Source:
        if isinstance(self._held_out, OfflineDataset):
            return ColumnSource(self._held_out, scaler, 1)
        return RowSource(self._held_out)

    def _on_rows(self, source: Source, rows: np.ndarray, scaler: Scaler) -> Tally:
        device = device_of(self._policy)
        batch = tree_map_only(torch.Tensor, lambda values: values.to(device), source.convert(source.gather(rows)))
        batch = self._arrange(batch) if isinstance(batch, dict) else batch
        data = treetensor(batch) if isinstance(batch, dict) else batch
        weight, figures = len(rows), {}
        if is_sequence_model(self._policy):
            *window, mask = for_policy(self._policy, data)
            real = mask > 0
            weight = int(real.sum())
            figures = _agreement(sequence_actions(self._policy, *window)[real], window[2][real], scaler)
        elif isinstance(batch, dict) and {"obs", "action"} <= set(batch) and can_act(self._policy):
            chosen = greedy(self._policy, batch["obs"])
            figures = {} if chosen is None else _agreement(chosen.to(device), batch["action"], scaler)
        # The losses come last: a policy may change its batch, and it updates its target networks.
        return {name: (value, weight) for name, value in {**losses(self._policy, data), **figures}.items()}

    def _by_playing(self, seeds: range, scaler: Scaler, advance: Callable[[], None]) -> Tally:
        assert self._env_id is not None
        returns = np.array(
            play(Agent(self._policy, scaler, self._settings), self._env_id, seeds, scaler.frames, advance)
        )
        return {
            "episode_return": (float(returns.mean()), len(seeds)),
            _SQUARE: (float((returns**2).mean()), len(seeds)),
        }


_SQUARE = "episode_return squared"


def _agreement(chosen: torch.Tensor, logged: torch.Tensor, scaler: Scaler) -> dict[str, float]:
    if chosen.numel() != logged.numel():
        raise DataError(f"The policy's actions have shape {list(chosen.shape)}, and the log's {list(logged.shape)}.")
    chosen = chosen.reshape(logged.shape)
    if logged.is_floating_point():
        return {"action_error": (scaler.to_env(chosen) - scaler.to_env(logged)).square().mean().item()}
    return {"action_match": (chosen == logged).reshape(len(logged), -1).all(1).double().mean().item()}


def figures_of(tallies: Mapping[int, Tally]) -> dict[str, float]:
    """Means over all rows and episodes."""
    parts: dict[str, list[tuple[float, float]]] = {}
    for unit in sorted(tallies):
        for name, part in tallies[unit].items():
            parts.setdefault(name, []).append(part)
    figures = {
        name: sum(mean * weight for mean, weight in each) / sum(weight for _, weight in each)
        for name, each in parts.items()
    }
    if _SQUARE in figures:
        figures["episode_return_std"] = math.sqrt(max(figures.pop(_SQUARE) - figures["episode_return"] ** 2, 0))
    return figures


def value_of(figures: Mapping[str, float]) -> float:
    """The figure that ranks checkpoints, higher being better: the most telling one that there is."""
    for name, sign in (("episode_return", 1), ("action_match", 1), ("action_error", -1), ("total_loss", -1)):
        if name in figures:
            return sign * figures[name]
    if not figures:
        raise DataError("The policy gives no actions and no output with 'loss' in its name, so it cannot be scored.")
    return -sum(figures.values())
