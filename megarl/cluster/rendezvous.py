"""Where the members of a torch process group meet. No port is chosen ahead of time, and no shared disk is needed."""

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
    """A URL for one group: a file if its members share a node, and otherwise a store in the first one's process."""
    if len({member.node for member in members}) == 1:
        return new_path(members[0], "rendezvous").as_uri()
    servers = await WorkerGroup.create("rendezvous", members[:1], _StoreServer, [(members[0].node.address,)])
    return await servers.workers[0].call(_StoreServer.url)


async def new_ports(process: Process) -> str:
    """`HOST:PORT` on the process's node, for a library that takes that port and the next few."""
    finders = await WorkerGroup.create("ports", [process], _PortFinder, [()])
    return await finders.workers[0].call(_PortFinder.find, process.node.address, next(_blocks))


def open_store(url: str, size: int, timeout: datetime.timedelta) -> "Store":
    from urllib.parse import unquote

    import torch.distributed as dist

    if url.startswith("file://"):
        return dist.FileStore(unquote(url.removeprefix("file://")), size)
    return dist.TCPStore(*split_address(url.removeprefix("tcp://")), timeout=timeout)


class _StoreServer:
    """It listens on the node's cluster address alone, where torch would take every interface."""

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
        """Below the range from which the system hands out ports. Another job starts elsewhere, by chance."""
        for attempt in range(len(_PORT_BLOCKS)):
            first = _PORT_BLOCKS[(block + attempt * 97) % len(_PORT_BLOCKS)]
            with contextlib.suppress(OSError):
                for port in range(first, first + _PORT_BLOCKS.step):
                    socket.create_server((address, port), family=family_of(address)).close()
                return join_address(address, first)
        raise RunError(f"{address} has no {_PORT_BLOCKS.step} free ports in a row")
