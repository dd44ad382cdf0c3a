"""Give gloo an address at which the other nodes can reach this one."""

import ipaddress
import os
import socket

import psutil

from rlhf.errors import UserError

# Containers and virtual machines add these interfaces, which lead to no other node.
_VIRTUAL_PREFIXES = ("docker", "veth", "virbr", "br-")


def choose_gloo_interface() -> None:
    """Set GLOO_SOCKET_IFNAME if the run spans nodes and gloo's own choice would be loopback.

    Gloo listens at whatever the host name resolves to, which Debian and Ubuntu make 127.0.1.1.
    """
    world_size = os.environ.get("WORLD_SIZE", "1")
    spans_nodes = int(world_size) > int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    if not spans_nodes or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    main_host = os.environ.get("MASTER_ADDR", "")
    if main_host == "localhost" or main_host.startswith("127."):  # the nodes are one machine
        return
    if _outside_address(socket.gethostname()) is not None:
        return

    networks = _outside_networks()
    main_address = _outside_address(main_host)
    names = list(networks)
    if main_address is not None:
        names = [name for name in names if main_address in networks[name]] or names
    if len(names) != 1:
        raise UserError(
            f"The host name {socket.gethostname()} does not resolve to an address that other nodes "
            "can reach. Set GLOO_SOCKET_IFNAME to the interface that leads to them. This node "
            f"has: {', '.join(networks) or 'only loopback'}."
        )
    os.environ["GLOO_SOCKET_IFNAME"] = names[0]


def _outside_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the first address of a host, unless it has none or that is loopback."""
    try:
        first = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except OSError:
        return None
    address = ipaddress.ip_address(first[4][0])
    return None if address.is_loopback else address


def _outside_networks() -> dict[str, ipaddress.IPv4Network]:
    """Return the network of each interface that is up and may lead to another node."""
    states = psutil.net_if_stats()
    networks: dict[str, ipaddress.IPv4Network] = {}
    for name, entries in psutil.net_if_addrs().items():
        if name.startswith(_VIRTUAL_PREFIXES) or name not in states or not states[name].isup:
            continue
        for entry in entries:
            if entry.family == socket.AF_INET and not entry.address.startswith("127."):
                cidr = f"{entry.address}/{entry.netmask or 32}"
                networks.setdefault(name, ipaddress.IPv4Network(cidr, strict=False))
    return networks
