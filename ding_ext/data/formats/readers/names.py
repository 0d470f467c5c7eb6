"""Works out which of a table's columns is which, from the user's mapping and the usual names."""

import re
from collections.abc import Iterable, Mapping, Sequence

from ding_ext.data.episodes.pieces import RESERVED
from ding_ext.data.formats.readers.base import Options
from ding_ext.data.formats.readers.plan import Plan, Sources
from ding_ext.errors import DataError, SettingError, suggestion
from ding_ext.limits import COLUMNS
from ding_ext.spec.labels import order_by_name, tidy
from ding_ext.spec.objective import LIMITED
from ding_ext.spec.spec import MASK, NO_REWARDS

_STEPS = ("step", "timestep", "step_id", "step_index", "frame_index")
#: A column with one of these names may order the rows, and goes on into batches as any other does.
_TIMES = ("timestamp", "datetime", "date_time", "date", "time")
#: In a bandit log, these say when a row was logged.
_WHEN = (*_TIMES[:-1], "sequence_number", *_STEPS, "time", "day", "t")
USUAL = {
    "obs": ("obs", "observation", "observations", "state", "states", "state_features"),
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "cost": ("cost", "costs"),
    "next_obs": (
        *("next_obs", "next_observation", "next_observations", "new_obs", "obs_next"),
        *("next_state", "next_states", "next_state_features"),
    ),
    "terminated": (
        "terminated",
        "terminateds",
        "terminal",
        "terminals",
        "termination",
        "terminations",
        "is_terminal",
        "is_terminated",
    ),
    "not_terminal": ("not_terminal", "non_terminal", "nonterminal", "nonterminals", "not_done", "not_dones"),
    "discount": ("discount", "discounts", "masks"),
    "truncated": (
        "truncated",
        "truncateds",
        "timeout",
        "timeouts",
        "truncation",
        "truncations",
        "time_limit",
        "is_truncated",
        "time_limit_truncated",
    ),
    "done": ("done", "dones", "is_done", "dones_float"),
    "is_first": ("is_first", "episode_starts", "episode_start"),
    "is_last": ("is_last",),
    "episode": (
        *("episode", "episode_id", "eps_id", "episode_index", "mdp_id"),
        *("trajectory_id", "traj_id", "trajectory"),
    ),
    "step": ("sequence_number", *_STEPS, _TIMES[0], "t", *_TIMES[1:]),  # the first that a table has
    "action_logp": ("action_logp", "action_log_prob", "action_log_probs", "log_prob", "logp", "infos_action_log_probs"),
    "action_prob": ("action_prob", "action_probability", "propensity"),
    MASK: (MASK,),
    "weight": (),
}
#: No roles of their own. They name columns to read as labels, and those whose usual name misleads.
CATEGORY, UNUSED = "category", "unused"
_OF_BANDITS = {"action_prob": ("propensity_score", "pscore"), "obs": ("context",)}
_TERMINALS = ("terminated", "not_terminal", "discount")
_OF_EPISODES = ("episode", "next_obs", *_TERMINALS, "truncated", "done", "is_first", "is_last")
_VECTORS = ("obs", "next_obs", "action")
#: A table has one role of each group.
ALTERNATIVES = (("reward", "cost"), _TERMINALS)


class _Names:
    """A table's column names, found by any spelling."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = list(names)
        self._by_spelling: dict[str, list[str]] = {}
        self._by_stem: dict[str, list[tuple[int, str]]] = {}
        for name in self.all:
            self._by_spelling.setdefault(tidy(name), []).append(name)
            if match := re.fullmatch(r"(.*?)_?(\d{1,9})", tidy(name)):
                self._by_stem.setdefault(match[1], []).append((int(match[2]), name))

    def like(self, wanted: str) -> list[str]:
        found = self._by_spelling.get(tidy(wanted), [])
        return [name for name in found if name == wanted] or found

    def parts(self, stem: str) -> list[str]:
        """The columns stem_0, stem_1, ... in the order of their numbers."""
        found = sorted(self._by_stem.get(tidy(stem), []))
        numbers = [number for number, _ in found]
        if numbers and numbers != list(range(min(numbers[0], 1), min(numbers[0], 1) + len(numbers))):
            raise DataError(
                f"The columns {stem}_N are numbered {numbers[:20]}, with a gap or a repeat. List them with --column."
            )
        return [name for _, name in found]


def plan_for(names: Sequence[str], options: Options) -> Plan:
    found, key = options.findings, tuple(names)
    if key != found.planned[0]:  # the blocks of a file, and most files of a log, have the same names
        found.planned = key, _plan(key, options)
    return found.planned[1]


def _plan(names: Sequence[str], options: Options) -> Plan:
    COLUMNS.check(len(names), "It has more than {} columns.")
    found, known = options.findings, _Names(names)
    sources = {role: _mapped(role, wanted, known) for role, wanted in options.columns.items()}
    mapped = set(Plan(sources, []).used)
    categories, unused = (Plan({role: sources.pop(role, [])}, []).names(role) for role in (CATEGORY, UNUSED))
    _require_consistent(sources, options.bandit)
    free = [name for name in names if name not in mapped or name in categories]
    free = [name for name in free if name not in Plan(sources, []).names("obs")] if categories else free
    sources.update(_recognised(sources, free, options))
    _require_needed(sources, names, options)
    if "next_obs" not in sources and not options.bandit:
        _add_twins(sources, free, options)
    sources = _in_order_of(found.first_sources, sources)
    found.first_sources = found.first_sources or sources
    own, first = (Plan(each, []).names("obs") for each in (sources, found.first_sources))
    features = dict(zip(own, first if len(first) == len(own) else own, strict=True))
    for name in categories:
        if name not in features and not (isinstance(sources["action"], list) and name in sources["action"]):
            raise SettingError(f"{name} is to be a category, but is none of the features: {', '.join(own)}.")
        found.kinds[features.get(name, name)] = "text"
    tentative = tuple(role for role in ("step", "discount") if role in sources and role not in options.columns)
    counters = () if options.bandit else (*_STEPS, "t")
    firm = {role: each for role, each in sources.items() if role not in tentative or tidy(str(each)) in counters}
    taken = {*Plan(firm, []).used, *unused}
    limited = [_limited(name, known) for name in options.limited]
    sources.update({LIMITED: limited} if limited else {})
    used = {*taken, *limited}
    found.others.update(dict.fromkeys(name for name in names if name not in used and tidy(name)))
    # A batch's own keys mean something to training, so a column does not become one by its name.
    keys = {"", *USUAL, *RESERVED} - {"cost", "discount", "not_terminal", *["weight"] * options.literal}
    return Plan(sources, [name for name in names if name not in taken and tidy(name) not in keys], features, tentative)


def _limited(wanted: str, names: _Names) -> str:
    if len(found := names.like(wanted)) != 1:
        has = f"{len(found)} columns named like" if found else "no column"
        raise DataError(f"It has {has} {wanted!r} to limit.{suggestion(wanted, names.all) * (not found)}")
    return found[0]


def _require_consistent(sources: Sources, bandit: bool) -> None:
    for group in ALTERNATIVES:
        if len(both := [role for role in group if role in sources]) > 1:
            raise SettingError(f"Map a {both[0]} or a {both[1]}, not both. To combine them, make them one column.")
    if bandit and (sequential := sorted(set(sources) & set(_OF_EPISODES))):
        raise SettingError(f"In a bandit log each row is a decision of its own, so it has no {sequential[0]} column.")
    plan = Plan(sources, [])
    for role in ("action", "reward", "cost", "next_obs"):
        usual = USUAL[role] if role == "action" or (role == "reward" and "cost" not in sources) else ()
        own = set(plan.names(role))
        for name in plan.names("obs"):
            if name in own or (not own and tidy(name) in usual):
                raise SettingError(
                    f"{name} is the {role}, and cannot be a feature too: it is not known until the decision is made. "
                    f"Take it out of obs, or map another column to {role}."
                )


def _recognised(mapped: Sources, free: list[str], options: Options) -> Sources:
    """The roles that usual names give, of those that the user has not mapped."""
    found: Sources = {}
    names = _Names(free)
    for role, aliases in USUAL.items():
        group = next((group for group in ALTERNATIVES if role in group), (role,))
        if {*mapped, *found} & set(group) or (options.bandit and role in _OF_EPISODES):
            continue
        matches: list[str | list[str]]
        if role == "step":  # a feature may count the steps too
            pool = names if options.literal or options.bandit else _Names([*free, *Plan(mapped, []).names("obs")])
            aliases = _WHEN if options.bandit else (*_STEPS, "t") if options.literal else aliases
            matches = [each for alias in aliases for each in pool.like(alias)]
            matches += _Names(Plan(mapped, []).names("obs")).like("timestamp") if options.bandit else []
        else:
            matches = _matches(role, (*aliases, *_OF_BANDITS.get(role, ())) if options.bandit else aliases, names)
        if len(matches) > 1 and role not in ("step", "discount"):
            first, second = (each if isinstance(each, str) else f"{each[0]}..." for each in matches[:2])
            raise DataError(f"Both {first!r} and {second!r} could be the {role}. Say which: --column {role}=NAME.")
        if role == "step" and [tidy(str(each)) for each in matches[:2]] == ["date", "time"]:
            matches = [[str(each) for each in matches[:2]]]
        if matches:
            found[role] = matches[0]
    return found


def _matches(role: str, aliases: Sequence[str], names: _Names) -> list[str | list[str]]:
    matches: list[str | list[str]] = [name for name in names.all if tidy(name) in aliases]
    if role in _VECTORS:
        matches += [parts for alias in aliases if (parts := names.parts(alias))]
    if role in ("obs", "next_obs") and not matches:  # a nested one that has been flattened, as in observation.position
        keyed = [name for name in names.all if re.search("[./]", name) and tidy(re.split("[./]", name)[0]) in aliases]
        matches += [keyed] if keyed and role == "obs" else []
    return matches


def _require_needed(sources: Sources, names: Sequence[str], options: Options) -> None:
    if missing := [role for role in ("obs", "action")[options.bandit :] if role not in sources]:
        listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
        raise DataError(
            f"No column is recognised as {' or '.join(missing)}. It has: {listed}. "
            f"Say which it is: columns={{'{missing[0]}': 'NAME'}} (--column {missing[0]}=NAME)."
        )
    if not {"reward", "cost"} & set(sources):
        options.notes.append(f"{NO_REWARDS} Without them it serves for cloning alone.")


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
            has_twins = role == "obs" and isinstance(twins := sources.get("next_obs"), list) and len(twins) == len(own)
            for each in (role, "next_obs") if has_twins else (role,):
                ordered[each] = [sources[each][place] for place in order]
    return ordered


def _add_twins(sources: Sources, free: Sequence[str], options: Options) -> None:
    """Columns such as `next_level` or `level_next` are the next observation, if each feature has one."""
    known, twins = {tidy(name): name for name in free}, {}
    features = Plan(sources, []).names("obs")
    for feature in features:
        own = tidy(feature)
        inner = tidy(re.sub(r"([./])(?=[^./]*$)", r"\1next_", feature))  # obs.next_x
        spellings = f"next_{own}", f"{own}_next", inner, re.sub(r"_?(\d+)$", r"_next_\1", own, count=1)
        twins[feature] = next((known[each] for each in spellings if each != own and each in known), "")
    if "obs" not in options.columns and isinstance(sources["obs"], list):  # obs.x_next is none of the features
        future = set(twins.values())
        features = sources["obs"] = [name for name in features if name not in future]
    found = [twins[name] for name in features]
    if all(found):
        sources["next_obs"] = found[0] if isinstance(sources["obs"], str) else found
    elif any(found):
        options.notes.append(f"Column {max(found)} is not used, as {features[found.index('')]} has no such twin.")


def recognises(names: Iterable[str], columns: Mapping[str, str | Sequence[str]]) -> int:
    """How many of these names are usual or mapped, which tells a header from a title."""
    usual = (alias for aliases in USUAL.values() for alias in aliases if alias not in (*_TIMES, *USUAL["discount"]))
    known = {*map(tidy, all_mapped(columns)), *usual}
    return sum(tidy(name) in known or re.sub(r"_?\d+$", "", tidy(name)) in known for name in names)


def all_mapped(columns: Mapping[str, str | Sequence[str]]) -> list[str]:
    return [each for wanted in columns.values() for each in ([wanted] if isinstance(wanted, str) else wanted)]


def lacking(wanted: Iterable[str], names: Iterable[str]) -> list[str]:
    """Those of the wanted names that stand for no column."""
    known = _Names(names)
    return [each for each in wanted if not (known.like(each) or known.parts(each))]


def _mapped(role: str, wanted: str | Sequence[str], names: _Names) -> str | list[str]:
    if role not in (roles := (*USUAL, CATEGORY, UNUSED)):
        raise SettingError(f"A column cannot be mapped to {role!r}.{suggestion(role, roles)} Use: {', '.join(roles)}.")
    found: list[str] = []
    for each in [wanted] if isinstance(wanted, str) else wanted:
        if each.strip().startswith(("-", "\N{MINUS SIGN}")) and each not in names.all:
            advice = f"For a cost, pass --column cost={each.strip()[1:]}." if role == "reward" else "Name it alone."
            raise SettingError(f"{role}={each} does not turn the sign of a column. {advice}")
        if len(exact := names.like(each)) > 1:
            raise DataError(f"It has {len(exact)} columns named like {each!r}.")
        prefixed = [name for name in names.all if tidy(name).startswith(f"{tidy(each)}_")] if role == MASK else []
        if not (matches := exact or names.parts(each) or prefixed) and role != UNUSED:
            raise DataError(f"It has no column {each!r} for the {role}.{suggestion(each, names.all)}")
        found += matches
    if len(found) > 1 + (role == "step") and role not in (*_VECTORS, "episode", MASK, CATEGORY, UNUSED):
        raise SettingError(f"The {role} is one column, not {', '.join(found)}.")
    return found[0] if len(found) == 1 and (isinstance(wanted, str) or role not in _VECTORS) else found
