"""Traces a policy, writes the file, and keeps it only if it acts as the policy does."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ding_ext.acting.actor import Actor
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.atomic import atomically
from ding_ext.errors import RunError, describe
from ding_ext.export import program
from ding_ext.tree import leaves, map_tree

#: torch 2.6 writes no ONNX of ours, and no program of BCQ.
_OLDEST_TORCH = "2.8"
#: A near tie between two actions may fall the other way in a row or two.
_LEAST_AGREEMENT = 0.9


def export(actor: Actor, target: Path, with_details: bool = False) -> dict[str, Any]:
    """Return the description of its inputs and outputs. An ONNX file that is used by name always gets the details."""
    is_by_name = target.suffix == ".onnx" and program.takes_columns(actor)
    if not (with_details or is_by_name) or not _is_traceable(actor):
        return _export(actor, target, [])
    details = program.details_of(actor)
    if details[1:]:
        with contextlib.suppress(RunError):  # a critic of the user's own may be beyond tracing
            return _export(actor, target, details)
    return _export(actor, target, details[:1])


def _is_traceable(actor: Actor) -> bool:
    adapter = adapter_of(actor.algorithm)
    return bool((adapter.acts_as_declared or adapter.window) and actor.processor.obs_shapes)


def _export(actor: Actor, target: Path, details: list[str]) -> dict[str, Any]:
    adapter, onnx = adapter_of(actor.algorithm), target.suffix == ".onnx"
    refusal = f"{adapter.name} cannot be exported:"
    if not adapter.acts_as_declared and not adapter.window:
        raise RunError(f"{refusal} its own _forward_eval takes observations one by one, which fixes the batch size.")
    if not actor.processor.obs_shapes:
        raise RunError(f"{refusal} it was trained on a dataset whose observations' shapes were not recorded.")
    description = program.describe(actor, onnx, details)
    steps = max(adapter.window, actor.processor.history + 1, 1 if adapter.memory is None else 3)
    with atomically(target) as draft:
        try:
            with _quietly():
                run = (_write_onnx if onnx else _write_program)(actor, draft, description)
            examples = program.example(actor, 1, steps, details), program.example(actor, 37, (steps + 1) // 2, details)
            results = [(run(*inputs), wanted) for inputs, wanted in examples]
        except OSError:
            raise
        except Exception as error:
            cause = describe(error.__cause__ or error).partition("\n")[0]
            if torch.__version__ < _OLDEST_TORCH:
                cause = f"Some exports need a newer one: pip install 'torch>={_OLDEST_TORCH},<2.13'"
            raise RunError(f"{refusal} torch cannot trace its model. {cause}") from error
        if not all(_agree(actor, found, wanted) for found, wanted in results):
            raise RunError(f"{refusal} the traced model acts differently, so its Python does more than torch can see.")
    return description


def _agree(actor: Actor, found: list[np.ndarray], wanted: list[np.ndarray]) -> bool:
    further = zip(found[1:], wanted[1:], strict=True)
    return _same_actions(actor, found[0], wanted[0]) and all(_close(first, second) for first, second in further)


def _close(found: np.ndarray, wanted: np.ndarray) -> bool:
    """Values are in the log's unit, so the tolerance goes by the largest."""
    largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-6))
    close = np.isclose(found, wanted, 1e-3, 1e-3 * largest) if found.shape == wanted.shape else np.zeros(1)
    return bool(close.reshape(len(close), -1).all(1).mean() >= _LEAST_AGREEMENT)


def _same_actions(actor: Actor, found: np.ndarray, wanted: np.ndarray) -> bool:
    if found.shape != wanted.shape:
        return False
    same = found == wanted
    if found.dtype.kind == "f":  # in the policy's units, so that the log's unit does not matter
        found = np.where(np.isclose(found, wanted, rtol=1e-6, atol=0), wanted, found)
        first, second = (actor.processor.actions.encode(torch.tensor(each)).numpy() for each in (found, wanted))
        same = np.isclose(first, second, rtol=1e-3, atol=1e-3)
    return bool(same.reshape(len(found), -1).all(1).mean() >= _LEAST_AGREEMENT)


def _traced(actor: Actor, description: dict[str, Any], raises: bool) -> torch.export.ExportedProgram:
    # The actor acts first, so whatever a model builds on its first call is no part of the trace.
    inputs, batch = program.example(actor, 3, 1)[0], torch.export.Dim("batch")
    obs, *further = map_tree(lambda _: {0: batch}, inputs)
    shapes = (obs, tuple(further)) if further else (obs,)
    module = (
        program.Program(actor, raises, [name for name in program.DETAILS if name in description])
        .eval()
        .requires_grad_(False)
    )
    return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)


def _write_program(actor: Actor, path: Path, description: dict[str, Any]) -> Callable[..., list[np.ndarray]]:
    content = io.BytesIO()  # torch's own writer aborts the process when a write fails
    torch.export.save(
        _traced(actor, description, raises=True), content, extra_files={"ding_ext.json": json.dumps(description)}
    )
    path.write_bytes(content.getbuffer())
    module = torch.export.load(path).module()
    return lambda *inputs: [each.detach().numpy() for each in leaves(module(*inputs)).values()]


def _write_onnx(actor: Actor, path: Path, description: dict[str, Any]) -> Callable[..., list[np.ndarray]]:
    from ding_ext.export import onnx_graph  # an extra

    onnx_graph.write(_traced(actor, description, raises=False), actor, path, description)
    return onnx_graph.runner(actor, path, description)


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
