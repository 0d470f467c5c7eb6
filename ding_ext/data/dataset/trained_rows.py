"""Recognises the rows that trained a policy, in whichever file, format and order they come back."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset.hashes import Hashes, windows
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.overlap import NEW, UNSURE, OldLog
from ding_ext.data.episodes.log import Log, rows_of
from ding_ext.spec.spec import Spec, from_json

#: Of a longer log, the episodes with the lowest tags are kept.
_MOST_EPISODES = 1 << 19
_FEWEST_LANDMARKS, _MOST_LANDMARKS, _WIDEST_LANDMARK = 30, 1 << 14, 64
_ANY_TAG = 2**32 - 1


@dataclass(frozen=True, eq=False)
class TrainedRows:
    #: The policy's. Every log is hashed in its codes and its order of features.
    spec: Spec
    #: Logs with no episode in common, each with the highest tag that was kept of it.
    logs: tuple[tuple[OldLog, int], ...] = ()
    #: By their width, hashes of runs of rows inside trained episodes. They find episodes that were cut differently.
    landmarks: dict[int, np.ndarray] = field(default_factory=dict)
    #: Of the datasets, so that none is added twice.
    checksums: tuple[str, ...] = ()
    #: False if other rows, such as a stream's or an environment's, have trained the policy too.
    complete: bool = True
    #: Those of the first log, as in `Hashes`.
    scales: np.ndarray | None = None

    def fresh(self, dataset: OfflineDataset) -> np.ndarray:
        """(episodes,) whether each of the dataset's episodes has no row that trained the policy.

        One that cannot be told from those is not fresh either. Cut an endless log into stretches first.
        """
        episodes, copies = _originals(dataset.log, dataset.episode_numbers)
        new = Hashes.of(dataset.recoded(self.spec, may_omit=True).log, episodes, self.scales)
        fresh = np.ones(len(episodes), bool)
        for (log, _), places in zip(self.logs, self._places(new), strict=True):
            fresh &= np.where(places < 0, places == NEW, ~log.trained[places.clip(0)])
        owners = np.repeat(np.arange(len(episodes)), new.lengths)
        for width, known in self.landmarks.items():
            found = np.flatnonzero(np.isin(_runs(new, width), known))
            fresh[owners[found]] = fresh[owners[found + width - 1]] = False
        return fresh[copies]

    def including(self, dataset: OfflineDataset) -> "TrainedRows":
        """With that dataset's rows too. The rest of its log is kept as held out, which tells chance from overlap."""
        if (checksum := dataset.checksum()) in self.checksums:
            return self
        episodes, copies = _originals(dataset.log, np.arange(len(dataset.log.sizes)))
        new, trained = Hashes.of(dataset.recoded(self.spec).log, episodes, self.scales), np.zeros(len(episodes), bool)
        trained[copies[np.asarray(dataset.passed_over, int)]] = trained[copies[dataset.episode_numbers]] = True
        logs, unknown = [], np.ones(len(episodes), bool)
        for (log, highest), places in zip(self.logs, self._places(new), strict=True):
            again = np.isin(np.arange(len(log.trained)), places[trained])
            logs.append((replace(log, trained=log.trained | again), highest))
            unknown &= places < 0
        tags = new.starts if new.times is None else new.times
        added = OldLog(new.contents, trained, tags, new.times is not None, new.points)
        if (added := added[unknown]).trained.any():
            highest = int(np.sort(added.tags)[_MOST_EPISODES]) if len(added.tags) > _MOST_EPISODES else _ANY_TAG
            logs.append((added[added.tags <= highest], highest))
        width, found = _landmarks(new, trained)
        landmarks = {width: np.union1d(found, self.landmarks.get(width, found))} if len(found) else {}
        landmarks, checksums = {**self.landmarks, **landmarks}, (*self.checksums, checksum)
        return replace(self, logs=tuple(logs), landmarks=landmarks, checksums=checksums, scales=new.scales)

    def _places(self, new: Hashes) -> list[np.ndarray]:
        """In each of the logs. Episodes that one has are not looked for in the next."""
        found, open_ = [], np.ones(len(new.contents), bool)
        for stored, highest in self.logs:
            log, contents, tags = stored.aligned(new)
            places = np.full(len(open_), NEW)
            chosen = open_ if tags is None else open_ & (tags <= highest)
            if highest < _ANY_TAG and tags is not None and not log.timed and not np.array_equal(tags, new.starts):
                chosen = open_ & np.isin(tags, log.tags)  # a rounded tag does not tell whether its episode was kept
            if chosen.any():
                places[chosen] = log.places_of(contents[chosen], None if tags is None else tags[chosen])
            if highest < _ANY_TAG and (log.trained[places[places >= 0]].any() or (places == UNSURE).any()):
                places[open_ if tags is None else open_ & ~chosen] = UNSURE
            open_ = open_ & (places < 0)
            found.append(places)
        return found

    def state(self) -> dict[str, Any]:
        logs = [
            {
                "hashes": torch.tensor(np.stack([log.contents, log.tags]).view(np.int32)),
                "points": torch.tensor(log.points),
                "held_out": torch.tensor(np.packbits(~log.trained)),
                "timed": log.timed,
                "highest_tag": highest,
            }
            for log, highest in self.logs
        ]
        landmarks = {width: torch.tensor(known.view(np.int64)) for width, known in self.landmarks.items()}
        plain = {"schema": self.spec.to_json(), "checksums": list(self.checksums), "complete": self.complete}
        return {**plain, "logs": logs, "landmarks": landmarks, "scales": torch.tensor(self.scales)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "TrainedRows":
        logs = []
        for each in state["logs"]:
            contents, tags = each["hashes"].numpy().view(np.uint32)
            trained = np.unpackbits(each["held_out"].numpy(), count=len(tags)) == 0
            logs.append(
                (OldLog(contents, trained, tags, each["timed"], each["points"].numpy()), int(each["highest_tag"]))
            )
        landmarks = {int(width): known.numpy().view(np.uint64) for width, known in state["landmarks"].items()}
        spec, checksums = from_json(state["schema"]), tuple(state["checksums"])
        return cls(spec, tuple(logs), landmarks, checksums, state["complete"], state["scales"].numpy())


def _originals(log: Log, episodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those that are no copy of another, and each episode's place among them."""
    if log.copy_of is None:
        return episodes, np.arange(len(episodes))
    _, firsts, places = np.unique(log.copy_of[episodes], return_index=True, return_inverse=True)
    return episodes[firsts], places


def _runs(hashes: Hashes, width: int) -> np.ndarray:
    """An observation that identifies its row serves alone, so that a reward may be corrected later."""
    return hashes.states if width == 1 else windows(hashes.rows, width)


def _landmarks(hashes: Hashes, trained: np.ndarray) -> tuple[int, np.ndarray]:
    """The least width at which runs of rows do not recur by chance, and evenly spread runs with the first and last."""
    lengths, width = hashes.lengths, 1
    while width < min(lengths.max(), _WIDEST_LANDMARK + 1):
        runs = _runs(hashes, width)
        values, counts = np.unique(runs, return_counts=True)
        lone = values[counts == 1]
        if len(lone) >= max(len(runs) / 2, _FEWEST_LANDMARKS) and 1000 * (counts == 2).sum() <= len(lengths):
            inside = (lengths - width + 1).clip(0) * trained
            firsts, stride = lengths.cumsum() - lengths, inside.sum() // _MOST_LANDMARKS + 1
            long = inside >= 4 * stride
            chosen = np.r_[rows_of(firsts, inside)[::stride], firsts[long], (firsts + inside - 1)[long]]
            return width, np.setdiff1d(runs[chosen], values[counts > 1])
        width *= 2
    return width, np.zeros(0, np.uint64)
