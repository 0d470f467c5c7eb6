"""The OpenAPI description of a policy's requests and answers, made from its spec.

The page renders descriptions as Markdown. So the log's names and labels stand only in keys, enums and examples.
"""

from typing import Any

import numpy as np

from ding_ext import limits
from ding_ext.data.formats.served import NEXT_OBS, TERMINATED, TRUNCATED
from ding_ext.serving.decisions import HISTORY, LONGEST_NAME, Decisions
from ding_ext.serving.outcomes import ACCEPTED, DUPLICATE, REFUSED, Outcomes
from ding_ext.spec.features import Feature, Flag, Time
from ding_ext.spec.masks import Mask

Schema = dict[str, Any]
#: A larger array gets no example, which would fill the page.
_LARGEST_EXAMPLE = 256
_REFUSALS = {
    400: "The body is not JSON.",
    413: "The body has too many bytes or entries.",
    415: "The Content-Type is not application/json.",
    422: "The body has another form, or every one of its entries has an error.",
    503: "The log cannot be written. Nothing of the request is stored.",
}


def of_decide(decisions: Decisions) -> Schema:
    row, example = _row(decisions)
    action, action_example = _action(decisions)
    episodes = {name: _typed(["string", "integer"], "The row's episode.") for name in decisions.episode_columns}
    row["properties"] = {**episodes, **row["properties"]}
    example = example if decisions.bandit else {**dict.fromkeys(episodes, "first"), **example}
    if decisions.history and decisions.takes_history:
        meaning = f"Up to {decisions.history} earlier rows with their actions, oldest first. By default, from the log."
        row["properties"][HISTORY] = _typed("array", meaning, items={"type": "object"})
    decision = {
        "id": _typed("string", "Post the outcome under this id."),
        "action": action,
        "propensity": _typed("number", "The action's probability; for numbers that are explored, its density."),
        "familiar": _typed("boolean", "Whether the row is like those of the policy's log."),
        "policy": _typed("string", "The id of the policy that decided."),
        "error": _typed("string", "In place of all the others, for a row that cannot be read."),
    }
    answer = {"id": "3fa85f645717-1", "action": action_example, "propensity": 0.9, "familiar": True}
    found = _operation("rows", row, example, "decisions", decision, {**answer, "policy": decisions.policies[0]})
    key = _typed("string", "A request that is sent again with its key gets the same answer, and is logged once.")
    header = {"name": "Idempotency-Key", "in": "header", "description": key.pop("description")}
    return {**found, "parameters": [{**header, "schema": {**key, "maxLength": LONGEST_NAME}}]}


def of_outcome(decisions: Decisions, outcomes: Outcomes) -> Schema:
    objective = decisions.spec.objective
    numbers = {objective.name: _typed("number", "The cost." if objective.cost else "The reward.")}
    numbers.update({name: _typed("number", "A column with a limit.") for name in outcomes.limited})
    ends = {
        TERMINATED: _typed("boolean", "The episode ended with this decision, and nothing follows."),
        TRUNCATED: _typed("boolean", "The episode was cut off after this decision."),
        NEXT_OBS: {**_row(decisions)[0], "description": "The row that followed, where an episode is cut off."},
    }
    properties = {"id": _typed("string", "The decision's."), **numbers, **({} if decisions.bandit else ends)}
    outcome = _typed("object", "", properties=properties, required=["id"], additionalProperties={"type": "number"})
    status = {
        "id": {"type": "string"},
        "status": {"type": "string", "enum": [ACCEPTED, DUPLICATE, REFUSED]},
        "error": _typed("string", "Why it is refused."),
    }
    example = {"id": "3fa85f645717-1"}
    given, answer = {**example, **dict.fromkeys(numbers, 1.0)}, {**example, "status": ACCEPTED}
    return _operation("outcomes", outcome, given, "outcomes", status, answer)


def _operation(key: str, entry: Schema, example: Any, answer_key: str, answer: Schema, answer_example: Any) -> Schema:
    def content(name: str, items: Schema, shown: Any, **more: Any) -> Schema:
        properties = {name: {"type": "array", "items": items, **more}}
        schema = {"type": "object", "properties": properties, "required": [name]}
        return {"application/json": {"schema": schema, "example": {name: [shown]}}}

    answered = content(answer_key, {"type": "object", "properties": answer}, answer_example)
    responses = {str(code): {"description": meaning} for code, meaning in _REFUSALS.items()}
    return {
        "requestBody": {"required": True, "content": content(key, entry, example, maxItems=limits.ROWS.value)},
        "responses": {"200": {"description": "An answer for each entry, in order.", "content": answered}, **responses},
    }


def _typed(kind: str | list[str], description: str, **more: Any) -> Schema:
    return {"type": kind, **({"description": description} if description else {}), **more}


def _row(decisions: Decisions) -> tuple[Schema, dict[str, Any]]:
    spec, processor, ranges = decisions.spec, decisions.actor.processor, decisions.actor.reference.ranges
    features = [] if spec.is_featureless else list(spec.features)
    if not spec.table:
        features = [Feature(name.removeprefix("obs/"), tuple(shape)) for name, shape in processor.obs_shapes.items()]
    bounds = dict(zip(ranges.names, zip(ranges.low.tolist(), ranges.high.tolist(), strict=True), strict=True))
    columns = {each.name: _feature(each, *bounds.get(each.name, (-np.inf, np.inf))) for each in features}
    if spec.table and (frames := processor.frames) > 1:
        stacked = _typed("array", "The last frames, oldest first.", minItems=frames, maxItems=frames)
        columns = {name: ({**stacked, "items": each}, [shown] * frames) for name, (each, shown) in columns.items()}
    if spec.mask is not None and spec.has_mask_column:
        columns.update(_mask(spec.mask, decisions.actor.labels))
    optional = {each.name for each in features if each.gaps}
    properties = {name: schema for name, (schema, _) in columns.items()}
    row = _typed("object", "", properties=properties, required=[name for name in columns if name not in optional])
    return row, {name: example for name, (_, example) in columns.items()}


def _feature(feature: Feature, low: float, high: float) -> tuple[Schema, Any]:
    """Its schema, and an example."""
    gap = ["null"] * feature.gaps
    if feature.is_text:
        meaning = "A category. One that is not among the examples is unfamiliar."
        return _typed("string", meaning, examples=list(feature.categories)), feature.categories[0]
    if isinstance(feature, Time):
        meaning = "A time, or seconds since 1970. It is read by the local clock."
        return _typed(["string", "number", *gap], meaning), "2026-01-05T09:00:00"
    if feature.shape:
        schema: Schema = {"type": "number"}
        for size in reversed(feature.shape):
            schema = _typed("array", "", items=schema, minItems=size, maxItems=size)
        return schema, np.zeros(feature.shape).tolist() if feature.size <= _LARGEST_EXAMPLE else []
    if isinstance(feature, Flag):
        return _typed(["boolean", "number", *gap], ""), True
    is_bounded = np.isfinite([low, high]).all()
    meaning = f"Familiar from {low:.4g} to {high:.4g}." if is_bounded else ""
    example = feature.categories[0] if feature.categories else float(f"{(low + high) / 2:.3g}") if is_bounded else 0
    return _typed(["number", *gap] if gap else "number", meaning), example


def _mask(mask: Mask, labels: list[Any]) -> dict[str, tuple[Schema, Any]]:
    if mask.columns:
        return {name: (_typed("boolean", "Whether that action is allowed."), True) for name in mask.columns}
    if mask.lists:
        return {mask.name: (_typed("array", "The actions that are allowed.", items={"enum": labels}), labels)}
    flags = _typed("array", "A flag for each action, as in the policy's log.", items={"type": "boolean"})
    return {mask.name: (flags, [True] * (max(mask.order, default=len(labels) - 1) + 1))}


def _action(decisions: Decisions) -> tuple[Schema, Any]:
    form = decisions.decider.form
    are_tuples = bool(form.labels[0]) and isinstance(form.labels[0][0], tuple)
    labels = [tuple(dict.fromkeys(each)) for each in zip(*form.labels[0], strict=True)] if are_tuples else form.labels
    parts = [{"enum": list(each)} if each else {"type": "number"} for each in labels]
    (example,) = form.as_lists(np.zeros((1, len(form.labels))))
    if form.named:
        return _typed("object", "", properties=dict(zip(form.columns, parts, strict=True))), example
    return parts[0] if form.single else _typed("array", "", prefixItems=parts), example
