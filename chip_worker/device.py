"""One JAX device of a chip: a thread that runs programs and transfers, one at a time."""

import functools
import queue
import sys
import threading
import time
from collections.abc import Callable

import numpy as np

from chip_worker.errors import PodError
from chip_worker.executor import Executable
from chip_worker.ir import encoding
from chip_worker.ir.dtypes import Array
from chip_worker.network.exchange import Exchange
from chip_worker.network.links import Router
from chip_worker.network.mailbox import Label
from chip_worker.ops import arithmetic
from chip_worker.ops.collectives import Participant
from chip_worker.ops.control import Run
from chip_worker.scratchpad import Scratchpad
from pod_proto import chip_pb2
from pod_proto.program_pb2 import Callback

Work = chip_pb2.Command.Execute | chip_pb2.Command.Transfer
Respond = Callable[[chip_pb2.Reply], None]

_HOST = -1  # As the sender of a callback's answer.


class Device:
    def __init__(self, number: int, router: Router, buffers: dict[int, Array]) -> None:
        self.number = number
        self.programs: dict[int, Executable] = {}
        self.mailbox = router.mailboxes[number]
        self._router = router
        self._buffers = buffers
        self._scratchpad = Scratchpad(router.slice.chip.vmem_bytes)
        self._run: Run | None = None
        self._sites: list[str] = []
        self._queue: queue.SimpleQueue[tuple[Work, Respond] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"device {number}", daemon=True)
        self._thread.start()

    def submit(self, work: Work, respond: Respond) -> None:
        self._queue.put((work, respond))

    def close(self) -> None:
        """Aborts what it has been given, and returns once its thread has ended."""
        self.mailbox.close(sys.maxsize)
        self._queue.put(None)
        self._thread.join()

    def answer(self, run: int, callback: Callback) -> None:
        data = callback.SerializeToString()
        self.mailbox.deliver(Label(run, 0, 0, 0, _HOST, self.number), data, 0, len(data))

    def _call_host(self, run: int, respond: Respond, call: Callback) -> Callback:
        respond(chip_pb2.Reply(callback=call))
        label = Label(run, 0, 0, 0, _HOST, self.number)
        return Callback.FromString(bytes(self.mailbox.take(label)))

    def _serve(self) -> None:
        while task := self._queue.get():
            self._perform(*task)
            del task  # Or an idle device would hold it.

    def _perform(self, work: Work, respond: Respond) -> None:
        run = self._run = Run(work.run, functools.partial(self._call_host, work.run, respond))
        reply = chip_pb2.Reply()
        try:
            if isinstance(work, chip_pb2.Command.Execute):
                with arithmetic.computing(is_ieee=work.is_ieee):
                    self._execute(work, run)
            else:
                self._transfer(work)
        except Exception as error:
            reply.failure.CopyFrom(PodError.wrap(error, f"on device {self.number}").to_proto())
        self.mailbox.close(work.run)
        self.mailbox.collect()  # What an aborted run was sent may be on loan.
        self._run = None
        reply.parts.update(run.parts)
        for call, count in run.kernel_calls.items():
            reply.kernel_calls.add(count=count).MergeFromString(call)
        respond(reply)

    def _execute(self, work: chip_pb2.Command.Execute, run: Run) -> None:
        if work.devices:
            participant = Participant(self._router.slice, np.array(work.devices), self.number)
            main = encoding.decode(work.program)
            self.programs[work.program_id] = Executable(
                main, participant, self._router, self._scratchpad
            )
        executable = self.programs[work.program_id]
        self._sites = executable.sites
        results = executable(run, [self._buffers[buffer] for buffer in work.arguments])
        self._buffers.update(zip(work.results, results, strict=True))

    def _transfer(self, work: chip_pb2.Command.Transfer) -> None:
        self._sites = ["copy between devices"]
        exchange = Exchange(self._router, self.number, work.run, 0, 0)
        for step, copy in enumerate(work.copies):
            if copy.source_device == self.number:
                exchange.send(copy.target_device, step, self._buffers[copy.source_buffer])
        for step, copy in enumerate(work.copies):
            if copy.target_device == self.number:
                value = encoding.decode_type(copy.type)
                array = exchange.receive(copy.source_device, step, value.dtype, value.shape)
                self._buffers[copy.target_buffer] = array

    def status(self) -> chip_pb2.DeviceStatus:
        status = chip_pb2.DeviceStatus(
            device=self.number,
            cpu_seconds=self._cpu_seconds(),
            vmem_peak_bytes=self._scratchpad.peak,
            most_tiles=self._scratchpad.most_tiles,
        )
        run, sites, label = self._run, self._sites, next(iter(self.mailbox.awaited), None)
        if run:
            status.run, status.spins, status.loop_source = run.number, run.spins, run.loop_source
        if label and label.sender == _HOST:
            status.is_in_callback = True
        elif run and label and label.run == run.number and label.site < 0:
            status.wait.sender, status.wait.site = label.sender, label.site
            status.wait.occurrence, status.wait.description = label.occurrence, run.kernel_wait
        elif run and label and label.run == run.number and label.site < len(sites):
            status.wait.sender = label.sender
            status.wait.site = label.site
            status.wait.occurrence = label.occurrence
            status.wait.description = sites[label.site]
        return status

    def _cpu_seconds(self) -> float | None:
        if not hasattr(time, "pthread_getcpuclockid") or self._thread.ident is None:
            return None  # macOS has no clock for another thread.
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident))
