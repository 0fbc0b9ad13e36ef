"""A chip's links: one gRPC stream to each neighbour, and the router that forwards between them.

A frame is a fixed header and then raw bytes, because a protobuf `bytes` field halves throughput.
A gRPC message costs as much as copying a megabyte, so each takes all the frames that are waiting.
"""

import functools
import queue
import struct
import threading
from collections.abc import Iterator, Mapping

import grpc

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.network.mailbox import Label, Mailbox, Payload
from pod_proto import channels, chip_pb2

SERVICE, METHOD = "podsim.Link", "Carry"

# A label, then the piece's size, its offset, and the size of the whole message.
_HEADER = struct.Struct("<qiqiiiqqq")
_ALIGNMENT = 8  # Of frames, so that NumPy can use a payload where it lies.
_CONNECT_SECONDS = 15

Frame = tuple[Payload, Payload]


class Link:
    """The sending end. Sending never blocks, so two chips that both send first cannot deadlock."""

    def __init__(self, neighbour: int, address: str, token: str) -> None:
        self.address = address
        self._status = chip_pb2.LinkStatus(neighbour=neighbour)
        self._frames: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()
        self._channel = grpc.insecure_channel(address, channels.OPTIONS)
        carry: grpc.StreamUnaryMultiCallable[bytes, bytes]
        carry = self._channel.stream_unary(f"/{SERVICE}/{METHOD}")
        metadata = channels.credentials(token)
        self._call = carry.future(self._drain(), metadata=metadata, wait_for_ready=True)

    def verify(self) -> None:
        try:
            grpc.channel_ready_future(self._channel).result(_CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            raise PodError(
                Code.UNAVAILABLE,
                f"Chip {self._status.neighbour} at {self.address} did not answer its neighbour in "
                f"{_CONNECT_SECONDS} s. Nodes must be able to reach each other on any TCP port.",
            ) from None

    def send(self, header: Payload, piece: Payload) -> None:
        self._frames.put((header, piece))

    def close(self) -> None:
        self._frames.put(None)
        self._channel.close()

    def status(self) -> chip_pb2.LinkStatus:
        return self._status

    def _drain(self) -> Iterator[bytes]:
        yield from iter(self._next_message, b"")

    def _next_message(self) -> bytes:
        """It is empty once the link is closed."""
        parts: list[Payload] = []
        size = 0
        while not parts or (size < channels.PIECE_BYTES and not self._frames.empty()):
            if (frame := self._frames.get()) is None:
                return b""
            header, piece = frame
            parts += header, piece, bytes(-len(piece) % _ALIGNMENT)
            size += len(piece)
            self._status.frames_sent += 1
        self._status.bytes_sent += size
        return b"".join(parts)


class Router:
    def __init__(self, pod: Slice, chip: int, token: str) -> None:
        self.pod = pod
        self.links: dict[int, Link] = {}
        self.mailboxes = {device: Mailbox() for device in pod.devices_of(chip)}
        self.bytes_received = 0
        self._token = token
        self._counting = threading.Lock()
        self._chip = chip
        self.reroute(pod)

    def reroute(self, pod: Slice) -> None:
        """Frames under way still arrive, and their labels make the order irrelevant."""
        self._next_hop = functools.cache(lambda to: pod.next_hop(self._chip, pod.chip_of(to)))

    def connect(self, addresses: Mapping[int, str]) -> None:
        for neighbour, address in addresses.items():
            old = self.links.get(neighbour)
            if not old or old.address != address:
                self.links[neighbour] = Link(neighbour, address, self._token)
                if old:
                    old.close()

    def send(self, label: Label, payload: Payload) -> None:
        """The payload is not copied, so it must never change afterwards."""
        total = len(payload)
        if label.receiver in self.mailboxes:
            self.mailboxes[label.receiver].deliver(label, payload, 0, total)
            return
        for offset in range(0, max(total, 1), channels.PIECE_BYTES):
            piece = payload[offset : offset + channels.PIECE_BYTES]
            self._forward(label, _HEADER.pack(*label, len(piece), offset, total), piece)

    def _forward(self, label: Label, header: Payload, piece: Payload) -> None:
        """With no way on, the frame belongs to a run that the controller has aborted."""
        if (neighbour := self._next_hop(label.receiver)) in self.links:
            self.links[neighbour].send(header, piece)

    def handler(self) -> grpc.GenericRpcHandler:
        carry: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_unary_rpc_method_handler(
            self._carry
        )
        return grpc.method_handlers_generic_handler(SERVICE, {METHOD: carry})

    def _carry(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        if not channels.is_authorized(context.invocation_metadata(), self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, channels.WRONG_TOKEN)
        for message in messages:
            rest = memoryview(message)
            while rest:
                rest = rest[self._receive(rest) :]
        return b""

    def _receive(self, frame: memoryview) -> int:
        """Delivers or forwards the first frame, and returns its length."""
        *fields, size, offset, total = _HEADER.unpack_from(frame)
        label, piece = Label(*fields), frame[_HEADER.size : _HEADER.size + size]
        with self._counting:
            self.bytes_received += len(piece)
        if label.receiver in self.mailboxes:
            self.mailboxes[label.receiver].deliver(label, piece, offset, total)
        else:
            self._forward(label, frame[: _HEADER.size], piece)
        return _HEADER.size + len(piece) + -len(piece) % _ALIGNMENT
