"""Rendezvous for torch process groups. No port is chosen ahead of time, and no shared disk is needed."""

import contextlib
import datetime
import itertools
import secrets
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from megarl.cluster.network import family_of, join_address, split_address
from megarl.cluster.workers import Process, WorkerGroup, new_path
from megarl.errors import RunError

if TYPE_CHECKING:
    from torch.distributed import Store

_PORT_BLOCKS = range(20000, 32000, 16)
_blocks = itertools.count(secrets.randbelow(len(_PORT_BLOCKS)))


async def new_rendezvous(members: Sequence[Process]) -> str:
    """Return the URL at which a new process group's members meet.

    It names a file if they share a node, and otherwise a TCP store that is started in the first member's process.
    """
    if len({member.node for member in members}) == 1:
        return new_path(members[0], "rendezvous").as_uri()
    servers = await WorkerGroup.create("rendezvous", members[:1], _StoreServer, [(members[0].node.address,)])
    return await servers.workers[0].call(_StoreServer.url)


async def new_ports(process: Process) -> str:
    """Return a free `HOST:PORT` on the process's node, for a library that takes that port and the next few."""
    finders = await WorkerGroup.create("ports", [process], _PortFinder, [()])
    return await finders.workers[0].call(_PortFinder.find, process.node.address, next(_blocks))


def open_store(url: str, size: int, timeout: datetime.timedelta) -> "Store":
    """Open the torch store at a URL from `new_rendezvous`, through which a process group's ranks find each other.

    A store in a file needs the group's `size`, and one on a port needs the `timeout`.
    """
    from urllib.parse import unquote

    import torch.distributed as dist

    if url.startswith("file://"):
        return dist.FileStore(unquote(url.removeprefix("file://")), size)
    return dist.TCPStore(*split_address(url.removeprefix("tcp://")), timeout=timeout)


class _StoreServer:
    """Hosts a torch TCPStore that listens only on the node's cluster address. torch would bind every interface."""

    def __init__(self, address: str) -> None:
        import torch.distributed as dist

        listener = socket.socket(family_of(address))
        listener.bind((address, 0))
        port = listener.getsockname()[1]
        self._url = f"tcp://{join_address(address, port)}"
        self._store = dist.TCPStore(
            address, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def url(self) -> str:
        return self._url


class _PortFinder:
    def find(self, address: str, block: int) -> str:
        """Return `HOST:PORT` for the first port of a block of free ports, trying block number `block` first.

        The blocks lie below the range from which the system hands out ports. Each job starts at a random block, so two
        jobs are unlikely to collide.
        """
        for attempt in range(len(_PORT_BLOCKS)):
            first = _PORT_BLOCKS[(block + attempt * 97) % len(_PORT_BLOCKS)]
            with contextlib.suppress(OSError):
                for port in range(first, first + _PORT_BLOCKS.step):
                    socket.create_server((address, port), family=family_of(address)).close()
                return join_address(address, first)
        raise RunError(f"{address} has no {_PORT_BLOCKS.step} free ports in a row")
