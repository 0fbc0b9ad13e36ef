"""Carries connections from loopback to a pod through TLS, for JAX's client, which speaks none.

It is a process, since JAX may wait for the pod without releasing the GIL. It holds no secret: the
token only passes through it.
"""

import asyncio
import contextlib
import functools
import ssl
import subprocess
import sys

from pod_proto import channels
from pod_proto.security import SERVER_NAME

_running: list[subprocess.Popen[bytes]] = []  # Each ends when its input closes.


@functools.cache
def address_for(address: str, certificate: bytes) -> str:
    """Where a client without TLS finds the pod, for as long as this process lives."""
    if not certificate:
        return address
    command = [sys.executable, "-P", "-m", __name__, address, certificate.decode()]
    # In a session of its own, Ctrl-C does not reach it before the script has saved its work.
    relay = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    )
    assert relay.stdout
    _running.append(relay)
    return channels.join_address(channels.LOOPBACK, int(relay.stdout.readline()))


async def _serve(address: str, certificate: str) -> None:
    host, _, port = address.rpartition(":")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(cadata=certificate)
    tls.set_alpn_protocols(["h2"])

    async def relay(near_reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        with contextlib.closing(near), contextlib.suppress(OSError):
            far_reader, far = await asyncio.open_connection(
                host.strip("[]"), port, ssl=tls, server_hostname=SERVER_NAME
            )
            await asyncio.gather(_pump(near_reader, far), _pump(far_reader, near))

    server = await asyncio.start_server(relay, channels.LOOPBACK, 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


async def _pump(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with contextlib.closing(target), contextlib.suppress(OSError):
        while data := await source.read(channels.PIECE_BYTES):
            target.write(data)
            await target.drain()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
