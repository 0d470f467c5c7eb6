"""What a policy with `offline.history` must know of its log, to find and encode a row's earlier steps.

A batch of histories is a dict, in the log's units. `obs` and `action` are (B, N, ...), oldest first, and `length` is
(B,): only the last that many steps are real. The others lie before the episode's start.
"""

from dataclasses import dataclass

HISTORY, NEXT_HISTORY = "history", "next_history"


@dataclass(frozen=True)
class HistorySpec:
    #: The table's columns that tell episodes apart, and those that order their rows.
    episode: tuple[str, ...] = ()
    step: tuple[str, ...] = ()
    #: (role, column) for each flag that ends or begins an episode.
    flags: tuple[tuple[str, str], ...] = ()
    #: Whether no two rows of one id have the same step. Otherwise only the table's own order says which came first.
    distinct_steps: bool = True
    #: If the log is cut where it falls silent: a longer wait between two rows begins a new episode.
    longest_wait: float | None = None
    #: How the step column wrote dates such as 01/02/2025, if it showed that.
    day_first: bool | None = None
    #: Whether each row holds the action that led to it.
    lagged: bool = False
    #: The number of discrete actions, which the policy sees as one-hot vectors.
    labels: int = 0
