"""`ding-ext export`."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ding_ext.atomic import require_new
from ding_ext.cli.console import import_di_engine, print_lines
from ding_ext.errors import SettingError
from ding_ext.run.layout import described
from ding_ext.spec.labels import are_texts


def export(run: Path, target: Path, checkpoint: str, module: str | None, details: bool) -> None:
    if target.suffix not in (".onnx", ".pt2"):
        raise SettingError(f"Name a .onnx file, or a .pt2 file for torch.export, not {target.name}.")
    if target.suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise SettingError("Exporting to ONNX needs more packages: pip install 'ding-ext[onnx]'")
    if not run.is_file():
        described(run)
    require_new(target)
    # onnxruntime checks the file. Left alone, it stores a device id in the user's cache and reports to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import_di_engine()
    from ding_ext.export.program import DETAILS
    from ding_ext.export.write import export
    from ding_ext.run.trained import load_policy

    description = export(load_policy(run, checkpoint, module=module).actor, target.absolute(), details)
    lines = [f"Wrote {target}. It takes:"]
    width = max(len(each["name"]) for each in description["inputs"])
    for each in description["inputs"]:
        known = each.get("categories") or each.get("actions") or each.get("labels")
        known = known or [column["name"] for column in each.get("columns", [])]
        unit = "NaN for a gap" if each.get("may_be_nan") else each.get("unit", "")
        note = ", ".join(map(str, known)) if len(known) > 1 else unit
        shape = ", ".join(map(str, ["batch", *each["shape"]]))
        lines.append(f"  {each['name']:<{width}}  {each['type']} ({shape})  {note[:200]}".rstrip())
    if any(each["name"] == "length" and each["type"] == "int64" for each in description["inputs"]):
        lines.append("These are an episode's last steps, oldest first, of which the first `length` count.")
    if description["inputs"][-1]["name"].startswith("past_length"):
        lines.append("Past steps come oldest first. The last past_length of them count: 0 at an episode's start.")
    if history := description.get("history"):
        scale, shift = history["reward_scale"], history["reward_shift"]
        earned = "each reward" if (scale, shift) == (1, 0) else f"each reward * {scale:.6g} + {shift:.6g}"
        lines.append(f"Start return_to_go at {history['target_return']:.6g}, and take {earned} off it.")
    for column in description["inputs"][0].get("columns", []):
        if any(isinstance(label, str) for label in column.get("categories", [])):
            lines.append(f"{column['name']} goes in as an index into: {', '.join(column['categories'])[:200]}.")
    if "next_state" in description:
        lines.append("Start the state at the description's `initial`, and pass each next_state back in.")
    further = ", ".join(description[name]["name"] for name in DETAILS if name in description)
    last = [f"Its last outputs are: {further}."] if further else []
    print_lines([*lines, *_output_lines(description["output"]), *last])


def _output_lines(output: dict[str, Any]) -> Iterator[str]:
    if "parts" in output:
        yield f"It has an output for each part of the action: {', '.join(each['name'] for each in output['parts'])}."
    elif "columns" in output:
        yield f"It gives the action's parts side by side: {', '.join(each['name'] for each in output['columns'])}."
        for each in output["columns"]:
            if are_texts(each.get("labels", ())):
                yield f"{each['name']} is an index into: {', '.join(each['labels'])[:200]}."
    elif labels := output.get("labels"):
        yield f"It gives an index into: {', '.join(labels)}."
    else:
        yield "It gives actions as the log has them."
