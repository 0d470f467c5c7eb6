"""What a sweep tries on each kind of log, when it is given no grid, and what `fit` trains when given no policy."""

from collections.abc import Mapping, Sequence

#: A policy, and values to try for its settings. Values are text, as after --set.
Grid = Sequence[tuple[str, Mapping[str, Sequence[str]]]]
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


def safest(discrete: bool, rewarded: bool) -> str:
    """These stay near the logged actions, and need little tuning."""
    if not rewarded:
        return "bc"
    return "discrete_iql" if discrete else "iql"
