"""Who is in a job: each node's roles, and its rank within them."""

import os
import socket
from dataclasses import dataclass
from itertools import combinations

import torch

from ding_ext.errors import JobError

LEARNER, EVALUATOR, FETCHER, COLLECTOR = "learner", "evaluator", "fetcher", "collector"


@dataclass(frozen=True)
class Member:
    node: int
    roles: list[str]
    host: str
    pid: int
    #: A name for each GPU that it can see, which is the same in every process that sees that GPU.
    gpus: list[str]

    def __str__(self) -> str:
        return f"node {self.node} ({LEARNER if LEARNER in self.roles else ', '.join(self.roles) or 'no role'})"


class Roster:
    """Evaluators, fetchers and collectors are the dedicated ones. With none, the learners do that work."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.learners = [member.node for member in members if LEARNER in member.roles]
        if not self.learners:
            raise JobError("No node has the learner role. Give one task.add_role(task.role.LEARNER).")
        for first, second in combinations((EVALUATOR, FETCHER, COLLECTOR), 2):
            if both := set(self._dedicated(first)) & set(self._dedicated(second)):
                raise JobError(f"Node {min(both)} is both {first} and {second}. Only a learner can have several roles.")
        self.evaluators = self._dedicated(EVALUATOR)
        self.fetchers = self._dedicated(FETCHER)
        self.collectors = self._dedicated(COLLECTOR)
        #: Each node's GPU: of those it sees, the one with the fewest users. Learners choose first, then evaluators.
        self.gpus: dict[int, str] = {}
        for node in dict.fromkeys([*self.learners, *self.evaluators, *range(len(members))]):
            if members[node].gpus:
                self.gpus[node] = min(members[node].gpus, key=list(self.gpus.values()).count)
        learners_gpus = {self.gpus[node] for node in self.learners if node in self.gpus}
        #: NCCL refuses two ranks on one GPU.
        self.learners_have_own_gpus = len(learners_gpus) == len(self.learners)

    def _dedicated(self, role: str) -> list[int]:
        return [member.node for member in self.members if role in member.roles and LEARNER not in member.roles]


def visible_gpus() -> list[str]:
    """By UUID, as a scheduler that gives each task one GPU numbers every one of them 0."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    try:
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    except RuntimeError:  # CUDA does not start, as after a fork, and that must not stop a job on the CPU
        numbers = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        return [f"{this_host()} {number}" for number in numbers.split(",")[:count]]


def this_host() -> str:
    """Equal in two processes only if a process id means the same in both."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()
