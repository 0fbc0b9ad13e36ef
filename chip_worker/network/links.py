"""A chip's links: one gRPC stream to each neighbour, and the router that forwards between them.

A frame is a fixed header and then raw bytes, because a protobuf `bytes` field halves throughput.
A gRPC message costs as much as copying a megabyte, so each takes all the frames that are waiting.
To a neighbour on the same host, a large payload stays in the arena and its header says where. If a
frame is for that neighbour's own device, it goes straight to the device's pipe while that has room.
A stream that breaks is opened again, and `delivery` makes good what was lost with it.
"""

import contextlib
import dataclasses
import functools
import json
import queue
import struct
import threading
from collections.abc import Callable, Iterator, Mapping

import grpc

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.network import streams
from chip_worker.network.arena import LEAST_BYTES, Arena, Loan, Window
from chip_worker.network.delivery import NO_RECEIPT, Inbound, Outbound, Receipt
from chip_worker.network.mailbox import ENVELOPE, Label, Mailbox, Payload
from chip_worker.network.pipes import Inlet, Outlet
from pod_proto import channels, chip_pb2
from pod_proto.security import Secrets

SERVICE, METHOD = "podsim.Link", "Carry"

# A label; the piece's size, its offset, and the size of the whole message; and a loan.
_HEADER = struct.Struct("<qiqiiiqqqqq")
_NO_LOAN = Loan(-1, -1)  # The piece follows the header.
_ALIGNMENT = 8  # Of frames, so that NumPy can use a payload where it lies.
_CONNECT_SECONDS = 15
# The pause doubles while a link is turned away. Or a large pod's would starve the chips they await.
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.05, 2.0
# Then a link asks after its last messages. Only sending shows it that its stream has broken.
_IDLE_SECONDS = 0.5

_OPTIONS = (
    *channels.OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),  # Well within the controller's patience with a run.
)

# In a stream's metadata, the sender's invitation. The reader repeats it if it can open the arena.
_ARENA = "podsim-arena"
_PIPES = "podsim-pipes"  # It then adds its own invitations, by device.
# There too, the sending chip and the link's number. The reader repeats it once it is listening.
_LINK = "podsim-link"
_NETWORK = "podsim-network"

Frame = tuple[Payload, Payload]


class Link:
    """The sending end. Sending never blocks, so two chips that both send first cannot deadlock."""

    def __init__(
        self,
        ends: tuple[int, int],
        address: str,
        secrets: Secrets,
        network: str,
        offered: Arena | None,
        receipt: Callable[[], Receipt],
    ) -> None:
        """`receipt` is for what has come the other way."""
        self.address = address
        self.outbound = Outbound()
        self._chip, self._neighbour = ends
        self._receipt = receipt
        self._bytes_sent = self._bytes_lent = 0
        self._frames: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()  # None only wakes.
        self._channel = secrets.channel(address, _OPTIONS)
        self._arena: Arena | None = None
        self._outlets: dict[int, Outlet] = {}  # By device.
        self._failure = ""
        self._is_answered = threading.Event()
        self._is_closed = threading.Event()
        self._counting = threading.Lock()
        names = (*channels.credentials(secrets.token), (_NETWORK, network))
        threading.Thread(target=self._stay_connected, args=(names, offered), daemon=True).start()

    def verify(self) -> None:
        if not self._is_answered.wait(_CONNECT_SECONDS):
            raise PodError(
                Code.UNAVAILABLE,
                f"Chip {self._neighbour} at {self.address} did not answer its neighbour in "
                f"{_CONNECT_SECONDS} s. Nodes must be able to reach each other on any TCP port.",
            )
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._failure:
            link = f"The link from chip {self._chip} to chip {self._neighbour} at {self.address}"
            raise PodError(Code.INTERNAL, f"{link} cannot be used: {self._failure}")

    def send(self, label: Label, piece: Payload, offset: int, total: int) -> None:
        self._raise_if_failed()
        size, arena = len(piece), self._arena
        loan = arena.lend(piece, self) if arena and size >= LEAST_BYTES else None
        with self._counting:
            self._bytes_sent += 0 if label.site == ENVELOPE else size
            self._bytes_lent += size if loan else 0
        if loan or size < LEAST_BYTES:
            header = _HEADER.pack(*label, size, offset, total, *(loan or _NO_LOAN))
            part, outlet = b"" if loan else piece, self._outlets.get(label.receiver)
            if not (outlet and outlet.write(b"".join(_padded(header, part)))):
                self._frames.put((header, part))
            return
        for start in range(0, size, channels.PIECE_BYTES):
            part = piece[start : start + channels.PIECE_BYTES]
            header = _HEADER.pack(*label, len(part), offset + start, total, *_NO_LOAN)
            self._frames.put((header, part))

    def send_receipt(self) -> None:
        self._frames.put(None)

    def close(self) -> None:
        """For a neighbour that is gone."""
        self._is_closed.set()
        self._frames.put(None)
        self._channel.close()
        self._outlets = {}
        if self._arena:
            self._arena.write_off(self)

    def status(self) -> chip_pb2.LinkStatus:
        return chip_pb2.LinkStatus(
            neighbour=self._neighbour, bytes_sent=self._bytes_sent, bytes_lent=self._bytes_lent
        )

    def _stay_connected(self, names: streams.Metadata, offered: Arena | None) -> None:
        metadata = (
            *names,
            (_LINK, f"{self._chip} {self.outbound.link}"),
            (_ARENA, offered.invitation if offered else ""),
        )
        pause = _LEAST_PAUSE_SECONDS
        try:
            while not self._failure and not self._is_closed.is_set():
                sender = streams.Sender(self._channel, f"/{SERVICE}/{METHOD}", metadata)
                try:
                    if _LINK in sender.answer:
                        self._arena = offered if _ARENA in sender.answer else None
                        self._open_pipes(json.loads(sender.answer.get(_PIPES, "[]")))
                        self._drain(sender)
                        pause = _LEAST_PAUSE_SECONDS
                    else:
                        sender.wait_for_end()
                finally:
                    sender.abandon()
                if not self._is_closed.wait(pause):
                    self._failure = sender.refusal
                pause = min(2 * pause, _MOST_PAUSE_SECONDS)
        except Exception as error:
            self._failure = streams.describe_failure(error)
        self._is_answered.set()

    def _open_pipes(self, invitations: list[tuple[int, str]]) -> None:
        with contextlib.suppress(OSError):
            link = self.outbound.link
            self._outlets = {device: Outlet(x, link, self._chip) for device, x in invitations}

    def _drain(self, sender: streams.Sender) -> None:
        """Returns when the stream breaks, or the link is closed."""
        self._catch_up(sender)
        self._is_answered.set()
        while sender.is_open and not self._is_closed.is_set():
            try:
                parts = self._waiting_parts(_IDLE_SECONDS if self.outbound.unconfirmed() else None)
                asks = False
            except queue.Empty:
                parts, asks = [], True
            sender.send(self.outbound.seal(parts, self._receipt(), asks=asks))
            del parts  # Or an idle link would hold them.

    def _catch_up(self, sender: streams.Sender) -> None:
        sender.send(self.outbound.seal([], self._receipt(), asks=False))
        for message in self.outbound.unconfirmed():
            sender.send(message)

    def _waiting_parts(self, seconds: float | None) -> list[Payload]:
        """About one message's worth. Raises queue.Empty if nothing happens for `seconds`."""
        parts: list[Payload] = []
        size = 0
        while True:
            if frame := self._frames.get(timeout=seconds):
                parts += _padded(*frame)
                size += len(frame[1])
            if size >= channels.PIECE_BYTES or self._frames.empty():
                return parts


def _padded(header: Payload, piece: Payload) -> tuple[Payload, ...]:
    return header, piece, bytes(-len(piece) % _ALIGNMENT)


@dataclasses.dataclass
class _Reader:
    """The receiving end of a link, which outlasts its streams."""

    neighbour: int
    inbound: Inbound
    window: Window | None
    stream: grpc.ServicerContext


class Router:
    """A chip's end of one network: the whole pod's, or that of a slice that a job has of it."""

    def __init__(
        self, slice_: Slice, chip: int, secrets: Secrets, shared_host: str | None, network: str = ""
    ) -> None:
        """Neighbours that listen on `shared_host` are offered the arena."""
        self.network = network
        self.slice = slice_
        self.arena = Arena()
        self.links: dict[int, Link] = {}
        self.mailboxes = {x: Mailbox(Inlet(self._from_pipe)) for x in slice_.devices_of(chip)}
        self.bytes_received = 0
        self._secrets = secrets
        self._shared_host = shared_host
        self._chip = chip
        self._readers: dict[int, _Reader] = {}  # By neighbour.
        self._opening = threading.Lock()
        self.reroute(slice_)

    def reroute(self, slice_: Slice) -> None:
        """Frames under way still arrive, and their labels make the order irrelevant."""
        fabric = slice_.fabric
        self._next_hop = functools.cache(lambda to: fabric.next_hop(self._chip, slice_.chip_of(to)))

    def connect(self, addresses: Mapping[int, str]) -> None:
        for neighbour, address in addresses.items():
            old = self.links.get(neighbour)
            if not old or old.address != address:
                is_near = address.rpartition(":")[0].strip("[]") == self._shared_host
                offered = self.arena if is_near else None
                ends, receipt = (self._chip, neighbour), functools.partial(self._receipt, neighbour)
                self.links[neighbour] = Link(
                    ends, address, self._secrets, self.network, offered, receipt
                )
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

    def close(self) -> None:
        for link in self.links.values():
            link.close()
        with self._opening:
            for reader in self._readers.values():
                reader.stream.cancel()
            self._readers.clear()
        self.links = {}

    def carry(self, context: grpc.ServicerContext) -> None:
        """Reads a neighbour's stream until it ends."""
        metadata = context.invocation_metadata()
        name, invitation = (str(dict(metadata).get(key, "")) for key in (_LINK, _ARENA))
        neighbour, link = map(int, name.split())
        reader = self._reader(neighbour, link, invitation, context)
        answer = [(_LINK, name)]
        if reader.window:
            pipes = [(device, each.inlet.invitation) for device, each in self.mailboxes.items()]
            answer += (_ARENA, invitation), (_PIPES, json.dumps(pipes))
        streams.receive(context, functools.partial(self._receive, reader), answer)

    def _reader(
        self, neighbour: int, link: int, invitation: str, stream: grpc.ServicerContext
    ) -> _Reader:
        with self._opening:
            if reader := self._readers.get(neighbour):
                reader.stream.cancel()  # If only the sender saw it break, it still holds a thread.
                reader.stream = stream
            if not reader or reader.inbound.link != link:
                reader = self._readers[neighbour] = _Reader(neighbour, Inbound(link), None, stream)
                with contextlib.suppress(OSError, ValueError):
                    reader.window = Window(invitation)
            return reader

    def _receipt(self, neighbour: int) -> Receipt:
        reader = self._readers.get(neighbour)
        return reader.inbound.receipt if reader else NO_RECEIPT

    def _receive(self, reader: _Reader, message: bytes) -> None:
        frames, asks, receipt = reader.inbound.open(message)
        if back := self.links.get(reader.neighbour):
            back.outbound.confirm(receipt)
            if asks:
                back.send_receipt()
        self._pass_on(reader.window, frames)

    def _from_pipe(self, link: int, neighbour: int, frame: memoryview) -> None:
        """One from a chip that has since been replaced belongs to a run that was aborted."""
        if (reader := self._readers.get(neighbour)) and reader.inbound.link == link:
            self._pass_on(reader.window, frame)

    def _pass_on(self, window: Window | None, frames: memoryview) -> None:
        """Delivers or forwards each frame."""
        at = 0
        while at < len(frames):
            *label, size, offset, total, start, flag = _HEADER.unpack_from(frames, at)
            at += _HEADER.size
            if window and flag != _NO_LOAN.flag:
                piece = window.borrow(Loan(start, flag), size)
            else:
                piece = frames[at : at + size]
                at += size + -size % _ALIGNMENT
            named = Label(*label)
            self.bytes_received += 0 if named.site == ENVELOPE else size
            self.send(named, piece, offset, total)


def handler(token: str, routers: Mapping[str, Router]) -> grpc.GenericRpcHandler:
    """`routers` are by network, and may come and go."""

    def carry(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        metadata = context.invocation_metadata()
        if not channels.is_authorized(metadata, token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, channels.WRONG_TOKEN)
        if not (router := routers.get(str(dict(metadata).get(_NETWORK)))):
            context.abort(grpc.StatusCode.UNAVAILABLE, "This chip is not on that network yet.")
        router.carry(context)
        return b""

    method: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_unary_rpc_method_handler(carry)
    return grpc.method_handlers_generic_handler(SERVICE, {METHOD: method})
