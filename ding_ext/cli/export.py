"""`ding-ext export`."""

import os
from importlib.util import find_spec
from pathlib import Path

from ding_ext.atomic import require_new
from ding_ext.cli.console import import_di_engine, print_lines
from ding_ext.errors import SettingError
from ding_ext.run.layout import described


def export(run: Path, target: Path, checkpoint: str, module: str | None) -> None:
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
    from ding_ext.export.write import export
    from ding_ext.run.trained import load_policy

    description = export(load_policy(run, checkpoint, module=module).actor, target.absolute())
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
    if history := description.get("history"):
        scale, shift = history["reward_scale"], history["reward_shift"]
        earned = "each reward" if (scale, shift) == (1, 0) else f"each reward * {scale:.6g} + {shift:.6g}"
        lines.append(f"Start return_to_go at {history['target_return']:.6g}, and take {earned} off it.")
    for column in description["inputs"][0].get("columns", []):
        if any(isinstance(label, str) for label in column.get("categories", [])):
            lines.append(f"{column['name']} goes in as an index into: {', '.join(column['categories'])[:200]}.")
    if "next_state" in description:
        lines.append("Start the state at the description's `initial`, and pass each next_state back in.")
    labels = description["output"].get("labels")
    lines.append(f"It gives an index into: {', '.join(labels)}." if labels else "It gives actions as the log has them.")
    print_lines(lines)
