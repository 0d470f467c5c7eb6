"""Columns that a table holds in another form: the fields of nested cells, and the names of Hive's folders."""

import json
import re
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from ding_ext.cells import spelling
from ding_ext.cells.arrays import array_of, plain
from ding_ext.data.formats.readers.base import Options
from ding_ext.data.formats.readers.names import USUAL, all_mapped, lacking, plan_for
from ding_ext.data.formats.readers.plan import Plan
from ding_ext.errors import DataError
from ding_ext.limits import SPARSE_KEYS, check_depth
from ding_ext.spec.labels import tidy

Columns = MutableMapping[str, pa.Array]


def partition_of(name: str) -> dict[str, str]:
    """The folders such as `site=north` in a file's path."""
    pairs = (unquote(folder).partition("=") for folder in name.split("/")[:-1])
    return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, equals, value in pairs if key and equals}


def plan_for_block(names: Sequence[str], columns: Columns, rows: int, options: Options, sparse: bool = False) -> Plan:
    """Add to `columns` the fields and folders that have a role. If keys are `sparse`, a feature may be absent."""
    found, added = options.findings, {}
    missing = lacking([*all_mapped(options.columns), *options.limited], names)
    for key, value in found.partition.items():
        role = next((role for role in ("episode", "step", "action") if tidy(key) in USUAL[role]), "")
        is_free = role and role not in options.columns and len(lacking(USUAL[role], names)) == len(USUAL[role])
        if is_free or tidy(key) in map(tidy, missing):
            added[key] = pa.repeat(value, rows)
    features = all_mapped({"obs": options.columns.get("obs", [])})
    for path in lacking(missing, added):
        dotted = re.sub(r"\[(\d+)\]", r".\1", path)
        field = next((_field(columns[name], dotted[len(name) + 1 :]) for name in names if _is_in(dotted, name)), None)
        if field is not None or (path in features and (sparse or any(_is_in(dotted, name) for name in names))):
            added[path] = pa.nulls(rows) if field is None else field
    columns.update(added)
    plan = plan_for([*names, *added], options)
    if isinstance(following := plan.sources.get("next_obs"), str) and added.keys() >= set(plan.names("obs")) != set():
        # The features are fields of one column, so the next observation is the same fields of another.
        fields = {f"{following}.{name.partition('.')[2]}": name.partition(".")[2] for name in plan.names("obs")}
        for name, path in fields.items():
            columns[name] = field if (field := _field(columns[following], path)) is not None else pa.nulls(rows)
        plan = replace(plan, sources={**plan.sources, "next_obs": list(fields)})
    holders = [name for name in names if any(_is_in(path, name) for path in added)]
    for name in holders:
        found.others.pop(name, None)
    return replace(plan, further=[name for name in plan.further if name not in (*added, *holders)]) if added else plan


def _is_in(path: str, name: str) -> bool:
    return path.lower().startswith(f"{name.lower()}.")


def _field(array: pa.Array, path: str) -> pa.Array | None:
    """A list of one element stands for that element."""
    if not path:
        return array
    array = _decoded(array)
    if pa.types.is_struct(array.type):
        parts = zip(array.type, array.flatten(), strict=True)
        found = (_field(part, path[len(each.name) + 1 :]) for each, part in parts if _is_in(f"{path}.", each.name))
        return next((each for each in found if each is not None), None)
    if not hasattr(array.type, "value_type"):
        return None
    first, _, rest = path.partition(".")
    if first.isdecimal():
        return _field(_element(array, int(first)), rest)
    return _field(_element(array, 0), path) if pc.max(pc.list_value_length(array)).as_py() == 1 else None


def _element(lists: pa.Array, index: int) -> pa.Array:
    return pc.list_element(pc.list_slice(lists, index, index + 1, return_fixed_size_list=True), 0)


def _decoded(array: pa.Array) -> pa.Array:
    """A map, or JSON objects in text, as a struct."""
    array = plain(array)
    if pa.types.is_map(array.type):
        cells = [cell and {str(key): value for key, value in cell} for cell in array.to_pylist()]
        return _struct_of([cell if cell != [] else {} for cell in cells])
    if not spelling.is_text(array.type) or not re.match(
        r"\s*\[?\s*\{", next(filter(None, array[:100].to_pylist()), "")
    ):
        return array
    try:
        return _struct_of([json.loads(text) if text and text.strip() else None for text in array.to_pylist()])
    except (ValueError, RecursionError):
        return array


def _struct_of(cells: list[object]) -> pa.Array:
    """Each field is converted by itself, as its values may be of mixed types."""
    objects = [cell if isinstance(cell, dict) else {} for cell in cells]
    if not (keys := list(dict.fromkeys(key for each in objects for key in each))):
        return array_of(cells)
    SPARSE_KEYS.check(len(keys) - max(map(len, objects)), "The objects in a column differ by more than {} keys.")
    fields = [array_of([each.get(key) for each in objects]) for key in keys]
    return pa.StructArray.from_arrays(fields, keys, mask=pa.array([cell is None for cell in cells]))


def _fields(array: pa.Array, path: str = "", depth: int = 0) -> dict[str, pa.Array]:
    """By their paths, each of which begins with a dot."""
    check_depth(depth, "Its values nest")
    array = _decoded(array)
    if pa.types.is_struct(array.type):
        parts = dict(zip((each.name for each in array.type), array.flatten(), strict=True))
    elif pa.types.is_struct(getattr(array.type, "value_type", pa.null())):
        longest = pc.max(pc.list_value_length(array)).as_py() or 0
        SPARSE_KEYS.check(longest, "A cell lists more than {} objects.")
        parts = {str(index): _element(array, index) for index in range(longest)}
    else:
        return {path: array}
    found = (_fields(part, f"{path}.{key}", depth + 1) for key, part in parts.items())
    return {name: field for each in found for name, field in each.items()}


def with_fields(plan: Plan, columns: Columns, options: Options, first_row: int) -> Plan:
    """Make columns of the fields of a nested action, and of nested features that are not all arrays of numbers."""
    found, sources = options.findings, dict(plan.sources)
    for role in plan.sources.keys() & ("obs", "next_obs", "action"):
        names = []
        for name in plan.names(role):
            array, key = columns[name], plan.feature_of(name, role)
            if pa.types.is_floating(array.type) or not (key in found.fields or _holds_objects(array)):
                names.append(name)
                continue
            fields, known = _fields(array), found.fields.get(key, set())
            is_tree = role != "action" and plan.sources[role] == name and key not in found.fields
            if is_tree and _is_regular(array, fields) and found.trees.setdefault(key, set(fields)) == set(fields):
                names.append(name)
                continue
            found.fields[key] = known | {path for path in fields if path} | found.trees.get(key, set())
            SPARSE_KEYS.check(len(found.fields[key]) - len(fields), f"The keys of {name} differ by more than {{}}.")
            found.stale |= found.fields[key] != known and bool(first_row or found.sources or role == "next_obs")
            for path in sorted(found.fields[key]):
                names.append(name + path)
                columns[name + path] = fields.get(path, pa.nulls(len(array)))
        if not names:
            raise DataError(f"Column {plan.names(role)[0]} holds only empty objects.")
        if names != plan.names(role):
            sources[role] = names[0] if len(names) == 1 and role == "action" else names
    return plan if sources == plan.sources else replace(plan, sources=sources)


def _holds_objects(array: pa.Array) -> bool:
    kind = _decoded(array[:100]).type
    return pa.types.is_struct(getattr(kind, "value_type", kind))


def _is_regular(array: pa.Array, fields: dict[str, pa.Array]) -> bool:
    """Whether every row has every field, and each is made of numbers. Such an observation keeps its structure."""
    decoded = _decoded(array)
    if pa.types.is_map(array.type) or not pa.types.is_struct(decoded.type):
        return False
    return all(each.null_count == decoded.null_count and not spelling.is_text(each.type) for each in fields.values())
