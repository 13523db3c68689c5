"""Selects the network interface for gloo process groups.

gloo listens on the address that the hostname resolves to. On Debian and in many containers that is loopback, which
other hosts cannot reach. NCCL selects its own interface, so a job can work until its first gloo group.
"""

import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_ADDRESS_KEY = "steadyrun/address/{rank}"
_SIOCGIFADDR = 0x8915


@contextmanager
def select_gloo_interface(store: Any, rank: int, world_size: int, timeout: timedelta) -> Iterator[None]:
    """Make gloo groups created in this context reachable from the other ranks. Every rank must enter it.

    `store` is the job's rendezvous store. A `GLOO_SOCKET_IFNAME` that is already set takes precedence.
    """
    address = _get_source_address(_get_store_host(store))
    store.set(_ADDRESS_KEY.format(rank=rank), address)
    interface = None
    if INTERFACE_VARIABLE not in os.environ and _hostname_is_loopback():
        if not address:
            # The store is on this host, so only a peer's address identifies the interface.
            keys = [_ADDRESS_KEY.format(rank=peer) for peer in range(world_size)]
            store.wait(keys, timeout)
            address = _get_source_address(next(filter(None, map(store.get, keys)), b"").decode())
        interface = address and _get_interface_name(address)
    if not interface:
        yield
        return
    os.environ[INTERFACE_VARIABLE] = interface
    try:
        yield
    finally:
        del os.environ[INTERFACE_VARIABLE]


def _get_store_host(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR", "")


def _hostname_is_loopback() -> bool:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    except OSError:  # gloo then falls back to loopback.
        return True


def _get_source_address(host: str) -> str:
    """Return this host's IPv4 address on the route to `host`, or "" if it is loopback or there is no route."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        # Connecting a UDP socket selects the route and sends no packet.
        route.connect((host, 1))
        address: str = route.getsockname()[0]
        return "" if ipaddress.ip_address(address).is_loopback else address
    return ""


def _get_interface_name(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # The interface has no IPv4 address.
                reply = fcntl.ioctl(control, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
