"""A server certificate that follows its files."""

import logging
import ssl
from pathlib import Path

from berth.model.errors import BadInput

log = logging.getLogger(__name__)


def reloading_context(cert_file: Path, key_file: Path) -> ssl.SSLContext:
    """The files are read at each handshake. Those are rare, since the API server keeps its connections."""
    try:
        seen = cert_file.read_bytes(), key_file.read_bytes()
        listener = current = _load(cert_file, key_file)
    except OSError as error:
        raise BadInput(f"cannot use {cert_file} and {key_file} as a PEM certificate and its key: {error}") from None

    def choose(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
        nonlocal seen, current
        try:
            if (contents := (cert_file.read_bytes(), key_file.read_bytes())) != seen:
                seen = contents
                current = _load(cert_file, key_file)
                log.info("reloaded the certificate")
        except OSError as error:  # One file may have been replaced, and the other not yet.
            log.warning("keeping the old certificate: %s", error)
        connection.context = current

    listener.sni_callback = choose
    return listener


def _load(cert_file: Path, key_file: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert_file, key_file, password="")  # With none, an encrypted key prompts for one.
    return context
