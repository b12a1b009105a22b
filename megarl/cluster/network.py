"""Helpers for network addresses and interfaces. Finding an address or an interface sends no packet."""

import socket

import psutil

LOOPBACK = "127.0.0.1"


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")


def split_address(address: str) -> tuple[str, int]:
    """Resolve `HOST:PORT` to a numeric address, IPv4 if there is one, and a port. Raises ValueError or OSError."""
    host, _, port = address.rpartition(":")
    found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), int(port)


def join_address(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def local_address_for(peer: str) -> str:
    """Return the address of this machine that `peer` would see. Connecting a UDP socket only looks up the route."""
    with socket.socket(family_of(peer), socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 1))
        return str(probe.getsockname()[0])


def interface_with(address: str) -> str | None:
    """Return the name of the network interface that has this address, or None if none has."""
    owners = (name for name, entries in psutil.net_if_addrs().items() if any(e.address == address for e in entries))
    return "lo" if is_loopback(address) else next(owners, None)


def accepts_connections(address: str, port: int, timeout_s: float = 5) -> bool:
    """Return whether a server accepts TCP connections at this address and port."""
    try:
        socket.create_connection((address, port), timeout_s).close()
    except OSError:
        return False
    return True
