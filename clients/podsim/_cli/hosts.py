"""A script's processes under --processes: one for each host, with its output labelled."""

import contextlib
import io
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO, TextIO

from pod_proto.pjrt_pb2 import Exit
from podsim._connection.client import Client
from podsim._connection.controller import say
from podsim._errors import PodsimError

_LAST_OUTPUT_SECONDS = 2  # A process that the script started may keep its pipes open.
_TICK_SECONDS = 0.1


class Hosts:
    """It is waited for and signalled as one process is. Its status is that of the first to fail."""

    def __init__(
        self, processes: Sequence[subprocess.Popen[bytes]], run: str, client: Client
    ) -> None:
        self.returncode: int | None = None
        self._processes = processes
        self._run = run
        self._statuses: list[int] = []
        self._exits = queue.SimpleQueue[Exit | None]()
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        threading.Thread(target=self._tell_pod, args=(client,), daemon=True).start()
        for index in range(len(processes)):
            threading.Thread(target=self._attend, args=(index,), daemon=True).start()

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def wait(self, timeout: float | None = None) -> None:
        if not self._has_ended.wait(timeout):
            raise subprocess.TimeoutExpired("the hosts", timeout or 0)

    def _tell_pod(self, client: Client) -> None:
        with contextlib.suppress(PodsimError):  # The pod has gone, which the hosts report.
            client.call(client.processes.NoteExits, iter(self._exits.get, None), None)

    def _attend(self, index: int) -> None:
        process = self._processes[index]
        relays = [
            threading.Thread(target=self._relay, args=(index, *ends), daemon=True)
            for ends in ((process.stdout, sys.stdout), (process.stderr, sys.stderr))
        ]
        for relay in relays:
            relay.start()
        status = process.wait()
        how = f"exited with status {status}"
        if status < 0:
            how = f"exited on {signal.Signals(-status).name}"
        self._exits.put(Exit(run=self._run, host=index, how=how))
        for relay in relays:
            self._await_last_output(relay)
        with self._lock:
            if status:
                say(f"host {index} {how}")
            self._statuses.append(status)
            if len(self._statuses) == len(self._processes):
                self.returncode = _status_of_the_first_to_fail(self._statuses)
                self._exits.put(None)
                self._has_ended.set()

    def _await_last_output(self, relay: threading.Thread) -> None:
        """Time that goes to a slow reader of ours does not count."""
        idle = 0.0
        while relay.is_alive() and idle < _LAST_OUTPUT_SECONDS:
            relay.join(_TICK_SECONDS)
            idle += 0 if self._lock.locked() else _TICK_SECONDS

    def _relay(self, index: int, source: IO[bytes], target: TextIO) -> None:
        """If our reader goes, the host's pipe closes, so that it finds out as any script would."""
        # Latin-1 passes every byte as it is. A progress bar ends its lines with a carriage return.
        lines = io.TextIOWrapper(source, "latin-1", newline="")
        with lines, contextlib.suppress(BrokenPipeError):
            for line in lines:
                ending = "" if line.endswith(("\n", "\r")) else "\n"
                with self._lock:
                    target.buffer.write(f"[host {index}] {line}{ending}".encode("latin-1"))
                    target.buffer.flush()


def _status_of_the_first_to_fail(statuses: Sequence[int]) -> int:
    """Those that its failure stops exit with 1, and may do so before it has."""
    chosen = (status for status in statuses if status > 1)
    return next(chosen, next(filter(None, statuses), 0))
