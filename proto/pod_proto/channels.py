"""What both ends of every podsim connection agree on."""

import hmac
from collections.abc import Iterable
from typing import Any

LOOPBACK = "127.0.0.1"

# Larger messages are no faster, and hold up the ones behind them.
PIECE_BYTES = 1 << 20

# An error travels in a header, and gRPC drops those beyond 8 KiB.
_LONGEST_ERROR_BYTES = 6000
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")  # Any other byte is sent as %XX.

OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # A proxy in the environment would carry traffic away.
    ("grpc.so_reuseport", 0),  # Or two servers could share a port silently.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # The controller pings its chips every second, which gRPC would otherwise take for abuse.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ("grpc.http2.max_ping_strikes", 0),
)

WRONG_TOKEN = (
    "This pod refused the token. Connect as the user who started it, "
    "or set PODSIM_TOKEN to its token."
)

BELONGS_TO_SCRIPT = (
    "This pod was started by `podsim run` or `podsim estimate`, and ends when that command does. "
    "Stop the command instead."
)


def fit_error(message: str) -> str:
    """As much of `message` as gRPC is sure to deliver."""
    text, size = message.encode(errors="backslashreplace").decode(), 0
    for at, character in enumerate(text):
        size += sum(1 if byte in _UNESCAPED else 3 for byte in character.encode())
        if size > _LONGEST_ERROR_BYTES:
            return f"{text[:at]}..."
    return text


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable_address(host: str, port: int) -> str:
    """Where this machine finds a server that listens on `host`."""
    return join_address(LOOPBACK if host in ("0.0.0.0", "::", "localhost") else host, port)


def credentials(token: str) -> tuple[tuple[str, str], ...]:
    """The metadata that presents `token`."""
    return (("authorization", f"Bearer {token}"),)


def presented_token(metadata: Iterable[Any] | None) -> bytes:
    ((name, prefix),) = credentials("")
    presented = str(dict(metadata or ()).get(name, ""))
    return presented.removeprefix(prefix).encode() if presented.startswith(prefix) else b""


def is_authorized(metadata: Iterable[Any] | None, token: str) -> bool:
    return hmac.compare_digest(presented_token(metadata), token.encode())
