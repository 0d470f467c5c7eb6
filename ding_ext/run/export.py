"""The greedy policy with its scaling, as a program that needs neither DI-engine nor us."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ding_ext.algorithms.acting import acts_as_declared, acts_on_history, stacked
from ding_ext.atomic import atomically
from ding_ext.data.dataset.scaling import Scaler
from ding_ext.data.tree import Tree, leaves, map_tree
from ding_ext.errors import RunError, describe
from ding_ext.evaluation.agent import Agent

_CHECKED_SIZES = (1, 37)


class _Greedy(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._algorithm, self._scaler = agent._algorithm, agent._scaler
        self.model = agent._algorithm.model

    def forward(self, obs: Tree) -> torch.Tensor:
        actions = self._algorithm.act(self._scaler.observations(map_tree(torch.clone, obs)))
        return self._scaler.to_env(stacked(actions))


def export(agent: Agent, target: Path) -> dict[str, list[int]]:
    """Return the shape of one row of each input. The file is run, and kept only if it acts as the agent does."""
    algorithm, scaler = agent._algorithm, agent._scaler
    refusal = f"{algorithm._name} cannot be exported:"
    if acts_on_history(algorithm):
        raise RunError(f"{refusal} it acts on a history of steps and rewards, not on one observation.")
    if not acts_as_declared(algorithm):
        raise RunError(f"{refusal} its own _forward_eval takes observations one by one, which fixes the batch size.")
    if not scaler.obs_shapes:
        raise RunError(f"{refusal} it was trained on a dataset whose observations' shapes were not recorded.")
    with atomically(target) as draft:
        try:
            with _quietly():
                run = (_write_onnx if target.suffix == ".onnx" else _write_program)(_traced(agent), draft, scaler)
            results = [(run(obs), agent.predict(obs)) for obs in (_example(scaler, size) for size in _CHECKED_SIZES)]
        except OSError:
            raise
        except Exception as error:
            cause = describe(error.__cause__ or error).partition("\n")[0]
            raise RunError(f"{refusal} torch cannot trace its model. {cause}") from error
        for found, wanted in results:
            # A near tie between two actions may fall the other way in one row.
            same = found.shape == wanted.shape and np.isclose(found, wanted, 1e-3, 1e-3).reshape(len(found), -1).all(1)
            if np.mean(same) < 0.9:
                raise RunError(
                    f"{refusal} the traced model acts differently, so its Python does more than torch can see."
                )
    return scaler.obs_shapes


def _traced(agent: Agent) -> torch.export.ExportedProgram:
    obs, batch = _example(agent._scaler, 3), torch.export.Dim("batch")
    agent.predict(obs)  # whatever a model builds on its first call is then no part of the trace
    shapes = (map_tree(lambda _: {0: batch}, obs),)
    return torch.export.export(_Greedy(agent).eval().requires_grad_(False), (obs,), dynamic_shapes=shapes, strict=False)


def _write_program(program: torch.export.ExportedProgram, path: Path, _: Scaler) -> Callable[[Tree], np.ndarray]:
    torch.export.save(program, path)
    module = torch.export.load(path).module()
    return lambda obs: module(obs).detach().numpy()


def _write_onnx(program: torch.export.ExportedProgram, path: Path, scaler: Scaler) -> Callable[[Tree], np.ndarray]:
    import onnxruntime

    names = list(leaves(_example(scaler, 1), "obs"))
    torch.onnx.export(program, (), path, input_names=names, output_names=["action"], dynamo=True, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda obs: session.run(None, {name: values.numpy() for name, values in leaves(obs, "obs").items()})[0]


def _example(scaler: Scaler, size: int) -> Tree:
    """Observations like the log's, nested as its were."""
    generator, nested = torch.Generator().manual_seed(size), dict[str, Any]()
    for name, shape in scaler.obs_shapes.items():
        offset, std = scaler.obs_scales.get(name, (0, 1))
        values = torch.randn(size, *shape, generator=generator) * std + offset
        *path, last = name.split("/")
        place = nested
        for part in path:
            place = place.setdefault(part, {})
        place[last] = torch.ones_like(values) if name.endswith("mask") else values
    return _with_tuples(nested["obs"])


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
