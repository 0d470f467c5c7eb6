"""A camera's frames as a column. They are decoded as they are asked for, or once into a cache for training."""

import hashlib
import io
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as parquet
import torch

from ding_ext.atomic import atomically, cache_folder
from ding_ext.data.episodes.columns import Column
from ding_ext.errors import DataError, OfflineError, describe
from ding_ext.spec import images

#: To a frame that lies further ahead than this, seeking is quicker than decoding on.
_SEEK_SECONDS = 0.5
_MOST_THREADS, _SAMPLED_BYTES = 8, 1 << 16
#: Raised whenever the same clip would give other cached bytes.
_CACHE_VERSION = 2
#: A depth video holds codes of 12 bits.
_DEPTH_CODES = 1 << 12


def decoder() -> Any:
    try:
        import av
    except ImportError:
        raise DataError(
            "Its cameras are videos, which need PyAV: pip install 'ding-ext[video]'. "
            "Or pick the other keys, such as --column obs=observation.state."
        ) from None
    return av


@dataclass(frozen=True, eq=False)
class Clip(ABC):
    """One episode's frames of one camera."""

    path: Path
    #: Where each lies in the file.
    places: np.ndarray

    @abstractmethod
    def frames(self, places: np.ndarray) -> Iterator[np.ndarray]:
        """For each of these, which are in rising order: (height, width, 3) bytes, or (height, width, 1) depths."""

    @property
    def identity(self) -> bytes:
        """The same for a copy of the file, and cheap."""
        with self.path.open("rb") as file:
            return b"%d %d " % (self.path.stat().st_size, zlib.crc32(file.read(_SAMPLED_BYTES))) + self.places.tobytes()


@dataclass(frozen=True, eq=False)
class Video(Clip):
    """Its places are seconds. Each must have a frame within half a frame's time."""

    fps: float
    #: Of a depth video: the depth that each code stands for.
    depths: np.ndarray | None = None

    @property
    def identity(self) -> bytes:
        return super().identity + (b"" if self.depths is None else self.depths.tobytes())

    def frames(self, places: np.ndarray) -> Iterator[np.ndarray]:
        near = 0.5 / self.fps
        # As an open file of a fixed format, so that a playlist cannot lead the decoder to other files.
        with self.path.open("rb") as file, decoder().open(file, format="mp4") as container:
            stream, frame, decoded = container.streams.video[0], None, iter(list[Any]())
            stream.thread_count = 1
            for time in places.tolist():
                if frame is None or time - frame.time > _SEEK_SECONDS:
                    container.seek(max(int((time - near) / stream.time_base), 0), stream=stream)
                    frame = next(decoded := container.decode(stream), None)
                while frame is not None and frame.time <= time - near:
                    frame = next(decoded, None)
                if frame is None or frame.time > time + near:
                    raise DataError(f"{self.path} has no frame at {time:.3f} s. It may be cut off.")
                yield frame.to_ndarray(format="rgb24") if self.depths is None else self.depths[_codes(frame)]


def depths_of_codes(nearest: float, furthest: float, shift: float, logarithmic: bool) -> np.ndarray:
    """In millimetres, from limits in metres. Codes are evenly spaced in depth, or in the logarithm of depth + shift."""
    spaced = np.geomspace if logarithmic else np.linspace
    metres = spaced(nearest + shift, furthest + shift, _DEPTH_CODES) - shift
    return np.rint(1000 * metres).astype(np.float32)


def _codes(frame: Any) -> np.ndarray:
    """The first plane as it is stored, since a conversion to grey may rescale it."""
    lines = np.frombuffer(frame.planes[0], "<u2").reshape(frame.height, -1, 1)
    return lines[:, : frame.width]


@dataclass(frozen=True, eq=False)
class Stills(Clip):
    """PNG, JPEG or TIFF files in a column of a Parquet file. Its places are rows."""

    column: str
    #: What depths are multiplied by.
    depth_scale: float = 1

    @property
    def identity(self) -> bytes:
        return super().identity + self.column.encode() + (b"" if self.depth_scale == 1 else b" %g" % self.depth_scale)

    def frames(self, places: np.ndarray) -> Iterator[np.ndarray]:
        from PIL import Image

        with parquet.ParquetFile(self.path) as file:
            ends = np.cumsum([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
            for group in np.unique(owners := ends.searchsorted(places, "right")).tolist():
                cells = file.read_row_group(group, [self.column]).column(0)
                for row in (places[owners == group] - ends[group] + len(cells)).tolist():
                    content = io.BytesIO(cells[row].as_py()["bytes"])
                    yield self._pixels(Image.open(content, formats=["PNG", "JPEG", "TIFF"]))

    def _pixels(self, picture: Any) -> np.ndarray:
        """One channel of more than 8 bits is depth. A pixel with no reading is 0, as depth cameras have it."""
        if not picture.mode.startswith(("I", "F")):
            return np.asarray(picture.convert("RGB"))
        depths = np.asarray(picture).astype(np.float32)[..., None] * self.depth_scale
        return np.where(np.isfinite(depths), depths, np.float32(0))


class Frames(Column):
    on_disk = True

    def __init__(self, clips: Sequence[Clip]) -> None:
        self.clips, self.starts = clips, np.cumsum([0, *(len(clip.places) for clip in clips)])
        #: One frame's, as it is stored.
        self._stored: tuple[int, ...] | None = None
        first = next(self.decoded(clips[0], np.zeros(1, int)))
        self._stored = first.shape
        self.dtype = first.dtype
        self.shape = (int(self.starts[-1]), *self._stored)
        self.nbytes = len(self) * self.row_bytes
        self._cached: dict[int, Column] = {}

    def take(self, rows: np.ndarray) -> torch.Tensor:
        values = np.empty((rows.size, *self.shape[1:]), self.dtype)
        owners = self.starts.searchsorted(flat := rows.reshape(-1), "right") - 1
        for owner in np.unique(owners).tolist():
            slots = np.flatnonzero(owners == owner)
            self._fill(values, slots, owner, flat[slots] - self.starts[owner])
        return torch.from_numpy(values.reshape(rows.shape + self.shape[1:]))

    def _fill(self, values: np.ndarray, slots: np.ndarray, clip: int, steps: np.ndarray) -> None:
        order = np.argsort(steps)
        for slot, frame in zip(slots[order], self.decoded(self.clips[clip], steps[order]), strict=True):
            values[slot] = frame

    def decoded(self, clip: Clip, steps: np.ndarray) -> Iterator[np.ndarray]:
        try:
            for frame in clip.frames(clip.places[steps]):
                if frame.shape != (self._stored or frame.shape):
                    raise DataError(f"{clip.path} has frames of {frame.shape}, and the first video of {self._stored}.")
                yield frame
        except OfflineError:
            raise
        except Exception as error:
            raise DataError(f"{clip.path} cannot be decoded, and may be cut off ({describe(error)}).") from error

    def shrunk(self, factor: int) -> Column:
        if factor not in self._cached:
            self._cached[factor] = _Cached(self, factor)
        return self._cached[factor]

    @cached_property
    def identities(self) -> list[bytes]:
        return [clip.identity for clip in self.clips]

    def checksum(self) -> int:
        return zlib.crc32(b"".join(self.identities))


class _Cached(Frames):
    """A file of raw frames for each clip. They are read and not mapped, so that memory does not grow with the log."""

    def __init__(self, whole: Frames, factor: int) -> None:
        self._whole, self._factor, self.clips, self.starts = whole, factor, whole.clips, whole.starts
        self.shape = (len(whole), whole.shape[1] // factor, whole.shape[2] // factor, whole.shape[3])
        self.dtype = whole.dtype
        self.nbytes = len(self) * self.row_bytes
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
            try:
                self._files = list(pool.map(self._file, self.clips, whole.identities))
            finally:
                pool.shutdown(cancel_futures=True)

    def _file(self, clip: Clip, identity: bytes) -> Path:
        key = f"{_CACHE_VERSION} {self._factor} {clip.path.resolve()} {clip.path.stat().st_mtime_ns}"
        path = cache_folder("frames") / hashlib.sha256(os.fsencode(key) + identity).hexdigest()[:32]
        if not path.is_file() or path.stat().st_size != len(clip.places) * self.row_bytes:
            with atomically(path) as draft, draft.open("wb") as file:
                for frame in self._whole.decoded(clip, np.arange(len(clip.places))):
                    file.write(np.ascontiguousarray(images.shrunk(frame[None], self._factor)).data)
        return path

    def _fill(self, values: np.ndarray, slots: np.ndarray, clip: int, steps: np.ndarray) -> None:
        size = self.row_bytes
        with self._files[clip].open("rb", buffering=0) as file:
            for slot, step in zip(slots.tolist(), steps.tolist(), strict=True):
                file.seek(step * size)
                if file.readinto(values[slot].data) != size:
                    raise DataError(
                        f"{self._files[clip]}, a cache of frames, was cut off. Start again to make it anew."
                    )

    def shrunk(self, factor: int) -> Column:
        return self._whole.shrunk(self._factor * factor)

    def checksum(self) -> int:
        return self._whole.checksum()
