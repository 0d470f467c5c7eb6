"""Policies that `make_policy` built train from their seed, and are scaled even among middleware that are not ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ding_ext.acting.actor import Actor
from ding_ext.acting.eval_mode import EvalMode
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import as_dict
from ding_ext.algorithms.registry import algorithm_of
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import action_range, fit_processor
from ding_ext.errors import SettingError
from ding_ext.protocols import Config
from ding_ext.run.live import note_scaling
from ding_ext.settings import settings_of
from ding_ext.spec.matching import action_converter
from ding_ext.spec.objective import LIMITED
from ding_ext.spec.processor import Processor
from ding_ext.training.batches import BatchBuilder
from ding_ext.training.randomness import global_state, set_global_state
from ding_ext.tree import map_tree


@dataclass(frozen=True)
class Made:
    """What `make_policy` returned beside a policy, and the log that it was for."""

    cfg: Config
    dataset: OfflineDataset
    #: Where the seed's random numbers go on from, after the first weights and any training so far.
    random_state: dict[str, Any]

    @contextmanager
    def generators(self, device: torch.device) -> Iterator[None]:
        """Make the global generators draw the policy's numbers, and then give the caller's back."""
        callers = global_state(device)
        set_global_state(self.random_state, device)
        try:
            yield
        finally:
            self.random_state.update(global_state(device))
            set_global_state(callers, device)

    def fit(self) -> Processor:
        return fit_processor(self.dataset.viewed(BatchBuilder(self.cfg).wanted), settings_of(self.cfg))

    def require_no_scaling(self) -> None:
        low, high = action_range(self.dataset)
        if low.dtype.kind == "f" and settings_of(self.cfg).scale_actions and max(-low.min(), high.max()) > 1:
            raise SettingError(
                "The log's actions leave [-1, 1], and nothing in this task would scale them. Use ding_ext's "
                "OfflineMemoryDataFetcher or OfflineTrainer, or scale them yourself and pass scale_actions=False."
            )


MADE: WeakKeyDictionary[Any, Made] = WeakKeyDictionary()


def made_for(algorithm: Algorithm) -> Made | None:
    return next((made for policy, made in MADE.items() if policy is algorithm.policy), None)


def act_in_logs_units(cfg: Config, processor: Processor) -> None:
    """Put the processor into the eval mode of the policy that came with this config, if there is one."""
    for policy in [policy for policy, made in MADE.items() if made.cfg is cfg]:
        algorithm = algorithm_of(policy)
        note_scaling(algorithm, processor, cfg)
        mode = EvalMode(Actor(algorithm, processor, settings_of(cfg)))
        adapter_of(algorithm).install_eval_mode(mode.forward, mode.reset)


class RawBatches:
    """Processes the batches of a fetcher that is not ours, which are rows of the log as it was read."""

    def __init__(self, made: Made, processor: Processor) -> None:
        self.made, self.processor = made, processor
        self._build = BatchBuilder(made.cfg)
        self._to_indices = action_converter(made.dataset.log.spec.action, processor.spec.action)
        act_in_logs_units(made.cfg, processor)

    def __call__(self, data: Any) -> Any:
        if not self.processor.obs_shapes:  # it goes on from weights that were trained on the rows as they came
            return data
        if isinstance(data, list) and isinstance(data[0], torch.Tensor):
            return self._build(data, self.processor)
        batch = map_tree(lambda part: part.cpu().clone() if torch.is_tensor(part) else part, as_dict(data))
        wanted = self._build.wanted
        rewards = partial(wanted.rewards, limited=batch[LIMITED].numpy() if LIMITED in batch else None)
        for name, convert in (("action", self._to_indices), ("reward", rewards)):
            if convert is not None and name in batch:
                batch[name] = torch.from_numpy(convert(batch[name].numpy()))
        if "return_to_go" in batch:
            batch["return_to_go"] *= wanted.reward_scale
        return self._build(batch, self.processor)
