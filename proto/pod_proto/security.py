"""A pod's secrets, and connections that use them. Whatever leaves loopback goes through TLS."""

import dataclasses
import ipaddress
from collections.abc import Sequence
from typing import Any

import grpc

from pod_proto import channels

# The name in every pod's certificate. Its owner is told by the key, and not by an address.
SERVER_NAME = "podsim"

Options = Sequence[tuple[str, Any]]


@dataclasses.dataclass(frozen=True)
class Secrets:
    """Without a certificate, nothing is encrypted. Only a server needs the key. Both are PEM."""

    token: str = dataclasses.field(repr=False)
    certificate: bytes = b""
    key: bytes = dataclasses.field(default=b"", repr=False)

    def channel(self, address: str, options: Options = channels.OPTIONS) -> grpc.Channel:
        if not self.certificate:
            return grpc.insecure_channel(address, options)
        return grpc.secure_channel(address, *self._trusting(options))

    def asynchronous_channel(self, address: str, options: Options) -> grpc.aio.Channel:
        if not self.certificate:
            return grpc.aio.insecure_channel(address, options)
        return grpc.aio.secure_channel(address, *self._trusting(options))

    def listen(self, server: grpc.Server | grpc.aio.Server, address: str) -> int:
        """Returns the port."""
        if not self.certificate:
            return server.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials([(self.key, self.certificate)])
        return server.add_secure_port(address, credentials)

    def _trusting(self, options: Options) -> tuple[grpc.ChannelCredentials, Options]:
        named = (*options, ("grpc.ssl_target_name_override", SERVER_NAME))
        return grpc.ssl_channel_credentials(self.certificate), named


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
