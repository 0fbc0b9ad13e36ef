"""Runs a user's script, in a process of its own or one for each host, against a pod."""

import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import os
import queue
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import psutil

from chip_worker.hardware import Slice, format_bytes
from pod_proto import channels
from pod_proto.job_pb2 import JobStatus
from pod_proto.pod_pb2 import ScriptEvent
from podsim import _environment
from podsim._cli.hosts import Hosts
from podsim._connection import folders
from podsim._connection.client import Client
from podsim._connection.controller import Controller, say
from podsim._errors import PodsimError

_PATIENCE_SECONDS = 3
_LEAST_HOST_BYTES = 200 << 20  # What importing JAX takes.

_Script = subprocess.Popen[bytes] | Hosts


@dataclasses.dataclass(frozen=True)
class Command:
    arguments: list[str]  # Python's.
    hosts: int | None = None
    host_deadline_seconds: float = _environment.HOST_DEADLINE_SECONDS

    def check(self, slice_: Slice) -> None:
        """Finds a mistake before the user has waited for a pod."""
        if self.hosts:
            slice_.devices_of_hosts(self.hosts)
            if (size := self.hosts * _LEAST_HOST_BYTES) > psutil.virtual_memory().available:
                raise PodsimError(
                    f"{self.hosts} processes take at least {format_bytes(size)} of RAM, which is "
                    "more than is available. Use fewer: each then has more of the chips."
                )


def python_arguments(target: str, arguments: list[str], is_module: bool) -> list[str]:
    _check_exists(target, is_module)
    return ["-m" if is_module else "--", target, *arguments]


def _check_exists(target: str, is_module: bool) -> None:
    """Finds a mistyped name before the user has waited for a pod."""
    if not is_module:
        if not Path(target).exists():
            advice = "Leave it out" if target.startswith("python") else "For a module, use -m"
            raise PodsimError(f"There is no script {target!r} in {Path.cwd()}. {advice}.")
        return
    top = target.partition(".")[0]
    is_here = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
    if not (top and (is_here or top in sys.modules or importlib.util.find_spec(top))):
        raise PodsimError(f"There is no module {target!r}. For a script's path, leave out -m.")


def run(command: Command, controller: Controller, client: Client, *, is_estimate: bool) -> int:
    """Runs it, and returns its exit status as a shell would give it."""
    settings = {_environment.SYNCHRONOUS_VARIABLE: "1"} if controller.max_steps else {}
    settings[_environment.ESTIMATING_VARIABLE] = "1" if is_estimate else ""
    settings[folders.TOKEN_VARIABLE] = ""  # It would be some other pod's.
    script, pipes = _start(command, client, controller.slice, settings)

    def stop() -> None:
        for pipe in pipes:
            with contextlib.suppress(BrokenPipeError):
                os.write(pipe, b".")

    controller.on_step_limit = stop
    return _wait(script)


def run_in_turn(command: Command, client: Client, part: str, slice_: Slice) -> tuple[int, str]:
    """The same as a job on a pod that others use too, or on a `part`. It also returns its id."""
    events: queue.SimpleQueue[ScriptEvent | None] = queue.SimpleQueue()
    arguments = command.arguments
    name = shlex.join(arguments[1:] if arguments[0] == "--" else arguments)
    events.put(ScriptEvent(name=name.encode(errors="backslashreplace").decode(), slice=part))
    statuses = client.stream(client.stub.RunScript, iter(events.get, None))
    try:
        status = next(statuses)
        if status.state == "queued":
            say(f"job {status.id} waits for its turn on {status.slice}")
        while status.state == "queued":
            status = next(statuses)
        if status.state != "running":
            raise PodsimError(f"Job {status.id} was cancelled before its turn.")
        script, _ = _start(command, client, slice_, {_environment.JOB_VARIABLE: status.id})
        follower = threading.Thread(target=_follow, args=(statuses, script), daemon=True)
        follower.start()
        exit_status = _wait(script)
        events.put(ScriptEvent(exit_status=exit_status))
        follower.join()
        return exit_status, status.id
    finally:
        events.put(None)


def _follow(statuses: Iterator[JobStatus], script: _Script) -> None:
    """Relays the pod's warnings, and ends the script if its job is cancelled."""
    said: set[str] = set()
    try:
        for status in statuses:
            lines = [f"warning: {note}" for note in status.notes]
            if status.cancelling:
                lines.append(f"job {status.id} has been cancelled")
            for line in lines:
                if line not in said:
                    say(line)
            said.update(lines)
            if status.cancelling:
                script.send_signal(signal.SIGTERM)
            elif status.state == "cancelled":
                script.send_signal(signal.SIGKILL)
    except PodsimError as error:
        say(f"error: {error} The script will fail when it next uses the pod.")


def _start(
    command: Command, client: Client, slice_: Slice, settings: dict[str, str]
) -> tuple[_Script, list[int]]:
    """Also returns the pipes that stop the script: see `_jax.startup.sitecustomize`."""
    environment = _script_environment(client.address) | settings
    environment[_environment.SLICE_VARIABLE] = slice_.to_json()
    run, port, count = secrets.token_hex(16), _free_port(), command.hosts or 1
    processes, pipes = [], []
    for index in range(count):
        host = _environment.Host(
            run, index, count, command.host_deadline_seconds, port, bool(command.hosts)
        )
        listening, telling = os.pipe()
        own = {_environment.HOST_VARIABLE: host.to_json(), "PODSIM_COMMAND_PIPE": str(listening)}
        streams: dict[str, Any] = {}
        if command.hosts:
            own |= {"PYTHONUNBUFFERED": "1", "TPU_WORKER_ID": str(index)}
            streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
        arguments = [sys.executable, *command.arguments]
        processes.append(
            subprocess.Popen(arguments, env=environment | own, pass_fds=[listening], **streams)
        )
        os.close(listening)
        pipes.append(telling)
    return Hosts(processes, run, client) if command.hosts else processes[0], pipes


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((channels.LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _wait(script: _Script) -> int:
    # The pod must outlive the script, which may want to save a checkpoint when it is told to stop.
    signal.signal(signal.SIGTERM, lambda *_: _terminate(script))
    try:
        script.wait()
    except KeyboardInterrupt:
        _interrupt(script)
    status = script.returncode or 0
    return status if status >= 0 else 128 - status


def _terminate(script: _Script) -> None:
    """After `jax.distributed.initialize()`, JAX takes it for a notice of preemption."""
    script.send_signal(signal.SIGTERM)

    def explain() -> None:
        if not _ends_within(script, _PATIENCE_SECONDS):
            say(f"the script goes on after SIGTERM. To end it, run: kill -9 {os.getpid()}")

    threading.Thread(target=explain, daemon=True).start()


def _interrupt(script: _Script) -> None:
    try:
        # A terminal sends Ctrl-C to the script as well. Any other sender may have missed it.
        if not _is_in_foreground() and not _ends_within(script, 1):
            script.send_signal(signal.SIGINT)
        if not _ends_within(script, _PATIENCE_SECONDS):
            say("waiting for the script to stop. Press Ctrl-C again to kill it.")
        script.wait()
    except KeyboardInterrupt:
        script.send_signal(signal.SIGKILL)
        script.wait()


def _ends_within(script: _Script, seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        script.wait(seconds)
    return script.returncode is not None


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _script_environment(address: str) -> dict[str, str]:
    environment = dict(os.environ)
    _environment.prepare(address, environment)
    environment.pop(_environment.JOB_VARIABLE, None)
    paths = [
        str(Path(__file__).parent.parent / "_jax" / "startup"),
        environment.get("PYTHONPATH", ""),
    ]
    return environment | {
        "JAX_PLATFORMS": _environment.PLATFORMS,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        _environment.ADDRESS_VARIABLE: address,
    }
