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
    ("bc", {}),
]
DISCRETE: Grid = [("discrete_iql", {"policy.learn.expectile": ["0.5", "0.7", "0.9"]}), ("discrete_cql", {}), ("bc", {})]
#: With one step there is no later value for an expectile to weigh.
BANDIT: Grid = [("discrete_iql", {"policy.learn.inverse_temperature": ["3", "100"]}), ("discrete_cql", {}), ("bc", {})]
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
_BANDIT_STEPS = 3000


def options_for(discrete: bool, rewarded: bool, bandit: bool, in_memory: bool) -> list[Option]:
    """The clone comes first. A stream gets only the algorithms that need no more than its batches."""
    if not rewarded:
        return [Option(CLONE)] if discrete else [Option(CLONE), Option("flow_bc")]
    if bandit and discrete:
        constant = Option("discrete_linear", {"policy.learn.shrinkage": ".inf"})
        return [Option(CLONE, most_steps=_BANDIT_STEPS), Option("discrete_iql"), Option("discrete_linear"), constant]
    if bandit:
        tried: list[tuple[str, dict[str, str]]] = [(CLONE, {}), ("rebrac", {}), ("rebrac", {_BETA: "0.3"}), ("iql", {})]
        return [Option(policy, settings, _BANDIT_STEPS) for policy, settings in tried]
    if discrete:
        racing = [Option("discrete_iql", settings, races=True) for settings in ({}, {_EXPECTILE: "0.7"})]
        other = Option("discrete_cql")
    else:
        racing = [Option("rebrac", settings, races=True) for settings in ({}, {_BETA: "0.003"})]
        # It starts near the log's return, and so would win any early look at runs that end far above it.
        other = Option("rebrac", {_BETA: "0.3"}, most_steps=10_000)
    if not in_memory:
        return [Option(CLONE), *racing, other]
    return [Option(CLONE), *racing, Option("svg"), other, _BEST_EPISODES]
