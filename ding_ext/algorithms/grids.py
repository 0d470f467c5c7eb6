"""What is tried on each kind of log: by a sweep that is given no grid, and by `train` when it is given no policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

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
MIXED: Grid = [("iql", {"policy.learn.expectile": ["0.7", "0.9"]}), ("svg", {}), ("bc", {})]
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
_BANDIT_STEPS, _SHORT_STEPS = 4000, 10_000
_BOLD_IQL = {_EXPECTILE: "0.9", "policy.learn.inverse_temperature": "10"}
#: For each kind of action, the algorithms that need no model, of which the first is the usual one.
_MODEL_FREE = {
    "continuous": [
        Option("rebrac", races=True),
        Option("rebrac", {_BETA: "0.003"}, races=True),
        # It starts near the log's return, and so would win any early look at runs that end far above it.
        Option("rebrac", {_BETA: "0.3"}, _SHORT_STEPS),
    ],
    "discrete": [
        Option("discrete_iql", races=True),
        Option("discrete_iql", {_EXPECTILE: "0.7"}, races=True),
        Option("discrete_cql"),
    ],
    "mixed": [Option("iql", races=True), Option("iql", _BOLD_IQL, races=True)],
}
#: The simplest goes first, and so wins a tie.
_LINEAR = [{_SHRINKAGE: each} for each in reversed(_SHRINKAGES)]
_FOR_BANDITS = {
    "continuous": [*(Option("linear", each) for each in _LINEAR), Option("rebrac"), Option("iql")],
    "discrete": [*(Option("discrete_linear", each) for each in _LINEAR), Option("discrete_iql")],
    "mixed": [*(Option("linear", each) for each in _LINEAR), Option("iql"), Option("iql", _BOLD_IQL)],
}
#: An algorithm that does not keep limits by itself is tried at each of these prices on the limited columns.
_PRICES, _PRICES_BESIDE_SVG = ("0.3", "1", "3"), ("0.3", "3")
#: How wide the verdict's interval on a limit will be is not known in training, so one run keeps further inside.
_CAUTIOUS_SVG = Option("svg", {"policy.learn.limit_margin": "8"})


def options_for(
    actions: str, rewarded: bool, bandit: bool, has_models: bool, limited: bool = False, history: int = 0
) -> list[Option]:
    """The clone comes first. `has_models` is whether the log is in memory, and narrow enough for learned dynamics."""
    if not rewarded:
        return [Option(CLONE), Option("flow_bc")] if actions == "continuous" else [Option(CLONE)]
    options = (_FOR_BANDITS if bandit else _MODEL_FREE)[actions]
    needs_prices = limited and not (bandit and actions == "discrete" and has_models)
    if needs_prices:
        usual = options[-1 if bandit else 0].policy
        cautious, prices = ([_CAUTIOUS_SVG], _PRICES_BESIDE_SVG) if has_models else ([], _PRICES)
        options = [*cautious, *(Option(usual, {"offline.limit_price": price}, _SHORT_STEPS) for price in prices)]
    if has_models and (needs_prices or not bandit):
        options = [Option("svg"), *options]  # it takes the longest, so the others run beside it
    if history:  # a clone is left without, as it would learn to repeat its last action
        options = [replace(each, settings={**each.settings, "offline.history": str(history)}) for each in options]
    if bandit:
        return [replace(each, most_steps=_BANDIT_STEPS) for each in (Option(CLONE), *options)]
    return [Option(CLONE), *options, *[_BEST_EPISODES] * (has_models and not limited)]
