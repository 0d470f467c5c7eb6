"""Random observations like a policy's log's, to trace the policy on and to check the trace."""

from typing import Any

import numpy as np
import torch

from ding_ext.acting.actor import Actor
from ding_ext.spec.inputs import Observation
from ding_ext.tree import Tree


def example_observation(actor: Actor, rows: int, random: np.random.Generator) -> Observation:
    """They are nested as the log's were."""
    processor, nested = actor.processor, dict[str, Any]()
    for name, shape in processor.obs_shapes.items():
        values = random.normal(size=(rows, *shape))
        if (scale := processor.obs_scales.get(name)) is not None:
            values = values * scale.std.nan_to_num(posinf=0).numpy() + scale.offset.numpy()
        for feature, view in processor.spec.values_of(name, values):
            view[...] = feature.examples(view, random)
        *path, last = name.split("/")
        place = nested
        for part in path:
            place = place.setdefault(part, {})
        values = _flags(values.shape, random) if name.endswith("mask") else values
        place[last] = torch.tensor(values, dtype=torch.float64 if processor.spec.precise else torch.float32)
    obs = _with_tuples(nested["obs"])
    mask = (
        torch.tensor(_flags((rows, len(actor.labels)), random))
        if processor.spec.has_mask_column
        else processor.mask_in(obs)
    )
    return Observation(obs, mask, (processor.frames,) if processor.frames > 1 else ())


def _flags(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """At random, with at least one in each row."""
    noise = random.random(shape)
    return (noise > 0.5) | (noise == noise.max(-1, keepdims=True))


def _with_tuples(tree: Tree) -> Tree:
    if not isinstance(tree, dict):
        return tree
    children = {key: _with_tuples(child) for key, child in tree.items()}
    return tuple(children.values()) if list(tree) == [str(index) for index in range(len(tree))] else children
