"""How far a pipeline has come, as a checkpoint holds it."""

import ast
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from ding_ext.algorithms.base import Algorithm
from ding_ext.errors import RunError
from ding_ext.middleware.pipeline import Pipeline
from ding_ext.middleware.stage import Stage
from ding_ext.modules import within_module
from ding_ext.protocols import Context
from ding_ext.run.checkpoint import modules_in, restore_all
from ding_ext.settings import Processing, Reading
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import from_json
from ding_ext.training.randomness import global_state, set_global_state
from ding_ext.training.state import plain

_COUNTERS = ("train_iter", "train_epoch", "trained_env_step", "last_eval_iter", "last_eval_value")
#: What a resumed run must share with its checkpoint. The rest, such as the batch size or a cadence, may change.
_BINDING: tuple[str, ...] = ("training_data.", "seed", "policy.")
_BINDING += tuple(f"offline.{name}" for name in (*Reading.model_fields, *Processing.model_fields))
_FREE = (
    *("policy.batch_size", "policy.import_names", "policy.model.import_names"),
    *("policy.learn.batch_size", "policy.learn.train_epoch", "policy.learn.resume_training"),
)


def progress_of(
    pipeline: Pipeline, ctx: Context, algorithms: Mapping[str, Algorithm], fingerprint: dict[str, str]
) -> dict[str, Any]:
    """Every learner calls this, as it gathers from all."""
    own = {
        "random": global_state(_device(algorithms)),
        "middleware": {name: stage.saved_state() for name, stage in _named(pipeline).items()},
    }
    return {
        "total_step": ctx.total_step,
        "counters": {name: plain(getattr(ctx, name)) for name in _COUNTERS},
        "fingerprint": fingerprint,
        "learners": pipeline.learners.from_all(own),
    }


def resume(
    pipeline: Pipeline,
    ctx: Context,
    algorithms: Mapping[str, Algorithm],
    saved: dict[str, Any],
    fingerprint: dict[str, str],
) -> None:
    progress = saved["progress"]
    _require_unchanged(progress["fingerprint"], fingerprint)
    restore_all(algorithms, saved)
    for stage in pipeline.stages:  # the weights go on with the scaling that they were trained with
        for module, own in modules_in(saved).items():
            stage.adopt(module, Processor.from_state(own["scaler"]))
    for name, value in progress["counters"].items():
        setattr(ctx, name, value)
    pipeline.resume_at(ctx, progress["total_step"] + 1)
    known = pipeline.learners.rank < len(progress["learners"])
    own = progress["learners"][pipeline.learners.rank if known else 0]
    if known:
        set_global_state(own["random"], _device(algorithms))
    for name, stage in _named(pipeline).items():
        if name in own["middleware"]:
            stage.restore_state(own["middleware"][name])


def _require_unchanged(saved: Mapping[str, str], fingerprint: Mapping[str, str]) -> None:
    for name, then in saved.items():
        setting, now = within_module(name), fingerprint.get(name, then)
        if now == then or not setting.startswith(_BINDING) or setting in _FREE:
            continue
        if setting != "policy.schema":
            raise RunError(f"Cannot resume with a change in {name}: it was {then}, and is now {now}.")
        texts = ast.literal_eval(now), ast.literal_eval(then)
        if not all(texts) or from_json(texts[0]) != from_json(texts[1]):  # one schema can be written in several ways
            raise RunError("Cannot resume with a change in the training data: its schema differs.")


def _named(pipeline: Pipeline) -> dict[str, Stage]:
    seen: Counter[str] = Counter()
    named = {}
    for stage in pipeline.stages:
        named[f"{stage.kind}.{seen[stage.kind]}"] = stage
        seen[stage.kind] += 1
    return named


def _device(algorithms: Mapping[str, Algorithm]) -> torch.device:
    """A GPU if any policy is on one, as its generator is then part of the state."""
    return max((each.device for each in algorithms.values()), key=lambda device: device.type == "cuda")
