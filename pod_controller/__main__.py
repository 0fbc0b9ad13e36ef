"""Starts a controller, and clears up after it: `python -m pod_controller FOLDER OWNER_PID`.

This process does nothing else, so it is there to clear up however the controller ends. It must be
started as the leader of a new session. The pod lasts until it is shut down or gets SIGTERM, or
its owner ends without having detached it. In each case the controller first saves its running job
if it has a state folder. SIGQUIT ends the pod without waiting for that.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO

import psutil

from pod_controller.fleet import nursery, ray_settings
from pod_controller.server import events, lifetime
from pod_proto.settings import SAVE_SECONDS, Settings

_FROZEN_SECONDS = 4  # A controller that stays stopped will save nothing.


def main(folder: Path, owner: int) -> None:
    stop, hurry = threading.Event(), threading.Event()
    signal.signal(signal.SIGQUIT, lambda *_: hurry.set())
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    log = folder / "controller.log"
    try:
        settings = Settings.read(folder)
        with log.open("wb") as errors:
            environment = ray_settings.environment(folder, on_cluster=bool(settings.ray_address))

            def start(module: str, path: Path, output: IO[bytes] | None) -> subprocess.Popen[bytes]:
                command = [sys.executable, "-P", "-m", module, str(path)]
                # Ray puts the working folder on its workers' import path.
                return subprocess.Popen(
                    command, cwd=folder, env=environment, stdout=output, stderr=errors
                )

            controller = start("pod_controller.server.main", folder, None)
            if sys.platform == "linux" and not (settings.estimating or settings.ray_address):
                start(nursery.__name__, nursery.socket_in(folder), errors)
        while os.getppid() == owner or Settings.is_detached(folder):
            if stop.wait(0.1) or hurry.is_set() or controller.poll() == 0:
                break
            if controller.returncode is not None:
                last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
                message = f"The pod's controller ended with status {controller.returncode}."
                events.Events(sys.stdout).send(error=f"{message}\n{last_lines}".strip())
                sys.exit(1)
        if settings.state_folder and Settings.is_ready(folder):
            _let_save(controller, hurry)
    finally:
        lifetime.clear_up(folder)


def _let_save(controller: subprocess.Popen[bytes], hurry: threading.Event) -> None:
    controller.terminate()
    started = last_awake = time.monotonic()
    with contextlib.suppress(psutil.NoSuchProcess):
        while controller.poll() is None and not hurry.wait(0.02):
            now = time.monotonic()
            if psutil.Process(controller.pid).status() != psutil.STATUS_STOPPED:
                last_awake = now
            if now > min(started + SAVE_SECONDS, last_awake + _FROZEN_SECONDS):
                return


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
