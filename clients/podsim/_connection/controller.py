"""Starts and stops a pod's processes, and relays what they have to say."""

import contextlib
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console

from chip_worker.hardware import Slice
from pod_proto.settings import ARITHMETIC_VARIABLE, ARITHMETICS, SAVE_SECONDS, Settings
from podsim._connection import folders
from podsim._errors import PodsimError
from podsim._render.words import counted

_SILENCE_SECONDS = 180  # Between signs of progress.
_STOP_SECONDS = 8
_QUIET_SECONDS = 5  # An end that takes longer is explained.


def say(message: str) -> None:
    """Everything of podsim's own goes to stderr, so that stdout is the script's."""
    print(f"podsim: {message}".rstrip(), file=sys.stderr, flush=True)


def absolute(folder: str | os.PathLike[str] | None) -> str | None:
    return None if folder is None else str(Path(folder).expanduser().absolute())


class Controller:
    def __init__(self, settings: Settings, *, detached: bool = False) -> None:
        """A `detached` pod outlives this process."""
        if settings.arithmetic not in ARITHMETICS:
            raise PodsimError(
                f"{ARITHMETIC_VARIABLE} must be 'tpu' or 'ieee', not {settings.arithmetic!r}."
            )
        slice_, estimating = Slice.from_json(settings.slice), settings.estimating
        self.slice = slice_
        self.max_steps = settings.max_steps
        self._keeps_state = bool(settings.state_folder)
        self.on_step_limit: Callable[[], None] = lambda: None
        self.notes: list[str] = []  # Those that the pod has sent since it was ready.
        started = time.monotonic()
        self.folder, self.token = folders.create()
        settings.write(self.folder)
        self._owner = os.getpid()
        self._events: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pod_controller", str(self.folder), str(self._owner)],
            stderr=subprocess.DEVNULL if detached else None,  # Or a pipe would never close.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # It marks the pod's processes, and keeps Ctrl-C from them.
        )
        threading.Thread(target=self._listen, name="podsim events", daemon=True).start()
        try:
            with contextlib.nullcontext(say) if estimating else _progress(slice_.name) as show:
                self.address = self._wait_until_ready(show)
            folders.publish(self.folder, self.address, self.process.pid)
            if detached:
                Settings.detach(self.folder)
        except BaseException:
            self.stop()
            raise
        if estimating:
            return
        count, kind = counted(slice_.devices, "device"), slice_.chip.device_kind
        seconds = time.monotonic() - started
        say(f"{slice_.name} is ready: {count} ({kind}), {seconds:.1f} s wall-clock")

    def stop(self) -> None:
        """A pod with a state folder saves its running job first, unless Ctrl-C cuts that short."""
        if os.getpid() != self._owner:
            return  # A forked child is exiting.
        self.process.terminate()
        try:
            if self._keeps_state:
                self._wait_for_save()
        except KeyboardInterrupt:
            self.process.send_signal(signal.SIGQUIT)
            raise
        finally:
            self._wait_for_end()

    def _wait_for_save(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_QUIET_SECONDS)
        if self.process.returncode is None:
            say("waiting for the pod to save its job. Ctrl-C ends it without that.")
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(SAVE_SECONDS)

    def _wait_for_end(self) -> None:
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _listen(self) -> None:
        assert self.process.stdout
        is_ready = False
        with self.process.stdout as lines:
            for event in map(json.loads, lines):
                if "stop" in event:
                    say(f"stopping the script after {event['stop']} step(s), as --max-steps asks")
                    self.on_step_limit()
                elif is_ready:
                    say(": ".join(*event.items()))
                    if "note" in event:
                        self.notes.append(event["note"])
                else:
                    self._events.put(event)
                    is_ready = "address" in event
        self._events.put({"error": "The pod ended before it was ready."})

    def _wait_until_ready(self, show: Callable[[str], None]) -> str:
        while True:
            try:
                event = self._events.get(timeout=_SILENCE_SECONDS)
            except queue.Empty:
                raise PodsimError(
                    f"The pod's start made no progress in {_SILENCE_SECONDS} s."
                ) from None
            if "error" in event:
                raise PodsimError(event["error"])
            if "address" in event:
                return event["address"]
            if "warning" in event:
                say(f"warning: {event['warning']}")
            else:
                show(event["progress"])


@contextlib.contextmanager
def _progress(name: str) -> Iterator[Callable[[str], None]]:
    """A spinner in a terminal, and elsewhere a line for each stage."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status(f"podsim: starting {name}") as status:
            yield lambda text: status.update(f"podsim: {name}: {text}")
        return
    stages = set()

    def show(text: str) -> None:
        if (stage := text.partition(",")[0]) not in stages:
            stages.add(stage)
            say(f"{name}: {stage}")

    yield show
