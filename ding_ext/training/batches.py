"""From rows as the log has them to the batch that a policy gets, for every kind of source and for evaluation."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.registry import algorithm_class_for
from ding_ext.data.dataset.scaling import Processor
from ding_ext.data.dataset.views import View, ViewSpec
from ding_ext.protocols import Config
from ding_ext.settings import discount_of, lookup, settings_of, whole_number
from ding_ext.spec.spec import from_json
from ding_ext.upload import send


class BatchBuilder:
    """It needs only a config, so that a fetcher serves DI-engine's own trainer too."""

    def __init__(self, cfg: Config) -> None:
        settings, self._policy_cfg = settings_of(cfg), cfg.get("policy") or {}
        self._algorithm = algorithm_class_for(self._policy_cfg)
        spec = builder_of(self._algorithm).batch_spec_for(self._policy_cfg)
        self._n_step = 1 if spec.window else whole_number("policy.nstep", lookup(cfg, "policy.nstep", default=1))
        chunk, image_size = (
            settings.action_chunk,
            settings.image_size if settings.obs_layout == "state_and_images" else None,
        )
        builder_of(self._algorithm).check_chunks(settings, self._n_step, spec)
        gamma = discount_of(cfg) if self._n_step > 1 or chunk else None
        without_next = bool(image_size and spec.columns) and "next_obs" not in spec.columns
        view = View(
            settings.frame_stack, chunk or self._n_step, gamma, spec.window, spec.next_action, bool(chunk), without_next
        )
        schema = from_json(text) if (text := self._policy_cfg.get("schema")) else None
        scale, shift = settings.reward_scale, settings.reward_shift
        if schema is not None:
            scale, shift = scale * schema.reward_scale, shift * schema.reward_scale + schema.reward_shift
        #: What to ask of the source.
        self.wanted = ViewSpec(view, scale, shift, schema, image_size)

    def __call__(self, rows: Any, processor: Processor | None, device: torch.device | None = None) -> Any:
        """Take the rows over. Those of a map-style dataset have no `processor`, and stay in their own units."""
        if device is not None and device.type != "cpu":
            rows = tree_map_only(torch.Tensor, lambda values: send(values, device), rows)
        if not isinstance(rows, dict):
            return rows
        batch = rows if processor is None else processor.batch(rows)
        if self._n_step > 1 and "value_gamma" in batch and batch["reward"].ndim == 1:
            # DI-engine wants a reward for each step, and discounts and adds them: the sum, then zeros.
            batch["reward"] = torch.nn.functional.pad(batch["reward"][:, None], (0, self._n_step - 1))
        return builder_of(self._algorithm).served(self._policy_cfg, batch)
