"""Starting a private Ray that listens on, and connects to, this machine only."""

import contextlib
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType

import psutil

from megarl.cluster.reaper import Reaper
from megarl.cluster.signals import deaf_children
from megarl.errors import RunError

_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray 2.61 honours this on Linux too: the node's address is then 127.0.0.1, found without a route look-up.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_MIN_OBJECT_STORE_BYTES = 256 << 20


def import_ray() -> ModuleType:
    """Ray reads its settings on import, so nothing else in megarl may import it first."""
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in _LOOPBACK.items()):
        settings = " ".join(f"{name}={value}" for name, value in _LOOPBACK.items())
        raise RunError(f"Ray was imported before megarl could confine it to this machine; run with {settings}")
    os.environ.update(_LOOPBACK)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("RAY_worker_niceness", "0")  # Ray's default is 15

    import ray

    return ray


@contextlib.contextmanager
def private_ray(cores: int, gpus: int, scratch: str) -> Iterator[None]:
    """If this process is killed, the reaper ends Ray, and removes its folder and `scratch`."""
    ray = import_ray()
    if ray.is_initialized():
        raise RunError("this process is already connected to a Ray; megarl starts its own")
    # Ray's socket paths must fit in 107 bytes, which a long TMPDIR would not leave room for.
    parent = None if len(tempfile.gettempdir()) < 20 else "/tmp"
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True) as folder:
        with deaf_children():
            reaper = Reaper([folder, scratch])
        children = psutil.Process().children()
        try:
            with _without_api_server(), deaf_children():
                ray.init(
                    address="local",
                    num_cpus=cores,
                    num_gpus=gpus,
                    include_dashboard=False,
                    # Only token batches pass through the store, and Ray would claim 30% of the machine.
                    object_store_memory=max(_MIN_OBJECT_STORE_BYTES, _store_share(psutil.virtual_memory().total)),
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                )
            if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's own would skip the clean-up below
                signal.signal(signal.SIGTERM, on_sigterm)
            reaper.watch(child.pid for child in psutil.Process().children() if child not in children)
            yield
        finally:
            ray.shutdown()
            reaper.reap()


def _store_share(memory_bytes: int) -> int:
    shared = os.statvfs("/dev/shm") if os.path.isdir("/dev/shm") else None
    return min(memory_bytes // 50, shared.f_bavail * shared.f_frsize // 2 if shared else memory_bytes)


@contextlib.contextmanager
def _without_api_server() -> Iterator[None]:
    """Ray 2.61 starts it even with the dashboard off, and it probes cloud metadata services. No setting stops that."""
    from ray._private.node import Node

    original = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Node.start_api_server = original  # type: ignore[method-assign]
