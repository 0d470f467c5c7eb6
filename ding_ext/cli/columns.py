"""How each column of a log is understood, as `inspect` and `train` show it."""

from collections.abc import Iterator

from ding_ext.spec.labels import listed
from ding_ext.spec.spec import Spec

_MOST_FEATURES = 20


def spec_lines(spec: Spec, discrete: bool) -> Iterator[str]:
    action, objective = spec.action, spec.objective
    rows = [(feature.name, feature.describe()) for feature in spec.features[:_MOST_FEATURES]]
    if rest := spec.features[_MOST_FEATURES:]:
        others = [feature.name for feature in rest if not feature.standardised]
        rows.append((f"{len(rest)} more", f"numbers, but for {listed(others)}" if others else "numbers"))
    choices = f"one of {len(action.choices)}: {listed(action.choices)}" if action.choices else "discrete, from 0"
    parts = f" ({listed(action.names)})" if action.names else ""
    rows.append((action.name, f"the action, {choices if discrete else 'continuous'}{parts}"))
    if spec.mask:
        rows.append((spec.mask.name, "the actions that are allowed"))
    aim = "the cost, to minimise" if objective.cost else "the reward, to maximise"
    rows.append((objective.name, aim if objective.rewarded else "none, so the log serves for cloning alone"))
    width = max(len(name) for name, _ in rows)
    return (f"  {name:<{width}}  {meaning}" for name, meaning in rows)
