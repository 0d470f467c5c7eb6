"""From rows as the log has them to the batch that a policy gets, for training and for evaluation."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

import torch

from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.batches import treetensor, treetensors
from ding_ext.algorithms.registry import algorithm_class_for
from ding_ext.data.dataset.views import View, ViewSpec
from ding_ext.data.sources.base import Request, Source
from ding_ext.data.sources.scaling import scales
from ding_ext.errors import DataError, SettingError
from ding_ext.protocols import Config
from ding_ext.settings import batch_size_of, discount_of, lookup, seed_of, settings_of, whole_number
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import from_json
from ding_ext.upload import send_all


class BatchBuilder:
    """It needs only a config, so that a fetcher serves DI-engine's own trainer too."""

    def __init__(self, cfg: Config) -> None:
        settings = settings_of(cfg)
        self._policy_cfg = cfg.get("policy") or {}
        self._algorithm = algorithm_class_for(self._policy_cfg)
        needs = builder_of(self._algorithm).batch_spec_for(self._policy_cfg)
        self._n_step = 1 if needs.window else whole_number("policy.nstep", lookup(cfg, "policy.nstep", default=1))
        builder_of(self._algorithm).check_chunks(settings, self._n_step, needs)
        if settings.history and needs.window:
            raise SettingError("This policy reads a window of its own earlier steps. Leave out offline.history.")
        image_size = settings.image_size if settings.obs_layout == "state_and_images" else None
        view = View(
            frames=settings.frame_stack,
            history=settings.history,
            n_step=settings.action_chunk or self._n_step,
            gamma=discount_of(cfg) if self._n_step > 1 or settings.action_chunk else None,
            window=needs.window,
            next_action=needs.next_action,
            time=needs.time,
            chunks=bool(settings.action_chunk),
            without_next=bool(image_size and needs.columns) and "next_obs" not in needs.columns,
        )
        spec = from_json(text) if (text := self._policy_cfg.get("schema")) else None
        scale, shift = settings.reward_scale, settings.reward_shift
        if spec is not None:
            scale *= spec.objective.scale
            shift = shift * spec.objective.scale + spec.objective.shift
        #: What to ask of the source.
        self.wanted = ViewSpec(view, scale, shift, spec, image_size)

    def __call__(self, rows: Any, processor: Processor | None, device: torch.device | None = None) -> Any:
        """It may change the rows in place. With no `processor` they stay in their own units."""
        if device is not None:
            rows = send_all(rows, device)
        if not isinstance(rows, dict):
            if processor is not None and scales(processor):
                raise DataError(
                    "This run scales its data, and rows that are tuples cannot be scaled. Name the columns."
                )
            return rows
        batch = rows if processor is None else processor.batch(rows)
        if self._n_step > 1 and "value_gamma" in batch and batch["reward"].ndim == 1:
            # DI-engine wants a reward for each step, and discounts and adds them: the sum, then zeros.
            batch["reward"] = torch.nn.functional.pad(batch["reward"][:, None], (0, self._n_step - 1))
        return builder_of(self._algorithm).served(self._policy_cfg, batch)


def request_of(cfg: Config) -> Request:
    action_count = lookup(cfg, "policy.model.action_shape")
    return Request(settings_of(cfg), BatchBuilder(cfg).wanted, batch_size_of(cfg), seed_of(cfg), action_count)


class Loader:
    """Turns a source's chunks into a policy's batches. A chunk is scaled as a whole, and then cut up."""

    def __init__(self, cfg: Config, source: Source) -> None:
        self.source = source
        self._build = BatchBuilder(cfg)
        self._batches: Iterator[Any] | None = None
        if source.dataset is not None:
            source.scaling.fit_dataset(source.dataset)

    def next(self) -> Any:
        if self._batches is None:
            self.source.fit()
            self._batches = chain.from_iterable(map(self._next_chunk, repeat(self.source)))
        batch = next(self._batches)
        self.source.advance()
        return batch

    def _next_chunk(self, source: Source) -> Iterable[Any]:
        chunk = self._build(source.read(), None if source.is_verbatim else source.scaling.remaining)
        if source.batches_per_chunk == 1:
            return [treetensor(chunk) if isinstance(chunk, dict) else chunk]
        batches = _split(chunk, source.batches_per_chunk)
        if not isinstance(chunk, dict):
            return batches
        return treetensors(batches, nested=any(isinstance(values, dict) for values in chunk.values()))

    def close(self) -> None:
        self._batches = None
        self.source.close()


def _split(chunk: Any, count: int) -> Iterable[Any]:
    """The batches of a chunk. They share no element, so a policy may change one in place.

    They are made one at a time, and by builtins alone: this is most of what a batch costs beyond its gather.
    """
    if isinstance(chunk, Mapping):
        return map(dict, map(zip, repeat(list(chunk)), _split(tuple(chunk.values()), count)))
    if isinstance(chunk, tuple | list):
        parts = zip(*(_split(part, count) for part in chunk), strict=True)
        return parts if isinstance(chunk, tuple) else map(list, parts)
    # Unlike plain views these have version counters of their own: a change to one is not blamed on its neighbours.
    if chunk.is_cpu:  # through numpy it takes a third of the time
        return map(torch.from_numpy, chunk.numpy().reshape(count, -1, *chunk.shape[1:]))
    return torch.unsafe_split(chunk, len(chunk) // count)
