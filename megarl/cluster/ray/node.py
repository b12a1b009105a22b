"""Starting and watching one node of a Ray cluster that belongs to a single job, such as a Slurm job."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from megarl.cluster.devices import usable_cores
from megarl.cluster.network import accepts_connections, is_loopback, join_address, local_address_for
from megarl.cluster.ray.limits import raise_limits
from megarl.cluster.ray.runtime import import_ray, joined_ray, managed_ray_processes, object_store_bytes
from megarl.errors import RunError

_POLL_S = 1


@contextlib.contextmanager
def ray_node(head: tuple[str, int], is_head: bool, name: str, gpus: int, cores: int | None) -> Iterator[None]:
    """Run a Ray node on this machine for the duration of the block, as the head or as a worker that joins `head`.

    The system chooses every port but the head's, so jobs can share a machine. Nodes authenticate with the token in
    RAY_AUTH_TOKEN.
    """
    raise_limits()
    import_ray(is_loopback(head[0]))
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    address = head[0] if is_head else local_address_for(head[0])
    # Even when it is given the address, Ray 2.61 would look up the route to a public DNS server.
    vars(services)["node_ip_address_from_perspective"] = lambda _=None: address
    with managed_ray_processes() as (folder, starting):
        settings = RayParams(
            node_ip_address=address,
            node_name=name,
            gcs_server_port=head[1] if is_head else None,
            gcs_address=None if is_head else join_address(*head),
            num_cpus=min(cores or usable_cores(), usable_cores()),
            num_gpus=gpus,
            object_store_memory=object_store_bytes(),
            dashboard_agent_listen_port=0,
            include_dashboard=False,
            no_monitor=True,
            temp_dir=folder,
        )
        with starting:
            _node = Node(settings, head=is_head, shutdown_at_exit=False)
        yield


def wait_for_head(head: tuple[str, int], timeout_s: float) -> bool:
    """Wait until the head node accepts connections, and return whether it did so in time.

    A node that gives up need not report that: the head, if there is one, names the nodes that did not join.
    """
    deadline = time.monotonic() + timeout_s
    while not (found := accepts_connections(*head)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return found


def wait_for_end(head: tuple[str, int]) -> None:
    """Block until the head node has gone, which is when it has refused or missed three connections in a row."""
    missed = 0
    while missed < 3:
        missed = 0 if accepts_connections(*head, timeout_s=20) else missed + 1
        time.sleep(_POLL_S)


def wait_for_nodes(head: tuple[str, int], names: Sequence[str], timeout_s: float) -> None:
    """Wait until all the named nodes have joined the head. Raises RunError, naming those that have not."""
    deadline = time.monotonic() + timeout_s
    with joined_ray(join_address(*head)):
        from megarl.cluster.ray.inventory import list_nodes

        while missing := sorted(set(names) - {node.name for node in list_nodes() if node.alive}):
            if time.monotonic() > deadline:
                raise RunError(
                    f"{', '.join(missing)} did not join the Ray head at {join_address(*head)} within "
                    f"cluster.join_timeout_s={timeout_s:g}; {len(names) - len(missing)} of {len(names)} nodes did"
                )
            time.sleep(_POLL_S)
