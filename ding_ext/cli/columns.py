"""How each column of a log is understood, as `inspect` and `train` show it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ding_ext.spec.spec import Feature, Spec

_MOST_LABELS, _MOST_FEATURES = 8, 20


def schema_lines(schema: Spec, discrete: bool) -> Iterator[str]:
    rows = [(feature.name, _feature(feature) + _named(feature.names)) for feature in schema.features[:_MOST_FEATURES]]
    if rest := schema.features[_MOST_FEATURES:]:
        texts = [feature.name for feature in rest if feature.categories]
        rows.append((f"{len(rest)} more", f"numbers, but for the categories {_listed(texts)}" if texts else "numbers"))
    choices = f"one of {len(schema.choices)}: {_listed(schema.choices)}" if schema.choices else "discrete, from 0"
    rows.append((schema.action, f"the action, {choices if discrete else 'continuous'}{_named(schema.action_names)}"))
    if schema.mask:
        rows.append((schema.mask, "the actions that are allowed"))
    aim = "the cost, to minimise" if schema.cost else "the reward, to maximise"
    rows.append((schema.payoff, aim if schema.rewarded else "none, so the log serves for cloning alone"))
    width = max(len(name) for name, _ in rows)
    return (f"  {name:<{width}}  {meaning}" for name, meaning in rows)


def _feature(feature: Feature) -> str:
    if feature.categories:
        return f"a category, one of {len(feature.categories)}: {_listed(feature.categories)}"
    if feature.shape:
        return f"{'an image' if feature.kind == 'image' else f'{feature.kind}s'}, {list(feature.shape)}"
    return f"a {feature.kind}" + (", with gaps that are filled and flagged" if feature.gaps else "")


def _named(names: Sequence[str]) -> str:
    return f" ({_listed(names)})" if names else ""


def _listed(labels: Sequence[Any]) -> str:
    shown = ", ".join(str(label)[:24].replace("\n", " ") or "(empty)" for label in labels[:_MOST_LABELS])
    return shown + (", ..." if len(labels) > _MOST_LABELS else "")
