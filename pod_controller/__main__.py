"""Starts a controller, and clears up after it: `python -m pod_controller FOLDER OWNER_PID`.

This process does nothing else, so it is there to clear up however the controller ends. It must be
started as the leader of a new session. The pod lasts until it is shut down or gets SIGTERM, or
its owner ends without having detached it.
"""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from pod_controller import events, lifetime
from pod_controller.runtime import ray_settings
from pod_proto.settings import Settings


def main(folder: Path, owner: int) -> None:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    log = folder / "controller.log"
    try:
        on_cluster = bool(Settings.read(folder).ray_address)
        with log.open("wb") as errors:
            controller = subprocess.Popen(
                [sys.executable, "-P", "-m", "pod_controller.main", str(folder)],
                cwd=folder,  # Ray puts this on its workers' import path.
                env=ray_settings.environment(folder, on_cluster=on_cluster),
                stderr=errors,
            )
        while os.getppid() == owner or Settings.is_detached(folder):
            if stop.wait(0.1) or controller.poll() == 0:
                break
            if controller.returncode is not None:
                last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
                message = f"The pod's controller ended with status {controller.returncode}."
                events.Events(sys.stdout).send(error=f"{message}\n{last_lines}".strip())
                sys.exit(1)
    finally:
        lifetime.clear_up(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
