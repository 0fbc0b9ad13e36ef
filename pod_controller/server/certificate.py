"""Makes a pod's TLS certificate, which signs itself: clients are given it, and trust no other."""

import datetime
import ipaddress
import os
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from chip_worker.errors import Code, PodError
from pod_proto import channels
from pod_proto.security import SERVER_NAME

_FILE = "identity.pem"
_LIFE = datetime.timedelta(days=3650)
_CLOCK_SKEW = datetime.timedelta(days=1)


def file_in(folder: Path) -> Path:
    """The key and then the certificate. A state folder keeps them, so clients need not change."""
    if not (file := folder / _FILE).exists():
        draft = file.with_suffix(".new")
        draft.touch(mode=0o600)
        with draft.open("wb", buffering=0) as opened:
            opened.write(_make())
            os.fsync(opened.fileno())
        draft.rename(file)
    server_context(file)  # An empty one would otherwise pass for no TLS.
    return file


def server_context(file: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(file, password=b"")
    except OSError as error:
        message = (
            f"{file} does not hold a key and its certificate: {error}. Delete it, and the pod "
            "makes new ones."
        )
        raise PodError(Code.FAILED_PRECONDITION, message) from None
    return context


def read(file: Path) -> tuple[bytes, bytes]:
    """The certificate and the key."""
    key, mark, rest = file.read_bytes().partition(b"-----BEGIN CERTIFICATE-----")
    return mark + rest, key


def _make() -> bytes:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
    loopback = x509.IPAddress(ipaddress.ip_address(channels.LOOPBACK))
    names = x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME), loopback])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - _CLOCK_SKEW, now + _LIFE
    )
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)
