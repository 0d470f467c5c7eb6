"""An export's inputs and output: their description, and for ONNX a table's columns by name and labels as text."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK
from ding_ext.spec.labels import UNSEEN
from ding_ext.spec.features import Feature
from ding_ext.spec.spec import Spec


def by_name(spec: Spec) -> bool:
    """A table of plain numbers keeps its one input, `obs`."""
    return spec.table and (spec.has_text_or_gaps or spec.action.is_text or spec.precise)


def described(processor: Processor, actions: int, onnx: bool, columns: bool) -> dict[str, Any]:
    """Shapes leave out the batch's axis."""
    spec, number = processor.spec, "float64" if processor.spec.precise else "float32"
    inputs = [{"name": name, "type": number, "shape": shape} for name, shape in processor.obs_shapes.items()]
    if onnx and columns:
        inputs = [{**_feature(each), "type": "string" if each.is_text else number} for each in spec.features]
    elif spec.table:
        inputs[0]["columns"] = list(map(_feature, spec.features))
    labels = list(spec.action.choices or range(actions))
    if processor.spec.has_mask_column:
        inputs.append({"name": MASK, "type": "bool", "shape": [len(labels)], "actions": labels})
    is_index = spec.action.is_text and not onnx
    kind = "string" if spec.action.is_text and onnx else "int64" if processor.actions.discrete else "float32"
    output = {"name": "action", "type": kind, **({"labels" if is_index else "actions": labels} if labels else {})}
    return {"version": 1, "inputs": inputs, "output": output}


def _feature(feature: Feature) -> dict[str, Any]:
    known = {"categories": list(feature.categories)} if feature.categories else {"may_be_nan": feature.gaps}
    return {"name": feature.name, "shape": list(feature.shape), **known}


def finish_onnx(path: Path, processor: Processor, description: dict[str, Any], columns: bool) -> None:
    """Add what torch cannot trace, as it has no text."""
    import onnx
    from onnx import TensorProto, helper

    model, spec = onnx.load(path), processor.spec
    if columns:
        model = _with_columns(model, processor)
    if spec.action.is_text:
        graph, (index,) = model.graph, model.graph.output
        for node in graph.node:
            node.output[:] = ["policy/index" if name == index.name else name for name in node.output]
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(spec.action.choices, object), "policy/labels"))
        graph.node.append(helper.make_node("Gather", ["policy/labels", "policy/index"], ["action"]))
        index.CopyFrom(helper.make_tensor_value_info("action", TensorProto.STRING, ["batch"]))
    helper.set_model_props(model, {"ding_ext": json.dumps(description, ensure_ascii=False)})
    onnx.save(model, path)


def _with_columns(model: Any, processor: Processor) -> Any:
    import onnx
    from onnx import TensorProto, helper

    spec, model = processor.spec, onnx.compose.add_prefix(model, "policy/")
    graph, number = model.graph, TensorProto.DOUBLE if spec.precise else TensorProto.FLOAT
    inputs, nodes, parts = [], [], []

    def reshape(values: str, shape: list[int], into: str) -> None:
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1, *shape], np.int64), f"{into}/shape"))
        nodes.append(helper.make_node("Reshape", [values, f"{into}/shape"], [into]))

    for place, feature in enumerate(spec.features):
        values, own = feature.name, f"columns/{place}"
        kind = TensorProto.STRING if feature.is_text else number
        inputs.append(helper.make_tensor_value_info(feature.name, kind, ["batch", *feature.shape]))
        if feature.is_text:
            cases = (str.lower, str.upper, str.title, str.capitalize, str)
            codes = {case(label): code for case in cases for code, label in enumerate(feature.categories)}
            known: Any = dict(keys_strings=list(codes), values_int64s=list(codes.values()), default_int64=UNSEEN)
            nodes.append(helper.make_node("LabelEncoder", [values], [f"{own}/code"], domain="ai.onnx.ml", **known))
            nodes.append(helper.make_node("Cast", [f"{own}/code"], [values := f"{own}/number"], to=number))
        reshape(values, [feature.size], own)
        parts.append(own)
    nodes.append(helper.make_node("Concat", parts, ["columns/all"], axis=1))
    reshape("columns/all", processor.obs_shapes["obs"], "policy/obs")
    for other in graph.input[1:]:  # the mask or the noise
        name, tensor = other.name.removeprefix("policy/"), other.type.tensor_type
        inputs.append(helper.make_tensor_value_info(name, tensor.elem_type, ["batch", tensor.shape.dim[1].dim_value]))
        nodes.append(helper.make_node("Identity", [name], [other.name]))
    nodes += [*graph.node, helper.make_node("Identity", ["policy/action"], ["action"])]
    graph.output[0].name = "action"
    for field, content in ((graph.input, inputs), (graph.node, nodes)):
        copies = [type(each).FromString(each.SerializeToString()) for each in content]
        del field[:]
        field.extend(copies)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return model
