"""The controller's command stream to one chip."""

import asyncio
import collections
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence

import grpc

from chip_worker.errors import Code, PodError
from chip_worker.ir import dtypes, encoding
from pod_controller.runtime.shards import ChipProcess
from pod_proto import channels, chip_pb2_grpc
from pod_proto.chip_pb2 import Command, Reply
from pod_proto.program_pb2 import Callback
from pod_proto.security import Secrets

# gRPC answers pings outside Python, so a chip deep in a long op still answers. A frozen one cannot.
_SILENCE_SECONDS = 5
_OPTIONS = (
    *channels.OPTIONS,
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", _SILENCE_SECONDS * 1000),
    ("grpc.http2.ping_timeout_ms", _SILENCE_SECONDS * 1000),
)


class ChipConnection(ChipProcess):
    """Every command gets one last reply, which carries a failure if the chip is lost first.

    Commands wait until it is opened, so a chip takes work while it is still being started.
    """

    def __init__(self, name: str, join: Command.Join, on_loss: Callable[[], None]) -> None:
        super().__init__()
        self.address = ""
        self._reader: asyncio.Task[None] | None = None
        self._name = name
        self._on_loss = on_loss
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._pieces: dict[int, list[bytes]] = {}
        self._on_callback: dict[int, Callable[[Callback], None]] = {}
        self._outbox: asyncio.Queue[Iterable[Command]] = asyncio.Queue()
        self.tell(Command(join=join))

    def open(self, address: str, secrets: Secrets) -> None:
        self.address = address
        self._reader = asyncio.create_task(self._read_replies(secrets))

    def tell(self, command: Command) -> None:
        """Sends a command that has no reply."""
        if not self.loss:
            self._outbox.put_nowait([command])

    def ask(
        self, command: Command, on_callback: Callable[[Callback], None] | None = None
    ) -> asyncio.Future[Reply]:
        number, reply = self._expect()
        command.id = number
        if on_callback:
            self._on_callback[number] = on_callback
            reply.add_done_callback(lambda _: self._on_callback.pop(number))
        self.tell(command)
        return reply

    def write(self, buffer: int, array: dtypes.Array) -> asyncio.Future[Reply]:
        command_id, reply = self._expect()

        def pieces() -> Iterator[Command]:
            data, kind = dtypes.as_bytes(array), encoding.encode_type(array)
            for start in range(0, max(len(data), 1), channels.PIECE_BYTES):
                piece = bytes(data[start : start + channels.PIECE_BYTES])
                write = Command.Write(buffer=buffer, type=kind, offset=start, data=piece)
                yield Command(id=command_id, write=write)

        if not self.loss:
            self._outbox.put_nowait(pieces())
        return reply

    async def read(self, buffer: int) -> list[bytes]:
        command = Command(read=Command.Read(buffer=buffer))
        answer = self.ask(command)
        pieces = self._pieces[command.id] = []
        try:
            reply = await answer
        finally:
            del self._pieces[command.id]
        if reply.HasField("failure"):
            raise PodError.from_proto(reply.failure)
        return [*pieces, reply.data]

    def flush(self) -> None:
        if self.freed_buffers or self.freed_programs:
            self.tell(Command())

    def _expect(self) -> tuple[int, asyncio.Future[Reply]]:
        command_id, reply = next(self._ids), asyncio.Future[Reply]()
        if self.loss:
            reply.set_result(Reply(failure=self.loss.to_proto()))
        else:
            self._waiting[command_id] = reply
        return command_id, reply

    async def _commands(self) -> AsyncIterator[Command]:
        while not self.loss:
            for command in await self._outbox.get():
                command.freed_buffers.extend(_drain(self.freed_buffers))
                command.freed_programs.extend(_drain(self.freed_programs))
                yield command

    async def _read_replies(self, secrets: Secrets) -> None:
        cause = "its process ended"
        channel = secrets.asynchronous_channel(self.address, _OPTIONS)
        control = chip_pb2_grpc.ChipStub(channel).Control
        metadata = channels.credentials(secrets.token)
        try:
            async for reply in control(self._commands(), metadata=metadata):
                if reply.more:
                    self._pieces.get(reply.id, []).append(reply.data)
                elif reply.HasField("callback"):
                    self._on_callback[reply.id](reply.callback)
                elif (waiting := self._waiting.pop(reply.id, None)) and not waiting.done():
                    waiting.set_result(reply)
        except grpc.aio.AioRpcError as error:
            if "timeout" in str(error.details()).lower():
                cause = f"it has not answered for {_SILENCE_SECONDS} s, and may be frozen"
        finally:
            self.lose(cause)
            await channel.close()

    def lose(self, cause: str) -> None:
        message = (
            f"Lost {self._name}: {cause}. The arrays on it are gone. The pod starts a new chip in "
            "its place, so make them again or restore a checkpoint."
        )
        self.close(PodError(Code.UNAVAILABLE, message))

    def close(self, loss: PodError) -> None:
        """The chip forgets all that it has been sent on this connection."""
        if self.loss:
            return
        self.loss = loss
        self._outbox.put_nowait([])  # Lets `_commands` end.
        if self._reader and self._reader is not asyncio.current_task():
            self._reader.cancel()
        self._on_loss()
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result(Reply(failure=self.loss.to_proto()))
        self._waiting.clear()


async def succeed(replies: Sequence[asyncio.Future[Reply]]) -> None:
    for reply in [await reply for reply in replies]:
        if reply.HasField("failure"):
            raise PodError.from_proto(reply.failure)


def _drain(items: collections.deque[int]) -> list[int]:
    return [items.popleft() for _ in range(len(items))]
