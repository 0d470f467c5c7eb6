"""Puts the rows of a table in order, by episode id and by step number or time."""

import numpy as np

from ding_ext.errors import DataError

_NAME_BOTH = "If one id serves several environments or sites, name both columns: --column episode=A,B."


def counts_steps(ids: np.ndarray, counter: np.ndarray) -> bool:
    """Say whether the numbers mostly go up by one within an episode, once they are sorted."""
    if not (counter % 1 == 0).all():
        return False
    order = np.lexsort((counter, ids))
    rises = np.diff(counter[order])[np.diff(ids[order]) == 0]
    return 2 * (rises == 1).sum() >= (rises != 0).sum()


def by_steps(ids: np.ndarray, counter: np.ndarray | None, ends: np.ndarray) -> np.ndarray:
    """Return the rows episode by episode. Step numbers, if they are such, order each one."""
    order = ids.argsort(kind="stable")
    if counter is None:
        return order
    by_step = np.lexsort((counter, ids))
    rises = np.diff(counter[by_step])[np.diff(ids[by_step]) == 0]
    if rises.all() and 2 * (rises == 1).sum() >= len(rises):
        return by_step
    logged = np.diff(counter[order])[(np.diff(ids[order]) == 0) & ~ends[order][:-1]]
    if (logged == 1).any() and np.isin(logged, (0, 1)).all() and 2 * (logged == 0).sum() >= len(logged):
        raise DataError(f"Rows of one episode share their step numbers. {_NAME_BOTH}")
    return order


def by_time(ids: np.ndarray, times: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the rows episode by episode, each in time. Rows that are in order between their end flags stay so."""
    order = ids.argsort(kind="stable")
    rises = np.diff(times[order])[(np.diff(ids[order]) == 0) & ~ends[order][:-1]]
    if (rises >= 0).all() and 4 * (rises == 0).sum() <= len(rises):
        return order
    if has_repeats(ids, times):
        raise DataError(f"Rows of one episode have the same time, so their order is not known. {_NAME_BOTH}")
    return np.lexsort((times, ids))


def has_repeats(ids: np.ndarray, times: np.ndarray) -> bool:
    order = np.lexsort((times, ids))
    return bool(((np.diff(ids[order]) == 0) & (np.diff(times[order]) == 0)).any())


def gaps_in(times: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """(N,) whether the wait for the following row is well over the usual one, also for rows that come unevenly."""
    waits = np.append(np.diff(times), 0)
    inner = waits[~ends & (waits > 0)]
    if not len(inner):
        return np.zeros(len(times), bool)
    usual = np.quantile(inner, 0.5, method="lower")
    spread = np.quantile(np.abs(inner - usual), 0.5, method="lower")
    return ~ends & (waits > usual + max(usual / 2, 10 * spread))
