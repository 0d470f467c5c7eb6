"""Adds to a traced policy what torch has no operators for: a table's columns by name, text, and refusals."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper

from ding_ext.acting.actor import Actor
from ding_ext.export import history
from ding_ext.export.program import REFUSALS, further_descriptions, outputs_in, takes_columns
from ding_ext.export.spellings import pattern_of
from ding_ext.spec import parts
from ding_ext.spec.features import Feature
from ding_ext.spec.labels import UNSEEN, places_in
from ding_ext.tree import Tree, leaves

#: The first that has RegexFullMatch.
_OPSET = 20
#: Keeps our names apart from those of a table's columns.
_INNER = "ding_ext/"
_TYPES = {"float32": TensorProto.FLOAT, "float64": TensorProto.DOUBLE, "int64": TensorProto.INT64}
_TYPES.update(bool=TensorProto.BOOL, string=TensorProto.STRING)


class _Nodes:
    """Collects nodes in order, and names their outputs."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, operator: str, *inputs: str, output: str = "", name: str = "", **attributes: Any) -> str:
        output = output or f"{_INNER}added_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], name or output, **attributes))
        return output

    def constant(self, values: Any, kind: Any = np.int64) -> str:
        return self("Constant", value=onnx.numpy_helper.from_array(np.array(values, kind)))


def write(traced: torch.export.ExportedProgram, actor: Actor, path: Path, description: dict[str, Any]) -> None:
    torch.onnx.export(traced, (), path, dynamo=True, external_data=False, opset_version=_OPSET)
    model, add = onnx.compose.add_prefix(onnx.load(path), _INNER), _Nodes()
    graph, names = model.graph, (each["name"] for each in description["inputs"])
    for columns, inner in zip(_columns(actor), graph.input, strict=True):
        add("Identity", _side_by_side(add, columns, names, inner) if columns else next(names), output=inner.name)
    add.nodes += graph.node
    actions, *refused = (each.name for each in graph.output)
    output, named = description["output"], description["output"].get("parts", [])
    states = outputs_in(description)[len(named) or 1 :]
    for each in states:
        add("Identity", refused.pop(0), output=each["name"])
    for flag, reason in zip(refused, REFUSALS, strict=False):
        actions = _unless(add, flag, reason, actions)
    if actor.processor.spec.action.is_text:
        actions = add("Gather", add.constant(actor.labels, object), actions)
    for place, part in enumerate(named):
        add("Identity", _part(add, actions, place, part), output=part["name"])
    if not named:
        add("Identity", actions, output=output["name"])
    shape = [each.dim_value for each in graph.output[0].type.tensor_type.shape.dim[1:]]
    inputs = [_declared(each, each["shape"]) for each in description["inputs"]]
    outputs = [_declared(part, []) for part in named] or [_declared(output, shape)]
    outputs += [_declared(each, each["shape"]) for each in states]
    graph.CopyFrom(helper.make_graph(add.nodes, "policy", inputs, outputs, graph.initializer))
    helper.set_model_props(model, {"ding_ext": json.dumps(description, ensure_ascii=False)})
    onnx.save(model, path)


def runner(actor: Actor, path: Path, description: dict[str, Any]) -> Callable[..., list[np.ndarray]]:
    """Return the file as a function with the inputs and the outputs of the traced program."""
    session, spec = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), actor.processor.spec

    def run(obs: Tree, *further: torch.Tensor) -> list[np.ndarray]:
        values: list[np.ndarray] = []
        feed = {}
        for columns, given in zip(_columns(actor), (*leaves(obs).values(), *further), strict=True):
            values += _apart(columns, given.numpy()) if columns else [given.numpy()]
        for each, part in zip(description["inputs"], values, strict=True):
            feed[each["name"]] = part.reshape(-1, *each["shape"]).astype(each["type"].replace("string", "object"))
        actions, *states = session.run(None, feed)
        if count := len(description["output"].get("parts", [])):
            cells = np.array([actions, *states[: count - 1]], object).T
            actions, states = parts.stored(spec.action, cells), states[count - 1 :]
        return [places_in(spec.action.choices, actions) if spec.action.is_text else actions, *states]

    return run


def _declared(described: dict[str, Any], shape: list[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(described["name"], _TYPES[described["type"]], ["batch", *shape])


def _columns(actor: Actor) -> list[Sequence[Feature]]:
    """For each input of the traced program, the columns that the file takes in its place; none if it takes that."""
    processor = actor.processor
    obs: list[Sequence[Feature]] = [processor.spec.features if takes_columns(actor) else ()] * len(processor.obs_shapes)
    past = [*obs, history.action_columns(processor), ()] if processor.history else []
    return [*obs, *[()] * len(further_descriptions(actor)), *past]


def _side_by_side(add: _Nodes, features: Sequence[Feature], names: Iterator[str], inner: onnx.ValueInfoProto) -> str:
    """From a table's columns, which are the next `names`, to the values that its log stores."""
    kind, columns = inner.type.tensor_type, []
    for feature, name in zip(features, names, strict=False):
        values = add("Cast", _codes(add, feature, name) if feature.is_text else name, to=kind.elem_type)
        columns.append(add("Reshape", values, add.constant([-1, feature.size])))
    shape = [-1, *(each.dim_value for each in kind.shape.dim[1:])]
    return add("Reshape", add("Concat", *columns, axis=1), add.constant(shape))


def _apart(features: Sequence[Feature], values: np.ndarray) -> list[np.ndarray]:
    """The other way: the cells of each column, one row or step after another."""
    flat = values.reshape(-1, sum(each.size for each in features))
    columns = np.split(flat, np.cumsum([each.size for each in features[:-1]], dtype=int), 1)
    return [each.cells_of(part) if each.is_text else part for each, part in zip(features, columns, strict=True)]


def _part(add: _Nodes, actions: str, place: int, described: dict[str, Any]) -> str:
    """One column of actions as a log stores them, in its own type."""
    values = add("Gather", actions, add.constant(place), axis=1)
    if described["type"] != "string":
        return add("Cast", values, to=_TYPES[described["type"]])
    return add("Gather", add.constant(described["labels"], object), add("Cast", values, to=TensorProto.INT64))


def _codes(add: _Nodes, feature: Feature, name: str) -> str:
    """The index of each text among the categories, in any spelling that `predict` takes for them."""
    codes = add.constant(UNSEEN)
    for code, label in enumerate(feature.categories):
        codes = add("Where", add("RegexFullMatch", name, pattern=pattern_of(label)), add.constant(code), codes)
    return codes


def _unless(add: _Nodes, flag: str, reason: str, actions: str) -> str:
    """ONNX has no assertion. An index out of range fails in its place, and the error names the node."""
    zero = add("Gather", add.constant([0]), add("Cast", flag, to=TensorProto.INT64), name=reason)
    return add("Reshape", actions, add("Add", add("Shape", actions), zero))
