"""What each label, and each stretch of a number's range, adds to the limited columns. Exploration is planned by it.

A ridge regression explains a step's limited values by its action, by the actions of the steps before, whose effect may
come late, and by the state before all those. An action's effect is that of keeping to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from sklearn.linear_model import Ridge

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.models.ranges import sample_of
from ding_ext.spec.action_form import ActionForm
from ding_ext.spec.objective import LIMITED

BINS = 8
_EARLIER_STEPS, _MOST_ROWS, _MOST_VALUES = 20, 50_000, 1 << 21


class Usage(NamedTuple):
    #: (levels, limits): what taking a level adds to each column's mean a step. The parts' levels lie in a row.
    effects: np.ndarray
    #: (limits,) the most that the effects of an action's parts may add up to.
    room: np.ndarray
    #: (parts,) the number of each part's levels.
    counts: np.ndarray

    @classmethod
    def fit(
        cls,
        dataset: OfflineDataset,
        form: ActionForm,
        bounds: tuple[np.ndarray, np.ndarray],
        states: Callable[[np.ndarray], np.ndarray],
    ) -> Usage:
        """A number's levels are equal bins between its `bounds`. `states` gives the features of some transitions."""
        log, (low, high) = dataset.log, bounds
        rows = sample_of(dataset, min(_MOST_ROWS, _MOST_VALUES // max(states(np.zeros(1, int)).size, 1)))
        places, counts = dataset.log_rows(rows), np.array([len(labels) or BINS for labels in form.labels])
        earlier = np.minimum(places - log.starts[log.episode_of(places)], _EARLIER_STEPS)

        def taken(lag: int) -> sparse.csr_array:
            """(rows, levels) flags for the action that many steps before."""
            (real,) = np.nonzero(earlier >= lag)
            levels = form.form_of(log.columns["action"].take(places[real] - lag).cpu().numpy())
            bins = (levels - low) / np.where(high > low, high - low, 1) * BINS
            levels[:, form.numbers] = bins[:, form.numbers].clip(0, BINS - 1)
            cells = real.repeat(len(counts)), (levels.astype(np.int64) + counts.cumsum() - counts).ravel()
            return sparse.csr_array((np.ones(levels.size), cells), (len(rows), counts.sum()))

        now = taken(0)
        before = sum((taken(lag) for lag in range(1, earlier.max() + 1)), 0 * now) / max(earlier.mean(), 1)
        state = states(rows - earlier).astype(np.float64)
        state = np.nan_to_num((state - np.nanmean(state, 0)) / np.nanstd(state, 0), posinf=0, neginf=0).clip(-5, 5)
        inputs = sparse.hstack([now, before, sparse.csr_array(np.c_[state, earlier / _EARLIER_STEPS])], "csr")
        limited = log.columns[LIMITED].take(places).cpu().numpy().astype(np.float64)
        weights = np.ones(len(rows)) if log.weights is None else log.weights[places] + 1e-9
        slopes = Ridge(0.1, solver="lsqr", tol=1e-8).fit(inputs, limited, weights).coef_.reshape(limited.shape[1], -1).T
        own, late = slopes[: counts.sum()], slopes[counts.sum() : 2 * counts.sum()]
        rest = np.average(limited - now @ own - before @ late, 0, weights)
        effects = own + late * min(earlier.mean(), 1)
        return cls(effects, np.array([limit.most for limit in log.spec.objective.limits]) - rest, counts)

    def chances(self, even: list[np.ndarray]) -> list[np.ndarray] | None:
        """Each part's chances of its levels: as large a share of the `even` ones as keeps the limits, with the rest on
        levels that use little. A level with no even chance gets none. None if no choice keeps the limits.
        """
        flat, parts = np.concatenate(even), len(even)
        known = [
            each[: len(own)] for each, own in zip(np.split(self.effects, self.counts.cumsum()), even, strict=False)
        ]
        effects = np.concatenate(
            [
                np.pad(each, ((0, len(own) - len(each)), (0, 0)), "maximum")
                for each, own in zip(known, even, strict=True)
            ]
        )
        if (flat @ effects <= self.room).all():
            return even
        scale = np.abs(effects).max(0) + 1e-30
        sums = sparse.block_diag([np.ones((1, len(each))) for each in even])
        found = linprog(
            np.append(-1, np.zeros(len(flat))),
            (np.vstack([flat @ effects, effects]) / scale).T,
            self.room / scale,
            sparse.hstack([np.ones((parts, 1)), sums]),
            np.ones(parts),
            [(0, 1), *((0, float(each > 0)) for each in flat)],
        )
        if not found.success:
            return None
        chances = np.split((found.x[0] * flat + found.x[1:]).clip(0), np.cumsum([len(each) for each in even])[:-1])
        return [each / each.sum() for each in chances]
