"""Notices a node that fails, dies, freezes or hangs, and brings the whole job to an end that names it.

A torch.distributed call waits for ever on a frozen node, and does not name a dead one. So a thread on each node
trades signs of life with node 0, and the first to know of trouble declares a verdict that reaches all.
"""

import contextlib
import multiprocessing
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ding_ext.distributed.link import Link
from ding_ext.distributed.roster import Roster

_BEAT = 0.5
#: After a verdict, how long the main thread has to raise it before the process is ended.
_GRACE = 5.0
#: After a request to stop, how long the learners have to finish their step and save.
_TIME_TO_SAVE = 20.0


@dataclass
class _Activity:
    progress: int = -1
    waiting: bool = False
    place: str = ""
    heard: float = field(default_factory=time.monotonic)
    #: When the main thread last advanced, and when it last advanced or was waiting for another node.
    advanced: float = field(default_factory=time.monotonic)
    excused: float = field(default_factory=time.monotonic)


class Watchdog:
    def __init__(self, node: int, roster: Roster, links: dict[int, Link], silence: float) -> None:
        #: The main thread counts its steps in `progress`, and sets `waiting` while it waits for another node.
        self.progress = 0
        self.waiting = False
        #: Whether its GPU waits for the other learners. The main thread then stalls wherever it next reads a value.
        self.exchanging: Callable[[], bool] = lambda: False
        #: How long a main thread may do neither.
        self.patience = max(300.0, silence)
        #: Why the job should save and stop, once any node has asked.
        self.stop_reason: str | None = None
        self.verdict: str | None = None
        #: Called once with a verdict, to free the threads that wait for other nodes.
        self.on_verdict: Callable[[], None] = lambda: None
        self._node, self._members, self._links, self._silence = node, roster.members, dict(links), silence
        self._activity = {peer: _Activity() for peer in (node, *links)}
        self._main = threading.get_ident()
        self._launcher = multiprocessing.parent_process()
        self._orphaned_at: float | None = None
        self._declared, self._closed, self._lock = threading.Event(), threading.Event(), threading.Lock()
        self._stop_shared = False
        self._thread = threading.Thread(target=self._run, name="ding_ext-watch", daemon=True)
        self._thread.start()

    def declare(self, verdict: str, frozen: int | None = None) -> None:
        with self._lock:
            if self.verdict is not None:
                return
            self.verdict = verdict
        self._tell(verdict=verdict, frozen=frozen)
        if _in_ditasks_pool():
            # ditask's pool reports one error only, and for a worker that died that is "died unexpectedly".
            print(f"error: {verdict}", file=sys.stderr, flush=True)
        if frozen is not None and frozen != self._node:
            member = self._members[frozen]
            if member.host == self._members[self._node].host:  # it cannot leave by itself
                with contextlib.suppress(OSError):
                    os.kill(member.pid, signal.SIGKILL)
        self._declared.set()
        self.on_verdict()

    def await_verdict(self) -> str | None:
        """For a node whose call to a peer has failed: the reason is usually a moment behind."""
        self._declared.wait(_GRACE - 1)
        return self.verdict

    def close(self, finished: bool) -> None:
        if _in_ditasks_pool():
            _exit_with_the_pool()
        self._closed.set()
        self._thread.join(2 * _BEAT + 5)  # first, or it would take a peer's answer to our goodbye for a death
        if finished:
            self._tell(bye=True)
        for link in self._links.values():
            link.close()

    def _tell(self, **message: Any) -> None:
        for link in list(self._links.values()):
            link.send(**message)

    def _run(self) -> None:
        last_beat = time.monotonic()
        while self.verdict is None and not self._closed.is_set():
            ready = select.select(list(self._links.values()), [], [], _BEAT / 2)[0]
            for peer in [peer for peer, link in self._links.items() if link in ready]:
                self._read(peer)
            now = time.monotonic()
            if now - last_beat > 10 * _BEAT:  # this process was suspended itself, and cannot judge the gap
                self._activity = {peer: _Activity() for peer in self._activity}
            if now - last_beat >= _BEAT:
                last_beat = now
                self._beat(now)
        if not self._closed.wait(_GRACE):
            print(f"error: {self.verdict}", file=sys.stderr, flush=True)
            os._exit(1)

    def _read(self, peer: int) -> None:
        messages = self._links[peer].receive()
        if messages is None:
            self.declare(f"{self._name(peer)} died: it was killed, crashed or lost its connection.")
        for message in messages or []:
            if "verdict" in message:
                self.declare(message["verdict"], message["frozen"])
            elif "stop" in message:
                self.stop_reason = self.stop_reason or message["stop"]
            elif "bye" in message:
                self._links.pop(peer).close()
                del self._activity[peer]
                return
            else:
                self._record(peer, **message)

    def _record(self, node: int, progress: int, waiting: bool, place: str) -> None:
        activity, now = self._activity[node], time.monotonic()
        if progress != activity.progress:
            activity.advanced = now
        if progress != activity.progress or waiting:
            activity.excused = now
        activity.progress, activity.waiting, activity.place, activity.heard = progress, waiting, place, now

    def _beat(self, now: float) -> None:
        frame = sys._current_frames().get(self._main)
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"
        waiting = self.waiting or self.exchanging()
        self._tell(progress=self.progress, waiting=waiting, place=place)
        self._record(self._node, self.progress, waiting, place)
        self._watch_launcher(now)
        if self.stop_reason is not None and not self._stop_shared:
            self._stop_shared = True
            self._tell(stop=self.stop_reason)
        for node, activity in self._activity.items():
            if now - activity.heard > self._silence:
                self.declare(f"{self._name(node)} froze: it gave no sign of life for {self._silence:g} s.", node)
        if self._node == 0:
            self._judge_progress(now)

    def _judge_progress(self, now: float) -> None:
        advice = "If it only needs longer, raise offline.timeout."
        for node, activity in self._activity.items():
            if activity.heard - activity.excused > self.patience:
                self.declare(
                    f"{self._name(node)} hangs: no progress for {self.patience:g} s, at {activity.place}. {advice}"
                )
        if all(each.waiting and each.heard - each.advanced > self.patience + 2 for each in self._activity.values()):
            self.declare(f"All nodes have waited for each other for {self.patience:g} s. Do they run the same script?")

    def _watch_launcher(self, now: float) -> None:
        """ditask leaves its workers running when it is ended."""
        if self._launcher is None or os.getppid() == self._launcher.pid or self._launcher.is_alive():
            return
        reason = f"the loss of node {self._node}'s launcher"
        self.stop_reason = self.stop_reason or reason
        self._orphaned_at = self._orphaned_at or now
        if now - self._orphaned_at > _TIME_TO_SAVE:
            self.declare(f"Stopped by {reason}, with no time to save.")

    def _name(self, node: int) -> str:
        return str(self._members[node]).capitalize()


def _in_ditasks_pool() -> bool:
    return type(multiprocessing.current_process()).__module__.startswith("mpire")


@cache
def _exit_with_the_pool() -> None:
    """End this worker soon after ditask's pool has failed or is gone, as it may not be able to end itself.

    It would wait for ever to hand its result to a parent that is gone. And a pool that fails raises an exception in
    each worker, wherever that is, which can leave a thread that keeps it alive. Its workers then ignore SIGTERM.
    """
    worker: Any = multiprocessing.current_process()
    launcher: Any = multiprocessing.parent_process()

    def wait() -> None:
        while launcher.is_alive() and not worker.worker_comms.exception_thrown():
            time.sleep(_BEAT)
        time.sleep(_GRACE)
        os._exit(1)

    threading.Thread(target=wait, name="ding_ext-exit", daemon=True).start()
