"""A chip as a gRPC server. Ray runs one `ChipServer` in each actor."""

import contextlib
import gc
import os
import queue
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent import futures
from pathlib import Path

import grpc
import numpy as np

from chip_worker import free_ram, host_memory, native
from chip_worker.device import Device, Work
from chip_worker.errors import PodError
from chip_worker.hardware import Slice
from chip_worker.ir import dtypes, encoding
from chip_worker.network import links
from chip_worker.network.links import Router
from pod_proto import channels, chip_pb2, chip_pb2_grpc
from pod_proto.chip_pb2 import Command, Reply
from pod_proto.security import Secrets

Outbox = queue.SimpleQueue[Iterable[Reply] | None]

# Each link and each of the controller's calls holds one. They are made only as they are needed.
_MOST_THREADS = 1024


class ChipServer:
    """It has no place in a torus of its own: the controller gives it one in each network."""

    def __init__(
        self, pod_chips: int, secrets: Secrets, host: str, transport: str, code_folder: Path | None
    ) -> None:
        if code_folder:
            native.share_code_in(code_folder, pod_chips)
        # Threads made from here on inherit this. They wait their turn when they are woken, which
        # saves a quarter of the time where chips outnumber cores.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        service = _Service(secrets, host if transport == "auto" else None, pod_chips)
        self._server = grpc.server(
            futures.ThreadPoolExecutor(_MOST_THREADS),
            [links.handler(secrets.token, service.routers)],
            options=channels.OPTIONS,
        )
        chip_pb2_grpc.add_ChipServicer_to_server(service, self._server)
        port = secrets.listen(self._server, channels.join_address(host, 0))
        self._address = channels.join_address(host, port)
        self._server.start()

    def address(self) -> str:
        return self._address

    def serve(self) -> None:
        """Never returns. Between calls, Ray would wake this thread a hundred times a second."""
        threading.Event().wait()


class _Service(chip_pb2_grpc.ChipServicer):
    def __init__(self, secrets: Secrets, shared_host: str | None, pod_chips: int) -> None:
        self.routers: dict[str, Router] = {}  # By network.
        self._secrets = secrets
        self._shared_host = shared_host
        self._keeper = host_memory.Keeper(pod_chips)

    def Control(
        self, request_iterator: Iterator[Command], context: grpc.ServicerContext
    ) -> Iterator[Reply]:
        if not channels.is_authorized(context.invocation_metadata(), self._secrets.token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, channels.WRONG_TOKEN)
        outbox = Outbox()
        threading.Thread(target=self._serve, args=(request_iterator, outbox), daemon=True).start()
        for replies in iter(outbox.get, None):
            yield from replies

    def _serve(self, commands: Iterator[Command], outbox: Outbox) -> None:
        with contextlib.suppress(grpc.RpcError):  # The controller has gone.
            self._obey_until_the_end(next(commands).join, commands, outbox)
        outbox.put(None)
        gc.collect()  # A network's parts refer to each other, and hold its shared memory.
        self._keeper.note_freeing()

    def _obey_until_the_end(
        self, join: Command.Join, commands: Iterator[Command], outbox: Outbox
    ) -> None:
        slice_, name = Slice.from_json(join.slice), join.network
        router = Router(slice_, join.chip, self._secrets, self._shared_host, name)
        self.routers[name], self._keeper.arenas[name] = router, router.arena
        control = _Control(join.chip, router, self._keeper)
        try:
            control.listen(commands, outbox)
        finally:
            del self.routers[name], self._keeper.arenas[name]
            control.close()


class _Control:
    """Obeys the controller. Only runs wait for a device, so reads and probes overtake them."""

    def __init__(self, chip: int, router: Router, keeper: host_memory.Keeper) -> None:
        self._chip = chip
        self._router = router
        self._keeper = keeper
        # Arrays never change once they are here, which lets buffers share them.
        self._buffers: dict[int, dtypes.Array] = {}
        self._devices = {n: Device(n, router, self._buffers) for n in router.mailboxes}

    def close(self) -> None:
        self._router.close()
        for device in self._devices.values():
            device.close()

    def listen(self, commands: Iterator[Command], outbox: Outbox) -> None:
        for command in commands:
            try:
                self._obey(command, outbox)
            except Exception as error:
                failure = PodError.wrap(error, f"on chip {self._chip}")
                outbox.put([Reply(id=command.id, failure=failure.to_proto())])

    def _obey(self, command: Command, outbox: Outbox) -> None:
        self._free(command)
        match command.WhichOneof("kind"):
            case "connect":
                self._connect(command.connect)
                outbox.put([Reply(id=command.id)])
            case "write":
                if self._write(command.write):
                    outbox.put([Reply(id=command.id)])
            case "read":
                outbox.put(_pieces(command.id, dtypes.as_bytes(self._buffers[command.read.buffer])))
            case "execute":
                self._start(command.id, command.execute, outbox)
            case "transfer":
                self._start(command.id, command.transfer, outbox)
            case "abort":
                self._devices[command.abort.device].mailbox.close(command.abort.run)
            case "answer":
                answer = command.answer
                self._devices[answer.device].answer(answer.run, answer.callback)
            case "probe":
                outbox.put([Reply(id=command.id, status=self._status(command.probe))])
            case "halt":
                signal.raise_signal(signal.SIGSTOP if command.halt.freeze else signal.SIGKILL)

    def _connect(self, connect: Command.Connect) -> None:
        self._router.connect(connect.neighbours)
        self._router.reroute(Slice.from_json(connect.slice))
        if connect.verify:
            for link in self._router.links.values():
                link.verify()

    def _free(self, command: Command) -> None:
        # What a failed run never made is freed like anything else.
        for buffer in command.freed_buffers:
            self._buffers.pop(buffer, None)
        if command.freed_buffers:
            self._keeper.note_freeing()
        for program in command.freed_programs:
            for device in self._devices.values():
                device.programs.pop(program, None)

    def _write(self, write: Command.Write) -> bool:
        """Stores a piece, and says whether it was the last."""
        if write.offset == 0:
            value = encoding.decode_type(write.type)
            self._buffers[write.buffer] = np.empty(value.shape, value.dtype)
        target, data = dtypes.as_bytes(self._buffers[write.buffer]), write.data
        target[write.offset : write.offset + len(data)] = data
        return write.offset + len(data) == len(target)

    def _start(self, command_id: int, work: Work, outbox: Outbox) -> None:
        def respond(reply: Reply) -> None:
            self._keeper.note_freeing()
            reply.id = command_id
            outbox.put([reply])

        self._devices[work.device].submit(work, respond)

    def _status(self, probe: Command.Probe) -> chip_pb2.ChipStatus:
        return chip_pb2.ChipStatus(
            chip=self._chip,
            process_id=os.getpid(),
            devices=[device.status() for device in self._devices.values()],
            links=[link.status() for _, link in sorted(self._router.links.items())],
            bytes_received=self._router.bytes_received,
            buffers=len(self._buffers),
            available_ram_bytes=free_ram.available_bytes() if probe.wants_ram else 0,
            programs=sum(len(device.programs) for device in self._devices.values()),
        )


def _pieces(command_id: int, data: memoryview) -> Iterator[Reply]:
    for start in range(0, max(len(data), 1), channels.PIECE_BYTES):
        end = start + channels.PIECE_BYTES
        yield Reply(id=command_id, data=bytes(data[start:end]), more=end < len(data))
