"""A chip's links: one gRPC stream to each neighbour, and the router that forwards between them.

A frame is a fixed header and then raw bytes, because a protobuf `bytes` field halves throughput.
A gRPC message costs as much as copying a megabyte, so each takes all the frames that are waiting.
To a neighbour on the same host, a large payload stays in the arena and its header says where.
"""

import contextlib
import functools
import queue
import struct
import threading
from collections.abc import Iterator, Mapping

import grpc

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.network import streams
from chip_worker.network.arena import LEAST_BYTES, Arena, Loan, Window
from chip_worker.network.mailbox import Label, Mailbox, Payload
from pod_proto import channels, chip_pb2

SERVICE, METHOD = "podsim.Link", "Carry"

# A label; the piece's size, its offset, and the size of the whole message; and a loan.
_HEADER = struct.Struct("<qiqiiiqqqqq")
_NO_LOAN = Loan(-1, -1)  # The piece follows the header.
_ALIGNMENT = 8  # Of frames, so that NumPy can use a payload where it lies.
_CONNECT_SECONDS = 15

# In a stream's metadata, the sender's invitation. The reader repeats it if it can open the arena.
_ARENA = "podsim-arena"

Frame = tuple[Payload, Payload]


class Link:
    """The sending end. Sending never blocks, so two chips that both send first cannot deadlock."""

    def __init__(self, neighbour: int, address: str, token: str, offered: Arena | None) -> None:
        self.address = address
        self._neighbour = neighbour
        self._bytes_sent = self._bytes_lent = 0
        self._frames: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()
        self._channel = grpc.insecure_channel(address, channels.OPTIONS)
        self._arena: Arena | None = None
        self._is_answered = threading.Event()
        self._counting = threading.Lock()
        threading.Thread(target=self._drain, args=(token, offered), daemon=True).start()

    def verify(self) -> None:
        if not self._is_answered.wait(_CONNECT_SECONDS):
            raise PodError(
                Code.UNAVAILABLE,
                f"Chip {self._neighbour} at {self.address} did not answer its neighbour in "
                f"{_CONNECT_SECONDS} s. Nodes must be able to reach each other on any TCP port.",
            )

    def send(self, label: Label, piece: Payload, offset: int, total: int) -> None:
        size, arena = len(piece), self._arena
        loan = arena.lend(piece, self) if arena and size >= LEAST_BYTES else None
        with self._counting:
            self._bytes_sent += size
            self._bytes_lent += size if loan else 0
        if loan:
            self._frames.put((_HEADER.pack(*label, size, offset, total, *loan), b""))
            return
        for start in range(0, max(size, 1), channels.PIECE_BYTES):
            part = piece[start : start + channels.PIECE_BYTES]
            header = _HEADER.pack(*label, len(part), offset + start, total, *_NO_LOAN)
            self._frames.put((header, part))

    def close(self) -> None:
        """For a neighbour that is gone."""
        self._frames.put(None)
        self._channel.close()
        if self._arena:
            self._arena.write_off(self)

    def status(self) -> chip_pb2.LinkStatus:
        return chip_pb2.LinkStatus(
            neighbour=self._neighbour, bytes_sent=self._bytes_sent, bytes_lent=self._bytes_lent
        )

    def _drain(self, token: str, offered: Arena | None) -> None:
        metadata = (*channels.credentials(token), (_ARENA, offered.invitation if offered else ""))
        sender = streams.Sender(self._channel, f"/{SERVICE}/{METHOD}", metadata)
        self._arena = offered if _ARENA in sender.answer else None
        self._is_answered.set()
        while message := self._next_message():
            sender.send(message)
            del message  # Or an idle link would hold it.
        sender.wait_for_end()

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
        return b"".join(parts)


class Router:
    def __init__(self, pod: Slice, chip: int, token: str, shared_host: str | None) -> None:
        """Neighbours that listen on `shared_host` are offered the arena."""
        self.pod = pod
        self.arena = Arena()
        self.links: dict[int, Link] = {}
        self.mailboxes = {device: Mailbox() for device in pod.devices_of(chip)}
        self.bytes_received = 0
        self._token = token
        self._shared_host = shared_host
        self._chip = chip
        self.reroute(pod)

    def reroute(self, pod: Slice) -> None:
        """Frames under way still arrive, and their labels make the order irrelevant."""
        self._next_hop = functools.cache(lambda to: pod.next_hop(self._chip, pod.chip_of(to)))

    def connect(self, addresses: Mapping[int, str]) -> None:
        for neighbour, address in addresses.items():
            old = self.links.get(neighbour)
            if not old or old.address != address:
                is_near = address.rpartition(":")[0].strip("[]") == self._shared_host
                offered = self.arena if is_near else None
                self.links[neighbour] = Link(neighbour, address, self._token, offered)
                if old:
                    old.close()

    def send(self, label: Label, piece: Payload, offset: int, total: int) -> None:
        """The piece is not copied, so it must never change afterwards.

        With no way on, it belongs to a run that the controller has aborted.
        """
        if label.receiver in self.mailboxes:
            self.mailboxes[label.receiver].deliver(label, piece, offset, total)
        elif (neighbour := self._next_hop(label.receiver)) in self.links:
            self.links[neighbour].send(label, piece, offset, total)

    def handler(self) -> grpc.GenericRpcHandler:
        carry: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_unary_rpc_method_handler(
            self._carry
        )
        return grpc.method_handlers_generic_handler(SERVICE, {METHOD: carry})

    def _carry(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        metadata = context.invocation_metadata()
        if not channels.is_authorized(metadata, self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, channels.WRONG_TOKEN)
        window, invitation = None, str(dict(metadata).get(_ARENA, ""))
        with contextlib.suppress(OSError, ValueError):
            window = Window(invitation)
        context.send_initial_metadata(((_ARENA, invitation),) if window else ())
        streams.receive(context, functools.partial(self._receive, window))
        return b""

    def _receive(self, window: Window | None, message: bytes) -> None:
        """Delivers or forwards each frame."""
        frames, at = memoryview(message), 0
        while at < len(frames):
            *label, size, offset, total, start, flag = _HEADER.unpack_from(frames, at)
            at += _HEADER.size
            if window and flag != _NO_LOAN.flag:
                piece = window.borrow(Loan(start, flag), size)
            else:
                piece = frames[at : at + size]
                at += size + -size % _ALIGNMENT
            self.bytes_received += size
            self.send(Label(*label), piece, offset, total)
