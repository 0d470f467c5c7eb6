"""Works out which of a table's columns is which, from the usual names and the user's mapping."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ding_ext.data.episodes.pieces import END, EPISODE, FIRST, PADDED, RESERVED, STEP, Piece
from ding_ext.data.formats.readers.base import Options
from ding_ext.errors import DataError, SettingError, suggestion
from ding_ext.limits import COLUMNS
from ding_ext.spec.labels import order_by_name, tidy
from ding_ext.spec.spec import MASK, NO_REWARDS
from ding_ext.tree import Tree

USUAL = {
    "obs": ("obs", "observation", "observations", "state", "states"),
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "cost": ("cost", "costs"),
    "next_obs": (
        "next_obs",
        "next_observation",
        "next_observations",
        "new_obs",
        "obs_next",
        "next_state",
        "next_states",
    ),
    "terminated": ("terminated", "terminateds", "terminal", "terminals", "termination", "terminations", "is_terminal"),
    "truncated": ("truncated", "truncateds", "timeout", "timeouts", "truncation", "truncations", "time_limit"),
    "done": ("done", "dones", "is_done"),
    "is_first": ("is_first", "episode_starts", "episode_start"),
    "is_last": ("is_last",),
    "episode": ("episode", "episode_id", "eps_id", "episode_index", "trajectory_id", "traj_id", "trajectory"),
    "step": ("step", "t", "timestep", "step_id", "step_index", "frame_index"),
    "action_logp": ("action_logp", "action_log_prob", "action_log_probs", "log_prob", "logp", "infos_action_log_probs"),
    "action_prob": ("action_prob", "action_probability", "propensity"),
    MASK: (MASK,),
}
_OF_BANDITS = {"action_prob": ("propensity_score", "pscore"), "obs": ("context",)}
_OF_EPISODES = ("episode", "next_obs", "terminated", "truncated", "done", "is_first", "is_last")
_VECTORS = ("obs", "next_obs", "action")
_NEEDED = ("obs", "action")
#: Not a role of its own: it names features whose cells are labels, though they look like numbers or dates.
CATEGORY = "category"

Sources = dict[str, str | list[str]]


@dataclass(frozen=True)
class Plan:
    #: For each of our names, one source column, or a list of them to put side by side.
    sources: Sources
    #: The source columns that are none of ours.
    further: list[str]
    #: For each column of the observation, its feature's name: the first file's name for that column.
    features: dict[str, str] = field(default_factory=dict)

    @property
    def used(self) -> list[str]:
        return [name for role in self.sources for name in self.names(role)]

    @property
    def payoff(self) -> str | None:
        """The column of rewards or of costs, if there is one."""
        source = self.sources.get("cost") or self.sources.get("reward")
        return None if source is None else str(source)

    def can_be_cut(self, shapes: Mapping[str, Sequence[tuple[int, ...]]]) -> bool:
        """Say whether arrays of these shapes may be read in blocks. Final observations and n-step rows may not."""
        lengths = {shape[:1] for name in self.used for shape in shapes[name]}
        return len(lengths) == 1 and all(shape[1:] in ((), (1,)) for shape in shapes.get(self.payoff or "", ()))

    def names(self, role: str) -> list[str]:
        source = self.sources[role]
        return [source] if isinstance(source, str) else source

    def feature_of(self, name: str, role: str) -> str:
        """A column of the next observation shares its categories with its twin."""
        name = self._twins.get(name, name) if role == "next_obs" else name
        return self.features.get(name, name)

    @cached_property
    def _twins(self) -> dict[str, str]:
        now, following = self.names("obs"), self.names("next_obs")
        return dict(zip(following, now, strict=True)) if len(now) == len(following) else {}

    def piece(self, column: Callable[[str], Tree], options: Options) -> Piece:
        """A piece of the columns that `column` gives by their source names."""

        def by_role(name: str, role: str) -> Tree:
            if role == "episode" and len(self.names(role)) > 1:
                parts = zip(*(np.reshape(column(each), -1).tolist() for each in self.names(role)), strict=True)
                return np.array(list(map(str, parts)), object)
            return column(name)

        return self.piece_by_role(by_role, options)

    def piece_by_role(self, column: Callable[[str, str], Tree], options: Options) -> Piece:
        piece, found = {}, options.findings
        for role, source in self.sources.items():
            parts = {name: column(name, role) for name in self.names(role)[: 1 if role == "episode" else None]}
            together = isinstance(source, list) and role != "episode"
            piece[role] = _side_by_side(parts) if together else next(iter(parts.values()))
            if role == "obs" and isinstance(piece[role], np.ndarray):
                found.shapes = found.shapes or {name: np.shape(part)[1:] for name, part in parts.items()}
        found.sources = found.sources or self.sources
        if "cost" in piece:
            piece["reward"] = -np.asarray(piece.pop("cost"), np.float64)
        if "episode" in piece:
            piece[EPISODE] = piece.pop("episode")
        if "step" in piece and (counter := _counter(piece.pop("step"), self.names("step")[0], options)) is not None:
            piece[STEP] = counter
        if (done := piece.pop("done", None)) is not None:
            _add_done(piece, np.asarray(done))
        if "is_first" in piece:
            piece[FIRST] = piece.pop("is_first")
        if "is_last" in piece:
            _add_last(piece, np.asarray(piece.pop("is_last")), options.notes)
        if (probability := piece.pop("action_prob", None)) is not None and "action_logp" not in piece:
            probability = np.asarray(probability, np.float64)
            probability = np.where(piece[PADDED], 1, probability.T).T if PADDED in piece else probability
            if (impossible := ~(probability > 0)).any():
                raise DataError(f"The logged action has probability {probability[impossible][0]}; it must be above 0.")
            piece["action_logp"] = np.log(probability)
        if options.bandit:
            piece["terminated"], piece["truncated"] = np.full((2, len(piece["action"])), [[True], [False]])
        return piece


def plan_for(names: Sequence[str], options: Options) -> Plan:
    COLUMNS.check(len(names), "It has more than {} columns.")
    sources = {role: _mapped(role, wanted, names) for role, wanted in options.columns.items()}
    categories = sources.pop(CATEGORY, [])
    if "cost" in sources and "reward" in sources:
        raise SettingError("Map a reward or a cost, not both. To weigh one against the other, make them one column.")
    if options.bandit and (sequential := sorted(set(sources) & set(_OF_EPISODES))):
        raise SettingError(f"In a bandit log each row is a decision of its own, so it has no {sequential[0]} column.")
    mapped = set(Plan(sources, []).used)
    free = [name for name in names if name not in mapped]
    for role, aliases in USUAL.items():
        aliases = (*aliases, *_OF_BANDITS.get(role, ())) if options.bandit else aliases
        needless = role in ("reward", "cost") and {"reward", "cost"} & set(sources)
        if role in sources or needless or (options.bandit and role in (*_OF_EPISODES, "step")):
            continue
        if found := _recognised(role, aliases, free):
            sources[role] = found
    if missing := [role for role in _NEEDED if role not in sources]:
        listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
        raise DataError(
            f"No column is recognised as {' or '.join(missing)}. It has: {listed}. "
            f"Say which it is: columns={{'{missing[0]}': 'NAME'}} (--column {missing[0]}=NAME)."
        )
    if not {"reward", "cost"} & set(sources):
        options.notes.append(f"{NO_REWARDS} Without them it serves for cloning alone.")
    sources = _in_order_of(options.findings.sources, sources)
    if "next_obs" not in sources and not options.bandit and (twins := _twins(sources["obs"], free, options.notes)):
        sources["next_obs"] = twins
    used, taken = set(Plan(sources, []).used), {"", *USUAL, *RESERVED} - {"cost"}
    own, first = (Plan(each, []).names("obs") for each in (sources, options.findings.sources or sources))
    features = dict(zip(own, first if len(first) == len(own) else own, strict=True))
    for name in [categories] if isinstance(categories, str) else categories:
        if name not in features:
            raise SettingError(f"{name} is to be a category, but is none of the features: {', '.join(own)}.")
        options.findings.kinds[features[name]] = "text"
    return Plan(sources, [name for name in names if name not in used and tidy(name) not in taken], features)


def _in_order_of(first: Sources, sources: Sources) -> Sources:
    """A later file's columns, matched by name to the first file's."""
    payoffs = [next((role for role in ("reward", "cost") if role in each), None) for each in (sources, first)]
    if all(payoffs) and payoffs[0] != payoffs[1]:
        raise DataError(f"It has a {payoffs[0]}, and the files before it have a {payoffs[1]}. Give all files the same.")
    ordered = dict(sources)
    for role in ("obs", "action", MASK):
        own, wanted = sources.get(role), first.get(role)
        if isinstance(own, list) and isinstance(wanted, list):
            order = order_by_name(own, wanted, "column") or range(len(own))
            ordered[role] = [own[place] for place in order]
    return ordered


def _twins(obs: str | list[str], names: Sequence[str], notes: list[str]) -> str | list[str] | None:
    """The columns such as `next_level` or `level_next`, if each feature has one."""
    known, found = {tidy(name): name for name in names}, []
    for feature in [obs] if isinstance(obs, str) else obs:
        own = tidy(feature)
        spellings = f"next_{own}", f"{own}_next", re.sub(r"_?(\d+)$", r"_next_\1", own, count=1)
        found.append(next((known[each] for each in spellings if each != own and each in known), ""))
    if any(found) and not all(found):
        notes.append(f"Column {max(found)} is no next observation, as {obs[found.index('')]} has no such twin.")
    return None if not all(found) else found[0] if isinstance(obs, str) else found


def recognises(names: Iterable[str], columns: Mapping[str, str | Sequence[str]]) -> int:
    """How many of these names are usual or mapped, which tells a header from a title."""
    mapped = [each for wanted in columns.values() for each in ([wanted] if isinstance(wanted, str) else wanted)]
    known = {*map(tidy, mapped), *(alias for aliases in USUAL.values() for alias in aliases)}
    return sum(tidy(name) in known or re.sub(r"_?\d+$", "", tidy(name)) in known for name in names)


def _recognised(role: str, aliases: Sequence[str], names: Sequence[str]) -> str | list[str] | None:
    matches: list[str | list[str]] = [name for name in names if tidy(name) in aliases]
    if role in _VECTORS:
        matches += [parts for alias in aliases if (parts := _parts(alias, names))]
    if role == "obs" and not matches:  # a nested observation that has been flattened, as in observation.position
        keyed = [name for name in names if "/" in name.replace(".", "/") and tidy(re.split("[./]", name)[0]) in aliases]
        matches += [keyed] if keyed else []
    if len(matches) > 1 and role != "step":
        first, second = (each if isinstance(each, str) else f"{each[0]}..." for each in matches[:2])
        raise DataError(f"Both {first!r} and {second!r} could be the {role}. Say which: --column {role}=NAME.")
    return matches[0] if matches else None


def _parts(stem: str, names: Sequence[str]) -> list[str]:
    """The columns stem_0, stem_1, ... in the order of their numbers."""
    found = sorted((int(m[1]), name) for name in names if (m := re.fullmatch(rf"{re.escape(stem)}_?(\d+)", tidy(name))))
    numbers = [number for number, _ in found]
    if numbers and numbers != list(range(min(numbers[0], 1), min(numbers[0], 1) + len(numbers))):
        raise DataError(
            f"The columns {stem}_N are numbered {numbers}, with a gap or a repeat. List them with --column."
        )
    return [name for _, name in found]


def _mapped(role: str, wanted: str | Sequence[str], names: Sequence[str]) -> str | list[str]:
    if role not in (*USUAL, CATEGORY):
        raise SettingError(
            f"A column cannot be mapped to {role!r}.{suggestion(role, USUAL)} Use: {', '.join(USUAL)}, {CATEGORY}."
        )
    found: list[str] = []
    for each in [wanted] if isinstance(wanted, str) else wanted:
        if each.strip().startswith(("-", "\N{MINUS SIGN}")) and each not in names:
            advice = f"For a cost, pass --column cost={each.strip()[1:]}." if role == "reward" else "Name it alone."
            raise SettingError(f"{role}={each} does not turn the sign of a column. {advice}")
        exact = [name for name in names if name == each] or [name for name in names if tidy(name) == tidy(each)]
        if len(exact) > 1:
            raise DataError(f"It has {len(exact)} columns named like {each!r}.")
        prefixed = [name for name in names if role == MASK and tidy(name).startswith(f"{tidy(each)}_")]
        if not (matches := exact or _parts(tidy(each), names) or prefixed):
            raise DataError(f"It has no column {each!r} for the {role}.{suggestion(each, names)}")
        found += matches
    if len(found) > 1 and role not in (*_VECTORS, "episode", MASK, CATEGORY):
        raise SettingError(f"The {role} is one column, not {', '.join(found)}.")
    return found[0] if len(found) == 1 and (isinstance(wanted, str) or role not in _VECTORS) else found


def _side_by_side(columns: dict[str, Tree]) -> np.ndarray:
    if nested := [name for name, values in columns.items() if isinstance(values, dict)]:
        raise DataError(f"Column {nested[0]} has parts of its own, and cannot lie beside others. Make it text.")
    parts = [np.asarray(values) for values in columns.values()]
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"The columns {', '.join(columns)} differ in length.")
    return np.concatenate([part[:, None] if part.ndim == 1 else part for part in parts], axis=-1)


def _counter(values: Tree, name: str, options: Options) -> np.ndarray | None:
    """Step numbers or times, as float64. A column named `t` that nobody has mapped may as well hold a temperature."""
    values, mapped = np.asarray(values), "step" in options.columns
    if values.dtype.kind in "mM":
        values, options.findings.timed = values.astype(f"{values.dtype.kind}8[us]").view(np.int64) / 1e6, True
    if not (values.dtype.kind in "iuf" and values.ndim and values.size == len(values) and np.isfinite(values).all()):
        if mapped:
            raise DataError(f"Column {name} must hold one step number or time in every row.")
        return None
    whole = (np.abs(values) < 2**53).all() and (values % 1 == 0).all()
    return values.reshape(-1).astype(np.float64) if whole or mapped or options.findings.timed else None


def _add_done(piece: Piece, done: np.ndarray) -> None:
    """`done` marks any end. Beside a flag for one kind of end, it marks the other kind."""
    given = [flag for flag in ("terminated", "truncated") if flag in piece]
    if not given:
        piece["terminated"] = done
    elif len(given) == 1 and np.size(piece[given[0]]) == done.size:
        other = "truncated" if given == ["terminated"] else "terminated"
        piece[other] = np.where(np.reshape(piece[given[0]], done.shape) != 0, 0, done)


def _add_last(piece: Piece, last: np.ndarray, notes: list[str]) -> None:
    """In RLDS an episode's last row holds only its final observation, unless each row has its next one."""
    piece[END] = last
    piece.setdefault("truncated", last)
    if "next_obs" not in piece:
        piece[PADDED] = padded = last.reshape(-1) != 0
        rewards = np.asarray(piece.get("reward", ()))
        if (
            rewards.size == padded.size
            and rewards.dtype.kind in "iuf"
            and np.nan_to_num(rewards.reshape(-1)[padded]).any()
        ):
            notes.append("Some `is_last` rows have a reward. It is left out, as such a row is only an observation.")
