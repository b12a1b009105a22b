"""Connecting to Ray: either a private instance that is confined to this machine, or a cluster that already runs."""

import contextlib
import logging
import os
import secrets
import signal
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import psutil

from megarl.cluster.network import accepts_connections, is_loopback, join_address, local_address_for, split_address
from megarl.cluster.object_store import LocalObject, set_object_store
from megarl.cluster.ray.reaper import Reaper
from megarl.cluster.signals import stop_signals_blocked_in_children
from megarl.cluster.temporary import TemporaryFolder
from megarl.errors import InputError, RunError

# Ray 2.61 honours this on Linux too: the node's address is then 127.0.0.1, found without a route look-up.
_CONFINED = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_MIN_OBJECT_STORE_BYTES = 256 << 20


def confine_ray_on_import() -> None:
    """Have Ray keep to this machine, whatever imports it. This has no effect once Ray has been imported."""
    if "ray" not in sys.modules:
        os.environ[_CONFINED] = "0"


def import_ray(loopback: bool) -> ModuleType:
    """Configure Ray through the environment, then import and return it. `loopback` confines it to this machine.

    Ray reads its settings on import, so nothing else in megarl may import it first.
    """
    if loopback:
        confine_ray_on_import()
        if os.environ.get(_CONFINED) != "0":
            raise RunError(f"Ray was imported before megarl could confine it to this machine; run with {_CONFINED}=0")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_worker_niceness", "0")  # Ray's default is 15

    import ray

    return ray


@contextlib.contextmanager
def private_ray(cores: int, gpus: int) -> Iterator[None]:
    """Start a Ray instance on this machine's loopback interface, and connect to it for the duration of the block."""
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    ray = import_ray(loopback=True)
    with managed_ray_processes() as (folder, starting), contextlib.ExitStack() as connection:
        with starting:
            sizes = {"num_cpus": cores, "num_gpus": gpus, "object_store_memory": object_store_bytes()}
            connection.enter_context(_connected(ray, "local", **sizes, include_dashboard=False, _temp_dir=folder))
        yield


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """Connect to a running Ray cluster for the duration of the block. Raises InputError if that fails.

    `address` is `HOST:PORT`, or `auto` for the cluster that this machine belongs to.
    """
    options, loopback = {}, False
    if address != "auto":
        try:
            host, port = split_address(address)
        except (ValueError, OSError):
            raise InputError(
                f"the Ray address {address} is not the HOST:PORT of a head node, or its host is unknown; "
                "megarl runs on a node of the cluster, as under `ray job submit`"
            ) from None
        if not accepts_connections(host, port):  # Ray would go on trying for minutes
            raise InputError(f"no Ray answers at {address}; start it, or unset cluster.address and RAY_ADDRESS")
        address, loopback = join_address(host, port), is_loopback(host)
        options["_node_ip_address"] = local_address_for(host)  # or Ray looks up the route to a public DNS server
    ray = import_ray(loopback and "ray" not in sys.modules)
    with contextlib.ExitStack() as connection:
        try:
            with stop_signals_blocked_in_children():
                connection.enter_context(_connected(ray, address, **options))
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
        yield


@contextlib.contextmanager
def managed_ray_processes() -> Iterator[tuple[str, contextlib.AbstractContextManager[None]]]:
    """Yield a temporary folder for Ray, and a context manager inside which to start Ray's processes.

    The processes that start there are killed when the outer block ends, or when this process does.
    """

    @contextlib.contextmanager
    def starting() -> Iterator[None]:
        before = psutil.Process().children()
        try:
            with _without_api_server(), stop_signals_blocked_in_children():
                yield
        finally:
            reaper.watch(child.pid for child in psutil.Process().children() if child not in before)

    # Ray's socket paths must fit in 107 bytes, which a long TMPDIR would not leave room for.
    with contextlib.closing(TemporaryFolder("ray", longest_tmpdir=19)) as folder:
        with stop_signals_blocked_in_children():
            reaper = Reaper([str(folder.path)])
        try:
            yield str(folder.path), starting()
        finally:
            reaper.reap()


def object_store_bytes() -> int:
    """Return the size of Ray's object store: a tenth of the memory, but at most half of the free memory and /dev/shm.

    It is never under 256 MiB. Only token batches and MoE routes pass through the store, and by default Ray would claim
    30% of the machine. Call this after `import_ray`.
    """
    # Ray refuses a store that is larger than its own estimate of the free memory, so `free_host_bytes` would not do.
    from ray._private.utils import estimate_available_memory

    sizes = [psutil.virtual_memory().total // 10, int(estimate_available_memory()) // 2]
    if os.path.isdir("/dev/shm"):
        shared = os.statvfs("/dev/shm")
        sizes.append(shared.f_bavail * shared.f_frsize // 2)
    return max(_MIN_OBJECT_STORE_BYTES, min(sizes))


@contextlib.contextmanager
def _connected(ray: ModuleType, address: str, **options: Any) -> Iterator[None]:
    """Connect this process to Ray for the block, during which `ObjectReference` uses Ray's object store."""
    from megarl.cluster.ray.object_store import RayObject  # it imports Ray, which `import_ray` must do first

    if ray.is_initialized():
        raise RunError("this process is already connected to a Ray; megarl makes its own connection")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's handler would exit without saving
            signal.signal(signal.SIGTERM, on_sigterm)
        set_object_store(RayObject)
        yield
    finally:
        set_object_store(LocalObject)
        ray.shutdown()


@contextlib.contextmanager
def _without_api_server() -> Iterator[None]:
    """Keep Ray from starting its API server inside the block.

    Ray 2.61 starts that server even with the dashboard off, and it probes cloud metadata services. No setting stops
    that.
    """
    from ray._private.node import Node

    original = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Node.start_api_server = original  # type: ignore[method-assign]
