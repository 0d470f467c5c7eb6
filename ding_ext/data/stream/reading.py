"""Decodes the files of a stream ahead of their use, and hands them over in the order asked for."""

from __future__ import annotations

from concurrent import futures

from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.stream.decoding import Decoded, Decoder
from ding_ext.data.stream.sequence import FileSequence
from ding_ext.data.stream.workers import Workers
from ding_ext.errors import RunError


class Reading:
    """Files are known by their place in the stream's one sequence."""

    def __init__(self, stream: FileSequence, wanted: ViewSpec | None = None, timeout: float | None = None) -> None:
        self._stream, self._timeout = stream, timeout
        self._decoder = Decoder(stream._read, stream._read_augmented, stream._make_transform, wanted)
        self._workers: Workers | None = None
        self._ahead: dict[int, futures.Future[Decoded]] = {}

    def __call__(self, place: int, stride: int) -> Decoded:
        """The caller is expected to ask for `place + stride` next."""
        stream = self._stream
        if not stream._workers:
            return self._decoder(stream._task(place), alone=False)
        self._workers = self._workers or Workers(self._decoder, stream._workers)
        # A whole group is decoded while the one before it is used.
        for coming in range(place, place + stride * (max(stream._group, stream._workers) + 1), stride):
            if coming not in self._ahead and coming < stream._end:
                self._ahead[coming] = self._workers.submit(stream._task(coming))
        try:
            return self._ahead.pop(place).result(self._timeout)
        except futures.TimeoutError:
            path = stream._task(place).path
            raise RunError(
                f"Reading {path} takes over {self._timeout:g} s. If that is right, raise offline.timeout."
            ) from None

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers, self._ahead = None, {}
