"""Where the members of a torch process group meet. No port is chosen ahead of time, and no shared disk is needed."""

import datetime
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from megarl.cluster.network import family_of, join_address, split_address
from megarl.cluster.workers import Process, WorkerGroup, new_path

if TYPE_CHECKING:
    from torch.distributed import Store


async def new_rendezvous(members: Sequence[Process]) -> str:
    """A URL for one group: a file if its members share a node, and otherwise a store in the first one's process."""
    if len({member.node for member in members}) == 1:
        return new_path(members[0], "rendezvous").as_uri()
    servers = await WorkerGroup.create("rendezvous", members[:1], _StoreServer, [(members[0].node.address,)])
    return await servers.workers[0].call(_StoreServer.url)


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
