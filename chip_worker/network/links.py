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

from chip_worker.hardware import Slice
from chip_worker.network.mailbox import Label, Mailbox, Payload
from pod_proto import channels, chip_pb2

SERVICE, METHOD = "podsim.Link", "Carry"

# A label, then the piece's size, its offset, and the size of the whole message.
_HEADER = struct.Struct("<qiqiiiqqq")
_ALIGNMENT = 8  # Of frames, so that NumPy can use a payload where it lies.
_CONNECT_SECONDS = 30

Frame = tuple[Payload, Payload]


class Link:
    """The sending end. Sending never blocks, so two chips that both send first cannot deadlock."""

    def __init__(self, neighbour: int, address: str, token: str) -> None:
        self._status = chip_pb2.LinkStatus(neighbour=neighbour)
        self._frames: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._channel = grpc.insecure_channel(address, channels.OPTIONS)
        grpc.channel_ready_future(self._channel).result(_CONNECT_SECONDS)
        carry: grpc.StreamUnaryMultiCallable[bytes, bytes]
        carry = self._channel.stream_unary(f"/{SERVICE}/{METHOD}")
        self._call = carry.future(self._drain(), metadata=channels.credentials(token))

    def send(self, header: Payload, piece: Payload) -> None:
        self._frames.put((header, piece))

    def status(self) -> chip_pb2.LinkStatus:
        return self._status

    def _drain(self) -> Iterator[bytes]:
        while True:
            yield self._next_message()

    def _next_message(self) -> bytes:
        parts: list[Payload] = []
        size = 0
        while not parts or (size < channels.PIECE_BYTES and not self._frames.empty()):
            header, piece = self._frames.get()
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
        self._next_hop = functools.cache(lambda device: pod.next_hop(chip, pod.chip_of(device)))

    def connect(self, addresses: Mapping[int, str]) -> None:
        for neighbour, address in addresses.items():
            self.links[neighbour] = Link(neighbour, address, self._token)

    def send(self, label: Label, payload: Payload) -> None:
        """The payload is not copied, so it must never change afterwards."""
        total = len(payload)
        if label.receiver in self.mailboxes:
            self.mailboxes[label.receiver].deliver(label, payload, 0, total)
            return
        link = self.links[self._next_hop(label.receiver)]
        for offset in range(0, max(total, 1), channels.PIECE_BYTES):
            piece = payload[offset : offset + channels.PIECE_BYTES]
            link.send(_HEADER.pack(*label, len(piece), offset, total), piece)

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
            self.links[self._next_hop(label.receiver)].send(frame[: _HEADER.size], piece)
        return _HEADER.size + len(piece) + -len(piece) % _ALIGNMENT
