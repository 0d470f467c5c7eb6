"""Who is in a job: each node's roles, and its rank within them."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass

from ding_ext.errors import JobError

LEARNER, EVALUATOR, FETCHER = "learner", "evaluator", "fetcher"


@dataclass(frozen=True)
class Member:
    node: int
    roles: list[str]
    host: str
    pid: int
    gpus: int

    def __str__(self) -> str:
        return f"node {self.node} ({LEARNER if LEARNER in self.roles else ', '.join(self.roles) or 'no role'})"


@dataclass(frozen=True)
class Roster:
    members: list[Member]

    def __post_init__(self) -> None:
        if not self.learners:
            raise JobError("No node has the learner role. Give one task.add_role(task.role.LEARNER).")
        if both := set(self.evaluators) & set(self.fetchers):
            raise JobError(f"Node {min(both)} is both evaluator and fetcher. Only a learner can have several roles.")

    @property
    def learners(self) -> list[int]:
        return [member.node for member in self.members if LEARNER in member.roles]

    @property
    def evaluators(self) -> list[int]:
        """The dedicated ones. With none, the first learner evaluates."""
        return self._dedicated(EVALUATOR)

    @property
    def fetchers(self) -> list[int]:
        """The dedicated ones. With none, each learner fetches for itself."""
        return self._dedicated(FETCHER)

    def learners_beside(self, node: int) -> list[int]:
        """The learners on the same host as a node."""
        return [other for other in self.learners if self.members[other].host == self.members[node].host]

    def _dedicated(self, role: str) -> list[int]:
        return [member.node for member in self.members if role in member.roles and LEARNER not in member.roles]


def role_by_id(node: int, learners: int, evaluators: int) -> str:
    return LEARNER if node < learners else EVALUATOR if node < learners + evaluators else FETCHER


def this_host() -> str:
    """Equal in two processes only if a process id means the same in both."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()
