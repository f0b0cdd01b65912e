"""The way out of a corporate network: proxies and certificates, as the client would have used them."""

import contextlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .routes import HOST

if TYPE_CHECKING:
    import ssl

CA_VARIABLES = ("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "CODEX_CA_CERTIFICATE")


def proxy_setting(environ: Mapping[str, str], scheme: str) -> str:
    """The proxy for http or https URLs, or nothing."""
    proxy = _first(environ, f"{scheme}_proxy", "all_proxy")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def proxy_for(environ: Mapping[str, str], scheme: str, host: str, port: int | None) -> str | None:
    proxy = proxy_setting(environ, scheme)
    if not proxy or is_loopback(host) or exempt(environ, host, port):
        return None
    return proxy


def exempt(environ: Mapping[str, str], host: str, port: int | None = None) -> bool:
    """Whether NO_PROXY covers a host: by name, domain, name and port, or address range."""
    for entry in re.findall(r"[^\s,]+", _first(environ, "no_proxy").lower()):
        domain = "." + entry.lstrip("*.")
        if entry == "*" or f".{host}".endswith(domain) or f".{host}:{port}".endswith(domain):
            return True
        if _within(host, entry):
            return True
    return False


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or _within(host, "127.0.0.0/8")


def direct_to_edge(environ: Mapping[str, str]) -> dict[str, str]:
    """Variables that keep a child from asking its proxy for the edge."""
    # Without a proxy, add nothing: a lone NO_PROXY makes Python ignore the system's proxy.
    if not (proxy_setting(environ, "http") or proxy_setting(environ, "https")):
        return {}
    lists = {name: environ.get(name) or _first(environ, "no_proxy") for name in ("no_proxy", "NO_PROXY")}
    return {
        name: hosts if hosts == "*" or HOST in hosts.split(",") else f"{hosts},{HOST}".lstrip(",")
        for name, hosts in lists.items()
    }


def tls_context(environ: Mapping[str, str]) -> "ssl.SSLContext":
    """Trusts the system's roots and the clients' extra ones, and shows Claude Code's certificate."""
    import ssl

    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # OpenSSL lets SSL_CERT_FILE replace the system's bundle. Here it adds to it.
    system = ssl.get_default_verify_paths().openssl_cafile if "SSL_CERT_FILE" in environ else None
    for path in filter(None, [system, *map(environ.get, CA_VARIABLES)]):
        with contextlib.suppress(OSError):  # as in Node, an unreadable file is not fatal
            context.load_verify_locations(path)
    if certificate := environ.get("CLAUDE_CODE_CLIENT_CERT"):
        key = environ.get("CLAUDE_CODE_CLIENT_KEY") or None
        with contextlib.suppress(OSError):
            # With None for a password, OpenSSL would prompt on the child's terminal.
            context.load_cert_chain(certificate, key, environ.get("CLAUDE_CODE_CLIENT_KEY_PASSPHRASE", ""))
    return context


def _first(environ: Mapping[str, str], *names: str) -> str:
    values = (environ.get(spelling, "").strip() for name in names for spelling in (name, name.upper()))
    return next(filter(None, values), "")


def _within(host: str, network: str) -> bool:
    import ipaddress

    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
