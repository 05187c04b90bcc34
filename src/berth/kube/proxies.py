"""Which proxy the environment names for a server, by kubectl's rules. Python's own know nothing of address ranges."""

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit


def proxy_for(server: str) -> str | None:
    url = urlsplit(server)
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    proxy, exempt = _variable(f"{url.scheme}_proxy"), _variable("no_proxy").lower().split(",")
    if not proxy or _is_loopback(host) or any(_covers(entry.strip(), host, port) for entry in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _covers(entry: str, host: str, port: int) -> bool:
    """An entry is `*`, a range, an address, a domain with its subdomains, or `.domain` for the subdomains alone."""
    if entry == "*":
        return True
    name = entry.removesuffix(f":{port}") if entry.count(":") == 1 or entry.startswith("[") else entry
    try:
        address = ip_address(host)
    except ValueError:
        name = name[1:] if name.startswith("*.") else name
        return bool(name) and (host == name or host.endswith(name if name.startswith(".") else f".{name}"))
    with suppress(ValueError):
        return address in ip_network(name.strip("[]"), strict=False)
    return False
