"""Turns one process's requests into work for its devices, and their outcomes into replies."""

import asyncio
import collections
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Iterable, Sequence

import numpy as np

from chip_worker.errors import Code, PodError
from chip_worker.ir import encoding
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Value
from pod_controller.backends.pjrt import messages
from pod_controller.backends.pjrt.group import Group, Member
from pod_controller.backends.pjrt.launches import Launch
from pod_controller.backends.pjrt.programs import Program
from pod_controller.backends.pjrt.queues import Work
from pod_controller.compiler import formats
from pod_controller.runtime.session import Session
from pod_controller.runtime.shards import Outcome, first_failure
from pod_proto.pjrt_pb2 import Reply, Request
from pod_proto.program_pb2 import ArrayType


@dataclasses.dataclass
class _Arrival:
    """An array whose pieces are on their way."""

    put: Request.Put
    array: Array
    filled: int = 0


class Translator:
    def __init__(self, session: Session, group: Group, member: Member) -> None:
        self._session = session
        self._group = group
        self._member = member
        self._devices: dict[int, int] = {}  # Of each buffer, which the session may not have yet.
        self._programs: dict[int, Program] = {}
        self._arrivals: dict[int, _Arrival] = {}

    def handle(self, request: Request) -> None:
        """Calls the method named for the request."""
        if self._session.is_out_of_steps and not request.HasField("default_layout"):
            return
        self._drop(request.dropped_buffers)
        for handle in request.dropped_programs:
            self._programs.pop(handle, None)
        kind = str(request.WhichOneof("kind"))
        try:
            getattr(self, f"_on_{kind}")(getattr(request, kind), request.id)
        except Exception as error:
            self._fail(request.id, error)

    def _fail(self, call: int, cause: Exception) -> None:
        failure = PodError.wrap(cause, "to answer the PJRT plugin").to_proto()
        self._member.tell(Reply(id=call, failure=failure))

    def _answer(self, call: int, pending: Awaitable[Reply | None]) -> None:
        async def answer() -> None:
            try:
                reply = await pending or Reply()
            except Exception as error:
                self._fail(call, error)
            else:
                reply.id = call
                self._member.tell(reply)

        self._session.runtime.engine.spawn(answer())

    def _drop(self, buffers: Iterable[int]) -> None:
        by_device = collections.defaultdict(list)
        for handle in buffers:
            self._arrivals.pop(handle, None)
            if handle in self._devices:
                by_device[self._devices.pop(handle)].append(handle)
        for device, handles in by_device.items():
            self._group.queues.add(Work([device], functools.partial(self._session.delete, handles)))

    def _make(self, buffer: Request.Buffer, make: Callable[[], None], *sources: int) -> None:
        """A failure shows when the buffer is used."""

        def perform() -> None:
            try:
                make()
            except Exception as error:
                self._session.fail_arrays([buffer.handle], PodError.wrap(error, "to make an array"))

        self._require_own([buffer.device])
        self._devices[buffer.handle] = buffer.device
        devices = dict.fromkeys([buffer.device, *(self._devices[handle] for handle in sources)])
        self._group.queues.add(Work(list(devices), perform))

    def _read(self, handle: int, call: int, read: Callable[[], Awaitable[Reply | None]]) -> None:
        """What has been made already need not wait for a launch that came after it."""

        def perform() -> None:
            try:
                self._answer(call, read())
            except PodError as error:
                self._fail(call, error)

        if handle in self._devices and not self._session.knows(handle):
            self._group.queues.add(Work([self._devices[handle]], perform))
        else:
            perform()

    def _require_own(self, devices: Iterable[int]) -> None:
        if others := set(devices).difference(self._member.hello.devices):
            message = f"Device {min(others)} belongs to another process."
            raise PodError(Code.INVALID_ARGUMENT, message)

    def _on_hello(self, hello: Request.Hello, call: int) -> None:
        async def welcome() -> Reply:
            await _success(self._group.formed)
            return Reply(group=self._group.name)

        self._answer(call, welcome())

    def _on_goodbye(self, goodbye: Request.Goodbye, call: int) -> None:
        self._group.note_goodbye(self._member.hello.index, goodbye)
        self._member.tell(Reply(id=call))

    def _on_line(self, line: str, call: int) -> None:
        self._member.line = line or self._member.line

    def _on_put(self, put: Request.Put, call: int) -> None:
        value, ram = encoding.decode_type(put.type), self._session.runtime.engine.ram
        if not put.has_data:
            self._store(put, value, np.broadcast_to(np.zeros((), value.dtype), value.shape))
        elif ram.has_room(value.numpy_bytes):
            self._arrivals[put.buffer.handle] = _Arrival(put, np.empty(value.shape, value.dtype))
        else:
            self._devices[put.buffer.handle] = put.buffer.device
            refusal = ram.refusal(value.numpy_bytes, "an array being sent")
            self._session.fail_arrays([put.buffer.handle], refusal)

    def _on_piece(self, piece: Request.Piece, call: int) -> None:
        if not (arrival := self._arrivals.get(piece.buffer)):
            return  # It has been refused.
        data, start = np.frombuffer(piece.data, np.uint8), arrival.filled
        arrival.filled += data.size
        arrival.array.reshape(-1).view(np.uint8)[start : arrival.filled] = data
        if arrival.filled == arrival.array.nbytes:
            del self._arrivals[piece.buffer]
            self._store(arrival.put, encoding.decode_type(arrival.put.type), arrival.array)

    def _store(self, put: Request.Put, value: Value, array: Array) -> None:
        buffer, data = put.buffer, asyncio.Future[Array]()
        data.set_result(array)
        where = buffer.handle, buffer.device, buffer.memory_kind
        self._make(buffer, lambda: self._session.put_shard(*where, value, data))

    def _on_copy(self, copy: Request.Copy, call: int) -> None:
        to, source = copy.buffer, copy.source
        self._make(
            to, lambda: self._session.copy(to.handle, source, [to.device], to.memory_kind), source
        )

    def _on_fetch(self, handle: int, call: int) -> None:
        async def send(pieces: Awaitable[list[bytes]]) -> None:
            for piece in await pieces:
                self._member.tell(Reply(id=call, piece=piece))

        self._read(handle, call, lambda: send(self._session.fetch(handle)[1]))

    def _on_until_ready(self, handle: int, call: int) -> None:
        self._read(handle, call, lambda: self._session.until_ready([handle]))

    def _on_memory(self, device: int, call: int) -> None:
        def answer() -> None:
            self._member.tell(Reply(id=call, memory=self._session.runtime.hbm[device].to_proto()))

        self._require_own([device])
        self._group.queues.add(Work([device], answer))

    def _on_default_layout(self, shard: ArrayType, call: int) -> None:
        """It is always answered, since nothing can interrupt the wait for it."""
        layout = formats.tiled(encoding.decode_type(shard))
        self._member.tell(Reply(id=call, layout=formats.to_text(layout)))

    def _on_compile(self, sent: Request.Compile, call: int) -> None:
        request = messages.compile_request(sent, self._session.runtime.slice)
        program = self._programs[sent.program] = self._group.programs.find(request)

        async def describe() -> Reply:
            await asyncio.shield(program.compiling)
            if not request.is_replicated:  # What replicas run is known only when all have launched.
                program.announce(self._session)
            self._session.callbacks.note_caller(program.executable)
            return Reply(program=messages.describe(program.executable, request))

        self._answer(call, describe())

    def _on_launch(self, sent: Request.Launch, call: int) -> None:
        program, devices = self._programs[sent.program], list(sent.devices)
        self._require_own(devices)
        count = len(program.executable.results) * len(devices)
        results = _rows(range(sent.first_result, sent.first_result + count), len(devices))
        arguments = _rows(list(sent.arguments), len(devices))
        for device, handles in zip(devices, results, strict=True):
            self._devices |= dict.fromkeys(handles, device)
        self._member.line = sent.line or self._member.line
        rows = list(zip(devices, arguments, results, strict=True))
        # One process may launch several replicas, and each stands for itself.
        parts = [[row] for row in rows] if program.request.is_replicated else [rows]
        outcomes = []
        for part in parts:
            own, given, made = zip(*part, strict=True)
            launch = Launch(self._session, program, own, given, made, set(sent.kept), sent.line)
            outcomes.append(launch.outcome)
            self._group.queues.add(launch)
        self._answer(call, _success(*outcomes))


def _rows(handles: Sequence[int], count: int) -> list[Sequence[int]]:
    width = len(handles) // count
    return [handles[row * width : (row + 1) * width] for row in range(count)]


async def _success(*outcomes: Outcome) -> None:
    if error := await first_failure(outcomes):
        raise error.copy()
