"""What is tried on each kind of log: by a sweep that is given no grid, and by `train` when it is given no policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

#: A policy, and values to try for its settings. Values are text, as after --set.
Grid = Sequence[tuple[str, Mapping[str, Sequence[str]]]]
#: The algorithm whose runs stand for the logging policy.
CLONE = "bc"
#: The settings that matter most differ by orders of magnitude from log to log. Cloning shows what the log alone gives.
CONTINUOUS: Grid = [
    ("rebrac", {"policy.learn.actor_beta": ["0.003", "0.03", "0.3"]}),
    ("iql", {}),
    ("td3_bc", {}),
    ("svg", {}),
    ("bc", {}),
]
DISCRETE: Grid = [
    ("discrete_iql", {"policy.learn.expectile": ["0.5", "0.7", "0.9"]}),
    ("discrete_cql", {}),
    ("svg", {}),
    ("bc", {}),
]
#: With infinite shrinkage the linear policy is the best constant action.
_SHRINKAGE, _SHRINKAGES = "policy.learn.shrinkage", ["100", "3000", ".inf"]
BANDIT: Grid = [("discrete_iql", {}), ("discrete_linear", {_SHRINKAGE: _SHRINKAGES}), ("bc", {})]
CLONING: Grid = [("bc", {"policy.learn.learning_rate": ["0.0003", "0.001", "0.003"]})]
DEMONSTRATIONS: Grid = [("flow_bc", {}), *CLONING]


@dataclass(frozen=True)
class Option:
    """One run that `train` tries."""

    policy: str
    settings: Mapping[str, str] = field(default_factory=dict)
    #: The most updates that it needs, if that is fewer than its algorithm's default.
    most_steps: int | None = None
    #: Whether it races the others of its algorithm that do. After an early look only one goes on: the first, unless
    #: another is credibly better.
    races: bool = False


_BETA, _EXPECTILE = "policy.learn.actor_beta", "policy.learn.expectile"
#: On a log that several policies wrote, a clone of them all can earn far less than the log's mean.
_BEST_EPISODES = Option(CLONE, {"offline.keep_best": "0.25"})
_BANDIT_STEPS = 4000


def options_for(discrete: bool, rewarded: bool, bandit: bool, has_models: bool) -> list[Option]:
    """The clone comes first. `has_models` is whether the log is in memory, and narrow enough for learned dynamics."""
    if not rewarded:
        return [Option(CLONE)] if discrete else [Option(CLONE), Option("flow_bc")]
    if bandit:
        # The simplest goes first, and so wins a tie.
        linear = [Option("discrete_linear" if discrete else "linear", {_SHRINKAGE: each}) for each in _SHRINKAGES[::-1]]
        others = ["discrete_iql"] if discrete else ["rebrac", "iql"]
        clone, *networks = (Option(policy, most_steps=_BANDIT_STEPS) for policy in (CLONE, *others))
        return [clone, *linear, *networks]
    if discrete:
        racing = [Option("discrete_iql", settings, races=True) for settings in ({}, {_EXPECTILE: "0.7"})]
        other = Option("discrete_cql")
    else:
        racing = [Option("rebrac", settings, races=True) for settings in ({}, {_BETA: "0.003"})]
        # It starts near the log's return, and so would win any early look at runs that end far above it.
        other = Option("rebrac", {_BETA: "0.3"}, most_steps=10_000)
    if not has_models:
        return [Option(CLONE), *racing, other]
    return [Option(CLONE), *racing, Option("svg"), other, _BEST_EPISODES]
