"""How the webhook finds the recorder, and how the two know each other.

The recorder makes new keys each time it starts, and puts them in a Secret that only the webhook may read.
"""

import ssl
import tempfile
from pathlib import Path

import msgspec

from berth.serving.certificates import Identity

SERVER_NAME = "berth-recorder"


class RecorderKeys(msgspec.Struct, frozen=True):
    """The Secret's data."""

    url: bytes = b""
    authority: bytes = msgspec.field(name="ca.crt", default=b"")
    certificate: bytes = msgspec.field(name="tls.crt", default=b"")
    key: bytes = msgspec.field(name="tls.key", default=b"")


def secret_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/secrets/berth-recorder"


def mutual_tls(protocol: int, identity: Identity, authority: bytes) -> ssl.SSLContext:
    """For either end. It accepts only a peer whose certificate is from this authority."""
    context = ssl.SSLContext(protocol)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=authority.decode())
    with tempfile.TemporaryDirectory() as directory:  # The ssl module loads keys only from files.
        (path := Path(directory, "identity.pem")).write_bytes(identity.certificate + identity.key)
        context.load_cert_chain(path)
    return context
