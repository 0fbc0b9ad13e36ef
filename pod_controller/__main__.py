"""Starts a controller, and clears up after it: `python -m pod_controller FOLDER OWNER_PID`.

This process does nothing else, so it is there to clear up however the controller ends. It must be
started as the leader of a new session. The pod lasts until its owner ends or sends SIGTERM.
"""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from pod_controller import events, lifetime
from pod_controller.runtime import ray_settings


def main(folder: Path, owner: int) -> None:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    log = folder / "controller.log"
    try:
        with log.open("wb") as errors:
            controller = subprocess.Popen(
                [sys.executable, "-P", "-m", "pod_controller.main", str(folder)],
                cwd=folder,  # Ray puts this on its workers' import path.
                env=ray_settings.environment(folder),
                stderr=errors,
            )
        while os.getppid() == owner and not stop.wait(0.1):
            if controller.poll() is not None:
                last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
                message = f"The pod's controller ended with status {controller.returncode}."
                events.Events(sys.stdout).send(error=f"{message}\n{last_lines}".strip())
                break
    finally:
        lifetime.clear_up(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
