"""A job as one of its processes sees it."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ding_ext.distributed.learners import Learners
from ding_ext.distributed.messages import AGREEMENT, Messages, break_off
from ding_ext.distributed.pair import Pair
from ding_ext.distributed.rendezvous import Meeting, is_loopback, meet
from ding_ext.distributed.roster import EVALUATOR, FETCHER, Member, this_host, visible_gpus
from ding_ext.distributed.watchdog import Watchdog
from ding_ext.errors import JobError, OfflineError, describe

#: The watchdog sets the deadlines. Gloo's own would break a group whose members are merely idle, and name nobody.
_NO_DEADLINE = timedelta(days=365)


class Job:
    """Joins the other nodes under an active router. The default process group holds the learners alone."""

    def __init__(self, router: Any, size: int, roles: list[str], timeout: float) -> None:
        if dist.is_initialized():
            raise JobError("torch.distributed is already started. Under ditask, leave that to offline_job.")
        self.me = Member(router.node_id, roles, this_host(), os.getpid(), visible_gpus())
        meeting = meet(router, self.me, size, timeout)
        self.roster = meeting.roster
        self.is_learner = self.me.node in self.roster.learners
        #: This node's GPU, by its index in this process.
        self.gpu = self.me.gpus.index(self.roster.gpus[self.me.node]) if self.me.gpus else None
        self.watchdog = Watchdog(self.me.node, self.roster, meeting.links, silence=timeout)
        self._agreed = self._left = False
        self._pair: Pair | None = None
        #: Undoes, at the job's end, what it has changed in the process.
        self._changes = ExitStack()
        try:
            _listen_on(meeting.address, self._changes)
            if self.gpu is not None:  # DI-engine builds a model on the current GPU, and NCCL works on it
                self._changes.enter_context(torch.cuda.device(self.gpu))
            self._changes.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
            with self.waiting():
                self._connect(meeting)
        except BaseException as error:
            self.abandon(error)
            raise
        self.learners = Learners(self.waiting, self._pair)
        self.watchdog.exchanging = self.learners.exchanging

    @property
    def granted(self) -> set[str]:
        """This node's roles, with those that fall to a learner because no node is dedicated to them."""
        roles, roster = set(self.me.roles), self.roster
        if self.is_learner and not roster.fetchers:
            roles.add(FETCHER)
        if self.me.node == roster.learners[0] and not roster.evaluators:
            roles.add(EVALUATOR)
        return roles

    def advance(self) -> None:
        """Note progress, and raise if the job has failed elsewhere."""
        self.watchdog.progress += 1
        if self.watchdog.verdict is not None:
            raise JobError(self.watchdog.verdict)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For the main thread's calls to other nodes. It turns a broken connection into its cause."""
        self.advance()
        self.watchdog.waiting = True
        try:
            yield
        except RuntimeError as error:
            verdict = None if isinstance(error, OfflineError) else self.watchdog.await_verdict()
            if verdict is None:
                raise
            raise JobError(verdict) from None
        finally:
            self.watchdog.waiting = False
            self.watchdog.progress += 1

    def send(self, nodes: Iterable[int], tag: int, value: Any) -> None:
        """For the main thread, as is `receive`. Other threads use `messages`."""
        with self.waiting():
            for node in nodes:
                self.messages.send(node, tag, value)

    def receive(self, node: int, tag: int) -> Any:
        with self.waiting():
            return self.messages.receive(node, tag)

    def agree(self, fingerprint: Mapping[str, str]) -> None:
        """Stop the job unless the nodes' fingerprints agree wherever they have the same key. It waits for all."""
        self._agreed = True
        if self.me.node:
            self.send([0], AGREEMENT, dict(fingerprint))
            self.receive(0, AGREEMENT)
            return
        others = range(1, len(self.roster.members))
        stated: dict[str, tuple[int, str]] = {}
        for node, theirs in enumerate([fingerprint, *(self.receive(other, AGREEMENT) for other in others)]):
            for name, value in theirs.items():
                first, expected = stated.setdefault(name, (node, value))
                if value != expected:
                    self.watchdog.declare(
                        f"The nodes differ in {name}: node {first} has {expected} and node {node} has {value}. "
                        "Give all of them the same data and settings."
                    )
                    self.advance()
        self.send(others, AGREEMENT, None)

    def leave(self) -> None:
        """Wait until every node has done its work, then part."""
        if self._left:
            return
        if not self._agreed:  # a node with no middleware has yet to answer the others' first call
            self.agree({})
        self.agree({})
        self._part(finished=True)

    def close(self) -> None:
        """Give up the learners' process group. Until then `get_rank()` holds, and scripts may use the group."""
        self._changes.close()

    def abandon(self, error: BaseException | None) -> None:
        """End the job everywhere, with this node's error as the cause unless another came first."""
        if not self._left:
            cause = "left before the job's end." if error is None else f"failed: {describe(error)}"
            self.watchdog.declare(f"{str(self.me).capitalize()} {cause}")
            self._part(finished=False)
        self.close()

    def _part(self, finished: bool) -> None:
        self._left = True
        self.watchdog.close(finished)
        self.watchdog.on_verdict = lambda: None  # it holds the groups, and so their sockets
        self.watchdog.exchanging = lambda: False
        if self._pair is not None:
            self._pair.close()

    def _connect(self, meeting: Meeting) -> None:
        size, learners = len(self.roster.members), self.roster.learners
        listening = None if meeting.store_socket is None else meeting.store_socket.detach()
        self._store = store = dist.TCPStore(
            meeting.host,
            meeting.store_port,
            is_master=self.me.node == 0,
            timeout=timedelta(minutes=10),
            wait_for_workers=False,
            master_listen_fd=listening,
        )
        everyone = dist.ProcessGroupGloo(dist.PrefixStore("all", store), self.me.node, size, _NO_DEADLINE)
        self.messages = Messages(everyone)
        # Another role gets a group of its own, so that a policy with multi_gpu set can be built there too.
        group = learners if self.is_learner else [self.me.node]
        self.has_nccl = self.is_learner and self.roster.learners_have_own_gpus and dist.is_nccl_available()
        excepthook = sys.excepthook
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if self.has_nccl else "gloo",
            store=dist.PrefixStore(f"group of {group[0]}", store),
            rank=group.index(self.me.node),
            world_size=len(group),
            timeout=_NO_DEADLINE,
        )
        sys.excepthook = excepthook  # torch installs its own, and never takes it away
        hosts = {self.roster.members[node].host for node in group}
        if len(group) == 2 and len(hosts) == 1 and hasattr(os, "memfd_create"):
            self._pair = Pair(self.me.node == group[0], meeting.address, store)
        self.watchdog.on_verdict = partial(_break_off_all, self._pair, everyone, dist.group.WORLD)


def _break_off_all(pair: Pair | None, *groups: Any) -> None:
    if pair is not None:
        pair.break_off()
    for group in groups:
        break_off(group)


def _listen_on(address: str, changes: ExitStack) -> None:
    """Left alone, gloo listens where the host's name leads: outward for a local job, or on loopback on Debian.

    NCCL picks an outward interface itself. It reads its variable at the first exchange, so they stay set until the end.
    """
    own = [name for name, found in psutil.net_if_addrs().items() if address in (each.address for each in found)]
    wanted = {"GLOO_SOCKET_IFNAME": own[0]} if own else {}
    if is_loopback(address):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        wanted = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    for name in wanted.keys() - os.environ.keys():
        os.environ[name] = wanted[name]
        changes.callback(os.environ.pop, name, None)
