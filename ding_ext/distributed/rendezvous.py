"""The nodes find each other. Node 0 repeats its address on the router, which may drop any one message."""

import ipaddress
import queue
import select
import socket
import time
import uuid
from dataclasses import asdict, dataclass
from typing import Any

from ding_ext.distributed.link import Link
from ding_ext.distributed.roster import Member, Roster
from ding_ext.distributed.router import attached_host, listening_host
from ding_ext.errors import JobError

_EVENT = "ding_ext.node_0"
_REPEAT = 0.1
_ALL_ADDRESSES = "0.0.0.0"
_HOW_TO_JOIN = (
    "In one ditask command pass --parallel-workers {size} --topology star. With several, give each its first id "
    "with --node-ids, and all but the first --attach-to the address of node 0."
)
_DOUBLED = "Two processes have node id {node}. Ids start at 0 in each ditask command: give each its own --node-ids."


@dataclass(frozen=True)
class Meeting:
    roster: Roster
    #: Node 0 has a link to every other node, and they have one to it.
    links: dict[int, Link]
    #: Where this node reaches node 0, and its own address as the other hosts reach it.
    host: str
    address: str
    store_port: int
    #: On node 0, the bound socket for torch.distributed's store.
    store_socket: socket.socket | None = None


def meet(router: Any, me: Member, size: int, timeout: float) -> Meeting:
    if not 0 <= router.node_id < size:
        raise JobError(
            f"Node {router.node_id} has no place in a job of {size}, whose ids are 0 to {size - 1}. "
            "Make --parallel-workers and --node-ids agree with the counts given to offline_job."
        )
    beside_node_0 = router.local_id > 0 and router.node_id == router.local_id
    if beside_node_0 and router.mq_type == "nng" and not router.get_attch_to_len():
        raise JobError(f"Node {router.node_id} is not connected to node 0. Pass --topology star (or mesh) to ditask.")
    heard: queue.SimpleQueue[tuple[str, str, int]] = queue.SimpleQueue()
    router.on(_EVENT, lambda *announcement: heard.put(announcement))
    try:
        return (_attend if me.node else _host)(router, me, size, heard, timeout)
    finally:
        router.off(_EVENT)


def _host(router: Any, me: Member, size: int, heard: queue.SimpleQueue[Any], timeout: float) -> Meeting:
    address, token = listening_host(router), uuid.uuid4().hex
    members, links = {0: me}, dict[int, Link]()
    arrivals: list[Link] = []
    with socket.create_server((address, 0)) as listener:

        def announce() -> None:
            router.emit(_EVENT, token, address, listener.getsockname()[1])

        try:
            deadline = time.monotonic() + timeout
            while len(members) < size:
                if time.monotonic() > deadline:
                    missing = ", ".join(str(node) for node in range(size) if node not in members)
                    raise JobError(
                        f"Node {missing} of this job of {size} did not join within {timeout:g} s. "
                        f"{_hidden(address) or _HOW_TO_JOIN.format(size=size)} "
                        "If it is only slow, raise offline_job(timeout=)."
                    )
                announce()
                if not heard.empty() and heard.get()[0] != token:
                    for _ in range(10):  # the other node 0 must hear of this one too
                        announce()
                        time.sleep(_REPEAT)
                    raise JobError(_DOUBLED.format(node=0))
                sockets: list[Any] = [listener, *arrivals]
                for ready in select.select(sockets, [], [], _REPEAT)[0]:
                    if ready is listener:
                        arrivals.append(Link(listener.accept()[0]))
                    elif (messages := ready.receive()) is None:
                        _note_departure(ready, arrivals, links)
                    elif messages and messages[0].get("token") == token:
                        member = _admit(messages[0], members, size)
                        members[member.node], links[member.node] = member, ready
            roster = Roster([members[node] for node in range(size)])
        except JobError as error:
            for link in arrivals:
                link.send(refusal=str(error))
                link.close()
            raise
    store_socket = socket.create_server((address, 0))
    port = store_socket.getsockname()[1]
    # A host's name may lead to loopback, but the address that another host has just reached is the right one.
    own = min((link.address for link in links.values()), key=is_loopback, default="127.0.0.1")
    for link in arrivals:
        if link in links.values():
            link.send(members=[asdict(member) for member in roster.members], store_port=port, address=own)
        else:
            link.close()
    return Meeting(roster, links, own, own, port, store_socket)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _hidden(name: str) -> str:
    """Why other hosts cannot reach a node that listens on this name, if it leads to loopback here."""
    address = socket.gethostbyname(name)
    if name in (address, "localhost") or not is_loopback(address):
        return ""
    return (
        f"On this host {name} resolves to {address}, so node 0 listens where no other host can reach it. "
        "Give ditask --address 0.0.0.0, or the IP address that the others use."
    )


def _note_departure(link: Link, arrivals: list[Link], links: dict[int, Link]) -> None:
    arrivals.remove(link)
    link.close()
    if nodes := [node for node, joined in links.items() if joined is link]:
        raise JobError(f"Node {nodes[0]} died while the job was gathering.")


def _admit(hello: dict[str, Any], members: dict[int, Member], size: int) -> Member:
    member = Member(**hello["member"])
    if member.node in members:
        raise JobError(_DOUBLED.format(node=member.node))
    if hello["size"] != size:
        raise JobError(
            f"Node {member.node} expects a job of {hello['size']} and node 0 one of {size}. "
            "Give offline_job the same counts everywhere."
        )
    return member


def _attend(router: Any, me: Member, size: int, heard: queue.SimpleQueue[Any], timeout: float) -> Meeting:
    deadline = time.monotonic() + timeout
    while True:
        try:
            token, host, port = heard.get(timeout=max(deadline - time.monotonic(), 0))
            host = socket.gethostbyname(attached_host(router) if host == _ALL_ADDRESSES else host)
            host = "127.0.0.1" if host == _ALL_ADDRESSES else host  # as a worker beside node 0 is told
            link = Link(socket.create_connection((host, port), timeout=5))
            break
        except (OSError, queue.Empty) as error:  # an address can be left over from an earlier job
            if time.monotonic() >= deadline:
                cause = f"could not reach node 0 ({error})" if isinstance(error, OSError) else "heard nothing of node 0"
                raise JobError(
                    f"Node {me.node} {cause} within {timeout:g} s. {_HOW_TO_JOIN.format(size=size)} "
                    "No two processes may have one id. If node 0's host name resolves to loopback there, as on Debian, "
                    "give it --address 0.0.0.0."
                ) from None
    link.send(token=token, member=asdict(me), size=size)
    while select.select([link], [], [], timeout + 5)[0] and (messages := link.receive()) is not None:
        if messages and "refusal" in messages[0]:
            link.close()
            raise JobError(messages[0]["refusal"])
        if messages:
            roster = Roster([Member(**member) for member in messages[0]["members"]])
            own = messages[0]["address"] if is_loopback(link.address) else link.address
            return Meeting(roster, {0: link}, host, own, messages[0]["store_port"])
    link.close()
    raise JobError("Node 0 died or froze while the job was gathering.")
