"""The greedy policy with its scaling, as a program that needs neither DI-engine nor us."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ding_ext.acting.agent import Agent
from ding_ext.algorithms.acting import acts_as_declared, acts_on_history, masked_values, stacked
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.atomic import atomically
from ding_ext.spec.labels import places_in
from ding_ext.errors import RunError, describe
from ding_ext.run import export_history
from ding_ext.run.export_inputs import by_name, described, finish_onnx
from ding_ext.training.parts import find
from ding_ext.tree import Tree, leaves, map_tree

_CHECKED_SIZES = (1, 37)
#: torch 2.6 writes no ONNX of ours, and no program of BCQ.
_OLDEST_TORCH = "2.8"
Run = Callable[..., np.ndarray]


class _Greedy(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._algorithm, self._processor = agent._algorithm, agent._processor
        self.model = agent._algorithm.model

    def forward(self, obs: Tree, action_mask: torch.Tensor | None = None) -> torch.Tensor:
        mask = self._processor.mask_in(obs) if action_mask is None else action_mask
        seen = self._processor(map_tree(torch.clone, obs))
        values = None if mask is None else masked_values(self._algorithm, seen, mask)
        return self._processor.actions.decode(stacked(self._algorithm.act(seen)) if values is None else values.argmax(1))


class _FromNoise(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._algorithm, self._processor = agent._algorithm, agent._processor
        self.networks = nn.ModuleList(find(agent._algorithm.policy, nn.Module).values())

    def forward(self, obs: Tree, noise: torch.Tensor) -> torch.Tensor:
        seen = self._processor(map_tree(torch.clone, obs))
        return self._processor.actions.decode(adapter_of(self._algorithm).act_with_noise(seen, noise))


def export(agent: Agent, target: Path) -> dict[str, Any]:
    """Return the description of its inputs and output. The file is run, and kept only if it acts as the agent does."""
    algorithm, processor = agent._algorithm, agent._processor
    refusal = f"{adapter_of(algorithm).name} cannot be exported:"
    if not acts_as_declared(algorithm) and not acts_on_history(algorithm):
        raise RunError(f"{refusal} its own _forward_eval takes observations one by one, which fixes the batch size.")
    if not processor.obs_shapes:
        raise RunError(f"{refusal} it was trained on a dataset whose observations' shapes were not recorded.")
    onnx = target.suffix == ".onnx"
    description = described(processor, len(agent.actions), onnx, _takes_columns(agent))
    description = export_history.with_steps(description, agent) if acts_on_history(algorithm) else description
    if adapter_of(algorithm).noise_size:
        description["inputs"].append({"name": "noise", "type": "float32", "shape": [adapter_of(algorithm).noise_size]})
    if processor.actions.chunk:
        description["output"].update(
            shape=[processor.actions.chunk, *(processor.actions.shape or [])], chunk_steps=agent.chunk_steps
        )
    with atomically(target) as draft:
        try:
            with _quietly():
                run = (_write_onnx if onnx else _write_program)(_traced(agent), draft, agent, description)
            results = [(run(*inputs), wanted) for inputs, wanted in (_example(agent, n) for n in _CHECKED_SIZES)]
        except OSError:
            raise
        except Exception as error:
            cause = describe(error.__cause__ or error).partition("\n")[0]
            if torch.__version__ < _OLDEST_TORCH:
                cause = f"Some exports need a newer one: pip install 'torch>={_OLDEST_TORCH},<2.13'"
            raise RunError(f"{refusal} torch cannot trace its model. {cause}") from error
        for found, wanted in results:
            # A near tie between two actions may fall the other way in one row.
            close = np.equal if processor.actions.discrete else partial(np.isclose, rtol=1e-3, atol=1e-3)
            same = found.shape == wanted.shape and close(found, wanted).reshape(len(found), -1).all(1)
            if np.mean(same) < 0.9:
                raise RunError(
                    f"{refusal} the traced model acts differently, so its Python does more than torch can see."
                )
    return description


def _takes_columns(agent: Agent) -> bool:
    """Whether an ONNX file has an input for each of a table's columns."""
    return by_name(agent._processor.spec) and agent._processor.frames == 1 and not acts_on_history(agent._algorithm)


def _example(agent: Agent, size: int) -> tuple[tuple[Tree, ...], np.ndarray]:
    """Return inputs, and the agent's actions for them."""
    if acts_on_history(agent._algorithm):
        return export_history.example(agent, lambda seed: _inputs(agent, size, seed))
    obs, *mask = inputs = _inputs(agent, size, size)
    seen = agent._processor(map_tree(torch.clone, obs))
    if adapter_of(agent._algorithm).noise_size:
        noise = torch.randn(
            size, adapter_of(agent._algorithm).noise_size, generator=torch.Generator().manual_seed(size)
        )
        return (obs, noise), agent._processor.actions.decode(agent._actor.from_noise(seen, noise)).numpy()
    actions = agent._actor(seen, None, mask[0] if mask else agent._processor.mask_in(obs))
    return inputs, agent._processor.actions.decode(actions).numpy()


def _traced(agent: Agent) -> torch.export.ExportedProgram:
    # The agent acts first, so whatever a model builds on its first call is no part of the trace.
    (inputs, _), batch = _example(agent, 3), torch.export.Dim("batch")
    single = _FromNoise if adapter_of(agent._algorithm).noise_size else _Greedy
    module = (export_history.AfterSteps if acts_on_history(agent._algorithm) else single)(agent)
    shapes = map_tree(lambda _: {0: batch}, inputs)
    return torch.export.export(module.eval().requires_grad_(False), inputs, dynamic_shapes=shapes, strict=False)


def _write_program(program: torch.export.ExportedProgram, path: Path, _: Agent, description: dict[str, Any]) -> Run:
    content = io.BytesIO()  # torch's own writer aborts the process when a write fails
    torch.export.save(program, content, extra_files={"ding_ext.json": json.dumps(description)})
    path.write_bytes(content.getbuffer())
    module = torch.export.load(path).module()
    return lambda *inputs: module(*inputs).detach().numpy()


def _write_onnx(program: torch.export.ExportedProgram, path: Path, agent: Agent, description: dict[str, Any]) -> Run:
    import onnxruntime

    processor, spec = agent._processor, agent._processor.spec
    names = [each["name"] for each in description["inputs"]]
    if _takes_columns(agent):
        names = [*processor.obs_shapes, *names[len(spec.features) :]]
    torch.onnx.export(program, (), path, input_names=names, output_names=["action"], dynamo=True, external_data=False)
    finish_onnx(path, processor, description, _takes_columns(agent))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs: Tree) -> np.ndarray:
        feed = dict(zip(names, (each.numpy() for each in leaves(inputs).values()), strict=True))
        for feature, span in spec.spans() if _takes_columns(agent) else ():
            values = inputs[0].reshape(len(inputs[0]), -1)[:, span].reshape(-1, *feature.shape).numpy()
            feed[feature.name] = np.array(feature.categories, object)[values.astype(int)] if feature.is_text else values
        actions = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})[0]
        return places_in(spec.action.choices, actions) if spec.action.is_text else actions

    return run


def _inputs(agent: Agent, size: int, seed: int) -> tuple[Tree, ...]:
    """Observations like the log's, nested as its were; and a mask, if it has a column of them."""
    processor, generator, nested = agent._processor, torch.Generator().manual_seed(seed), dict[str, Any]()
    spec = processor.spec
    for name, shape in processor.obs_shapes.items():
        offset, std = processor.obs_scales.get(name, (torch.zeros(()), torch.ones(())))
        values = torch.randn(size, *shape, generator=generator) * std.nan_to_num(posinf=0) + offset
        values = values.double() if spec.precise else values.float()
        for feature, span in spec.spans():
            if (feature.categories or feature.gaps) and (spec.table or feature.name == name):
                cells = values[..., span.start] if len(spec.features) > 1 and spec.table else values
                codes = torch.tensor(feature.codes or [float(cells.mean()), math.nan])
                cells.copy_(codes[torch.randint(len(codes), cells.shape, generator=generator)])
        *path, last = name.split("/")
        place = nested
        for part in path:
            place = place.setdefault(part, {})
        place[last] = _flags(values.shape, generator).float() if name.endswith("mask") else values
    mask = [_flags((size, len(agent.actions)), generator)] if processor.spec.has_mask_column else []
    return _with_tuples(nested["obs"]), *mask


def _flags(shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """At random, with at least one in each row."""
    noise = torch.rand(*shape, generator=generator)
    return (noise > 0.5) | (noise == noise.amax(-1, keepdim=True))


def _with_tuples(tree: Tree) -> Tree:
    if not isinstance(tree, dict):
        return tree
    children = {key: _with_tuples(child) for key, child in tree.items()}
    return tuple(children.values()) if list(tree) == [str(index) for index in range(len(tree))] else children


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters report every stage, on every channel."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
