"""Several sources in one batch: the columns that they must share, and the rows that each gives."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.recoding import in_shared_codes
from ding_ext.errors import SettingError
from ding_ext.spec.spec import MASK, NEXT_MASK

#: Any other column that only some sources have is left out. Without these an update would mean something else.
_NEVER_LEFT_OUT = ("obs", "action", "reward", "next_obs", "done", "weight", MASK, NEXT_MASK)


def kept_columns(names: Sequence[Collection[str]]) -> list[list[str]]:
    """For each source, of its own names."""
    return [[name for name in own if name in _NEVER_LEFT_OUT or all(name in each for each in names)] for own in names]


def alike(datasets: Sequence[OfflineDataset]) -> list[OfflineDataset]:
    """With the same columns, in the same codes. Sources that disagree are refused."""
    logs = [
        replace(each.log, columns={name: each.log.columns[name] for name in names})
        for each, names in zip(datasets, kept_columns([each.log.columns for each in datasets]), strict=True)
    ]
    logs = in_shared_codes(logs, [f"source {index}" for index in range(len(logs))])
    if len(times := [log.episode_times for log in logs if log.episode_times is not None]) == len(logs):
        all_times = np.sort(np.concatenate(times))
        logs = [replace(log, all_times=all_times) for log in logs]
    return [replace(dataset, log=log) for dataset, log in zip(datasets, logs, strict=True)]


def require_shares(shares: Sequence[float], sources: int) -> None:
    if len(shares) != sources:
        raise SettingError(f"The mix has {len(shares)} shares for {sources} source(s). Give one for each, in order.")


def rows_of_each(shares: Sequence[float], rows: int) -> list[int]:
    """Whole rows in those proportions, by the largest remainders."""
    exact = np.array(shares) / max(shares)
    exact *= rows / exact.sum()
    counts = np.floor(exact).astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: rows - counts.sum()]] += 1
    if not counts.all():
        raise SettingError(
            f"The share of source {counts.argmin()} is less than one of {rows} rows. Raise it, or the batch size."
        )
    return counts.tolist()
