"""A server certificate that is reloaded when its files change."""

import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from prometheus_client import Gauge

from berth.model.errors import BadInput
from berth.serving.certificates import expiry

log = logging.getLogger(__name__)

_EXPIRY = Gauge("berth_webhook_certificate_expiry_timestamp_seconds", "When the certificate that is served ends.")


class CertificateFiles(NamedTuple):
    certificate: Path
    key: Path


def reloading_context(files: CertificateFiles, client_authority: Callable[[], str] | None = None) -> ssl.SSLContext:
    """The files are read at each handshake and scrape. Those are rare, since the API server keeps its connections.

    With a `client_authority`, clients are asked for a certificate, and one that is not from there is refused.
    """
    cert_file, key_file = files

    def read() -> tuple[bytes, bytes, str]:
        return cert_file.read_bytes(), key_file.read_bytes(), client_authority() if client_authority else ""

    try:
        seen = read()
        listener = current = _load(files, seen[2])
        ends = expiry(seen[0])
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot use {cert_file} and {key_file} as a PEM certificate and its key: {error}") from None

    def reload() -> None:
        nonlocal seen, current, ends
        try:
            if (contents := read()) != seen:
                seen = contents
                current, ends = _load(files, seen[2]), expiry(seen[0])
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
    # A connection keeps the listener's mode, but takes its authorities from the context that is chosen for it.
    listener.verify_mode = ssl.CERT_OPTIONAL if client_authority else ssl.CERT_NONE
    _EXPIRY.set_function(measure)
    return listener


def _load(files: CertificateFiles, client_authority: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*files, password="")  # With none, an encrypted key prompts for one.
    if client_authority:
        context.load_verify_locations(cadata=client_authority)
        context.verify_mode = ssl.CERT_OPTIONAL  # Or Python hides the certificate that the handshake has verified.
    return context
