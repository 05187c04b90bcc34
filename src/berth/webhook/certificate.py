"""A server certificate that is reloaded when its files change."""

import logging
import ssl
from pathlib import Path

from prometheus_client import Gauge

from berth.model.errors import BadInput
from berth.serving.certificates import expiry

log = logging.getLogger(__name__)

_EXPIRY = Gauge("berth_webhook_certificate_expiry_timestamp_seconds", "When the certificate that is served ends.")


def reloading_context(cert_file: Path, key_file: Path) -> ssl.SSLContext:
    """The files are read at each handshake and scrape. Those are rare, since the API server keeps its connections."""
    try:
        seen = cert_file.read_bytes(), key_file.read_bytes()
        listener = current = _load(cert_file, key_file)
        ends = expiry(seen[0])
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot use {cert_file} and {key_file} as a PEM certificate and its key: {error}") from None

    def reload() -> None:
        nonlocal seen, current, ends
        try:
            if (contents := (cert_file.read_bytes(), key_file.read_bytes())) != seen:
                seen = contents
                current, ends = _load(cert_file, key_file), expiry(seen[0])
                log.info("reloaded the certificate")
        except (OSError, ValueError) as error:  # One file may have been replaced, and the other not yet.
            log.warning("keeping the old certificate: %s", error)

    def choose(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
        reload()
        connection.context = current

    def measure() -> float:
        reload()
        return ends.timestamp()

    listener.sni_callback = choose
    _EXPIRY.set_function(measure)
    return listener


def _load(cert_file: Path, key_file: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert_file, key_file, password="")  # With none, an encrypted key prompts for one.
    return context
