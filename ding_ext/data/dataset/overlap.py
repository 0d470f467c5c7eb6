"""Which episodes of a new log are those of an old one, going by their hashes.

Where episodes repeat by chance, as in an A/B test, equal content proves nothing, and dropping it would leave only
the rare outcomes. So the logs must first show that they overlap, by their times, their order or their counts. Episodes
are then paired in a way that does not select on the outcome.
"""

from dataclasses import dataclass, replace

import numpy as np

from ding_ext.data.dataset.hashes import Hashes, windows

#: In place of an index into the old log: an episode that is not there, and one that may be.
NEW, UNSURE = -1, -2
#: The largest probability that counts as no coincidence.
_CHANCE = 1e-4
#: Hashes identify episodes if at most one in this many is a repeat.
_ONE_IN = 500
#: A content that the two logs have this often is common.
_COMMON = 10
_SHORTEST_RUN, _MOST_RUNS = 32, 3
#: Between points, in units of the columns' spread: what float32 resolves, and the most that rounding explains.
_NEAR, _FAR = 1e-7, 0.05
_MOST_WITNESSES = 1 << 14


@dataclass(frozen=True)
class OldLog:
    #: (E,) in the log's order, with the episodes that were held out.
    contents: np.ndarray
    trained: np.ndarray
    #: (E,) hashes of something that precedes the outcome: the time if `timed`, or else the first observation.
    tags: np.ndarray
    timed: bool
    #: (E, 2, 3) as in `Hashes`.
    points: np.ndarray

    def __getitem__(self, episodes: np.ndarray) -> "OldLog":
        return OldLog(
            self.contents[episodes], self.trained[episodes], self.tags[episodes], self.timed, self.points[episodes]
        )

    def aligned(self, new: Hashes) -> tuple["OldLog", np.ndarray, np.ndarray | None]:
        """This log and the new one's contents and tags, with one hash for values that differ only by rounding."""
        own_contents, contents = _merged(self.contents, self.points[:, 0], new.contents, new.points[:, 0])
        own_tags, tags = self.tags, new.times
        if not self.timed:
            own_tags, tags = _merged(self.tags, self.points[:, 1], new.starts, new.points[:, 1])
        return replace(self, contents=own_contents, tags=own_tags), contents, tags

    def places_of(self, contents: np.ndarray, tags: np.ndarray | None) -> np.ndarray:
        """For each new episode its index here, NEW or UNSURE."""
        if tags is not None and not self.timed and _identify(self.tags, tags):
            places = self._looked_up(self.tags, tags)
            if (places >= 0).sum() >= np.isin(contents, self.contents).sum():  # or else rounding has blurred the tags
                return places
        if _identify(self.contents, contents):
            places = self._looked_up(self.contents, contents)
            if tags is None or not self.timed:
                return places
            on_time = (places >= 0) & (self.tags[places] == tags)
            if 2 * on_time.sum() >= (places >= 0).sum():  # or else customers have come again, or the clock differs
                return np.where(on_time, places, NEW)
        if np.array_equal(self.contents, contents):
            return np.arange(len(contents))
        if tags is not None and self.timed and self._agrees_at_shared_times(contents, tags):
            here, there = np.flatnonzero(np.isin(self.tags, tags)), np.isin(tags, self.tags)
            shared = replace(self, contents=self.contents ^ self.tags)[here]
            places = np.full(len(tags), NEW)
            places[there] = _within(here, shared.by_counts((contents ^ tags)[there], tags[there], overlaps=True))
            return places
        overlaps = False
        for pool in (np.arange(len(self.contents)), np.flatnonzero(self.trained)):
            places, is_whole = _by_order(self.contents[pool], contents)
            if is_whole:
                return _within(pool, places)
            overlaps |= bool((places >= 0).any())
        return self.by_counts(contents, tags, overlaps)

    def _looked_up(self, own: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return _paired(own, np.argsort(~self.trained, kind="stable"), keys, reuse=True)

    def _agrees_at_shared_times(self, contents: np.ndarray, times: np.ndarray) -> bool:
        """Equal times are not enough: another site has the same dates, and sequence numbers may start again."""
        values, own, theirs = _counts(self.tags, times)
        alike = values[own == theirs]
        return len(alike) > 0 and _related(self.contents[np.isin(self.tags, alike)], contents[np.isin(times, alike)])

    def by_counts(self, contents: np.ndarray, tags: np.ndarray | None, overlaps: bool) -> np.ndarray:
        """Equal episodes are interchangeable, so only how many of each were trained on has to be right."""
        shuffled = np.random.default_rng(0).permutation(len(self.contents))
        held, trained = shuffled[~self.trained[shuffled]], shuffled[self.trained[shuffled]]
        for pool, is_shown in ((held, False), (trained, overlaps), (shuffled, overlaps)):  # a sample of one of these
            places = _paired(self.contents, pool, contents)
            if (places >= 0).all() and (is_shown or _related(self.contents[pool], contents)):
                share = self.trained[pool].mean()
                if (self.trained[places].mean() - share) ** 2 <= 25 * share * (1 - share) / len(places):
                    return places
        overlaps = overlaps or _related(self.contents[trained], contents)
        every = np.append(trained, held)
        for pool in [every] if tags is None else [every, every[np.isin(self.tags[every], tags)]]:  # it may be filtered
            places, expected = _paired(self.contents, pool, contents), pool[self.trained[pool]]
            if len(expected) and np.isin(expected, places).all():
                _, own, theirs = _counts(self.contents[expected], contents)
                if overlaps or _are_too_alike(own, theirs) or _related(self.contents, contents):
                    return places
        # Some of the old episodes among new ones. Content would select on the outcome, and tags do not.
        suspect = np.ones(len(contents), bool) if tags is None else np.isin(tags, self.tags[trained])
        return np.where(suspect & overlaps, UNSURE, NEW)


def _merged(old: np.ndarray, own: np.ndarray, new: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both logs' hashes, made equal where one's point is the other's moved by rounding.

    This is a ratio test. For an unrelated point, the distance to the nearest old point is under r times that to the
    next with a probability of at most r, plus what clusters add, which the old points show among themselves. Too many
    low ratios prove an overlap, and give the size of the rounding errors.
    """
    from scipy.spatial import KDTree
    from scipy.special import bdtrc

    old_keys, old_firsts, old_copies = np.unique(old, return_index=True, return_inverse=True)
    keys, firsts, copies = np.unique(new, return_index=True, return_inverse=True)
    if not len(unknown := np.flatnonzero(~np.isin(keys, old_keys, assume_unique=True))):
        return old, new
    own, theirs = own[old_firsts], theirs[firsts]
    tree = KDTree(own, balanced_tree=False)
    distances, nearest = tree.query(theirs[unknown], 2, distance_upper_bound=_FAR)
    distances = distances.clip(_NEAR, _FAR)
    ratios = np.divide(*distances.T)
    usual = np.sort(np.divide(*tree.query(own[:_MOST_WITNESSES], [2, 3])[0].clip(_NEAR, _FAR).T))
    chances = (ratios + 2 * usual.searchsorted(ratios, "right") / len(usual)).clip(max=1)
    order = chances.argsort()
    claims = order[np.sort(np.unique(nearest[order, 0], return_index=True)[1])]  # each old point counts once
    tails = bdtrc(np.arange(len(claims)), len(unknown), chances[claims])
    if tails.min() > _CHANCE / len(unknown):
        return old, new
    sure = chances < 1 / _ONE_IN
    keys[unknown[sure]] = old_keys[nearest[sure, 0]]
    # Rounding may make several old points one. They then repeat, as they would if the old log had been rounded too.
    tolerance = 3 * np.quantile(distances[claims[: len(claims) - tails[::-1].argmin()], 0], 0.9)
    moved, rounded = KDTree(theirs, balanced_tree=False).query(own, distance_upper_bound=tolerance)
    return np.where(moved < tolerance, keys.take(rounded, mode="clip"), old_keys)[old_copies], keys[copies]


def _by_order(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, bool]:
    """The places that shared runs of episodes give. A run counts if it is twice as long as any that `old` repeats.

    Also whether those are all of the overlap. A few short runs are only what is left of a log that was filtered.
    """
    width = _SHORTEST_RUN
    while len(np.unique(halves := windows(old, width // 2))) < len(halves):
        width *= 2
    runs, places = windows(old, width), np.full(len(new), NEW)
    found = _paired(runs, np.arange(len(runs)), windows(new, width), reuse=True)
    if not len(firsts := np.flatnonzero(found >= 0)):
        return places, False
    later = np.arange(firsts[0], len(new))
    latest = firsts[firsts.searchsorted(later, "right") - 1]
    places[later] = np.where(later - latest < width, found[latest] + later - latest, NEW)
    count = 1 + np.count_nonzero((np.diff(firsts) != 1) | (np.diff(found[firsts]) != 1))
    if (places >= 0).all() or (count <= _MOST_RUNS and len(firsts) >= 2 * width * count):
        return places, True
    # With a row deleted here and there, what lies between the runs and just beside them is old too.
    around = places[max(firsts[0] - 4 * width, 0) : firsts[-1] + 5 * width]
    around[around == NEW] = UNSURE
    return places, bool((around >= 0).mean() > 0.8 and count > _MOST_RUNS)


def _within(pool: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.where(places < 0, places, pool[places.clip(0)])


def _identify(old: np.ndarray, new: np.ndarray) -> bool:
    """A short log has too few episodes to show repeats, so then the new one must have none either."""
    witnesses = [old] if len(old) >= _ONE_IN else [old, new]
    return all(_ONE_IN * (len(each) - len(np.unique(each))) <= len(each) for each in witnesses)


def _counts(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    values, kinds = np.unique(np.append(old, new), return_inverse=True)
    own, theirs = (np.bincount(each, minlength=len(values)) for each in np.split(kinds, [len(old)]))
    return values, own, theirs


def _related(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether two multisets are more alike than independent samples would be."""
    _, own, theirs = _counts(old, new)
    both = own + theirs
    if (own == theirs).all() or _is_inside(own, theirs) or _is_inside(theirs, own):
        return True
    # Of contents that occur twice, chance splits at most 2 sqrt(ab) between the logs, even if the process has drifted.
    a, split, b = np.sqrt(np.bincount(own[both == 2], minlength=3))  # as roots, counts have a deviation of 1/2
    return bool(split - 2 > np.sqrt(2 * (a + 1) * (b + 1))) or _are_too_alike(own, theirs)


def _are_too_alike(own: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether the counts of common contents differ by less than sampling noise: a chi-squared test's lower tail."""
    from scipy.special import chdtr

    both = own + theirs
    own, both = own[both >= _COMMON], both[both >= _COMMON]
    if len(both) < 2 or not 0 < (share := own.sum() / both.sum()) < 1:
        return False
    squares = (own - share * both) ** 2 + 0.25  # whole numbers may be in exact proportion by luck
    return bool(chdtr(len(both) - 1, (squares / both).sum() / (share * (1 - share))) < _CHANCE)


def _is_inside(part: np.ndarray, whole: np.ndarray) -> bool:
    """Whether `whole` has at least as many of each content, and is not so much larger that it would anyway."""
    from scipy.special import bdtr

    if not part.any() or (part > whole).any():
        return False
    both = part + whole
    return bool(bdtr(both // 2, both, part.sum() / both.sum()).prod() < _CHANCE)


def _paired(old: np.ndarray, pool: np.ndarray, new: np.ndarray, reuse: bool = False) -> np.ndarray:
    """Pair the nth copy of a hash in `new` with its nth among the `pool` of places, or with `reuse` its first."""
    if not len(pool):
        return np.full(len(new), NEW)
    pool, order = pool[old[pool].argsort(kind="stable")], new.argsort(kind="stable")
    own, keys = old[pool], new[order]
    at = own.searchsorted(keys) + (0 if reuse else np.arange(len(keys)) - keys.searchsorted(keys))
    places = np.empty(len(new), np.int64)
    places[order] = np.where(at < own.searchsorted(keys, "right"), pool.take(at, mode="clip"), NEW)
    return places
