"""How each column of a log is understood, as `inspect` and `train` show it."""

from collections.abc import Iterator, Mapping

from ding_ext.spec.labels import listed
from ding_ext.spec.spec import ActionSpace, Spec

_MOST_FEATURES, _MOST_UNUSED = 20, 40
_ROLES = {
    "episode": "the episode's id",
    "step": "the step or time, which orders the rows",
    "next_obs": "the next observation",
    "terminated": "set at a terminal state",
    "not_terminal": "0 at a terminal state",
    "discount": "0 at a terminal state",
    "truncated": "set where an episode is cut off",
    "done": "set where an episode ends",
    "is_first": "set in an episode's first row",
    "is_last": "set in an episode's last row",
    "action_prob": "the probability of the logged action",
    "action_logp": "the log-probability of the logged action",
    "weight": "the row's weight",
}


def spec_lines(spec: Spec, discrete: bool, roles: Mapping[str, str]) -> Iterator[str]:
    action, objective = spec.action, spec.objective
    rows = [(feature.name, feature.describe()) for feature in spec.features[:_MOST_FEATURES]]
    if rest := spec.features[_MOST_FEATURES:]:
        others = [feature.name for feature in rest if not feature.standardised]
        rows.append((f"{len(rest)} more", f"numbers, but for {listed(others)}" if others else "numbers"))
    choices = f"one of {len(action.choices)}: {listed(action.choices)}" if action.choices else "discrete, from 0"
    parts = f" ({listed(action.names)})" if action.names else ""
    if any(action.labels) and not action.choices:
        rows += list(_part_rows(action))
    else:
        rows.append((action.name, f"the action, {choices if discrete else 'continuous'}{parts}"))
    if spec.mask:
        masked = "actions" if action.masked is None else f"labels of {action.parts[action.masked]}"
        rows.append((spec.mask.name, f"the {masked} that are allowed"))
    aim = "the cost, to minimise" if objective.cost else "the reward, to maximise"
    rows.append((objective.name, aim if objective.rewarded else "none, so the log serves for cloning alone"))
    rows += [(each.name, f"limited to a mean of {each.most:g} a step") for each in objective.limits]
    rows += [
        (name if len(name) <= 30 else f"{name[:27]}...", _ROLES[role])
        for name, role in roles.items()
        if role != "unused"
    ]
    width = max(len(name) for name, _ in rows)
    yield from (f"  {name:<{width}}  {meaning}" for name, meaning in rows)
    if unused := [name for name, role in roles.items() if role == "unused"]:
        more = f", and {len(unused) - _MOST_UNUSED:,} more" if len(unused) > _MOST_UNUSED else ""
        yield f"  Not used: {', '.join(unused[:_MOST_UNUSED])}{more}"


def _part_rows(action: ActionSpace) -> Iterator[tuple[str, str]]:
    for place, labels in enumerate(action.labels[:_MOST_FEATURES]):
        name = action.parts[place] if len(action.parts) == len(action.labels) else f"{action.name}[{place}]"
        yield name, f"part of the action, {f'one of {len(labels)}: {listed(labels)}' if labels else 'a number'}"
    if rest := action.labels[_MOST_FEATURES:]:
        yield f"{len(rest)} more", "parts of the action"


def share_text(share: float) -> str:
    """Only the whole is 100%."""
    return "100%" if share == 1 else f"{min(share, 0.999):.1%}"
