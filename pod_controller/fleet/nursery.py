"""Forks a local Ray's workers from one process that has imported all that a chip needs.

A worker that starts afresh takes a second of a core and 60 MiB of its own. Run as
`python -m pod_controller.fleet.nursery SOCKET`, it serves `fork_request`, which Ray starts in place
of each worker. A fork is then an ordinary worker, which tells Ray its own process id.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from pod_controller.fleet import ray_settings

_PRELOADED = (
    "chip_worker.native.emitting",
    "chip_worker.native.machine",
    "chip_worker.server",
    "ray._private.workers.default_worker",
)


def socket_in(folder: Path) -> Path:
    return folder / "nursery"


def _next_child(listener: socket.socket) -> Any:
    """It returns only in a fork, with the request that this is for."""
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile() as stream:
            request = stream.read()
        if request and not os.fork():
            return json.loads(request)


def main(path: str) -> None:
    with socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as listener:
        ray_settings.hide_extras()
        for name in _PRELOADED:
            importlib.import_module(name)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that no dead chip waits to be reaped.
        gc.freeze()  # A collection would write to every object, and so copy all shared pages.
        request = _next_child(listener)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray ends a worker's whole group.
    os.environ.update(request["environment"])
    sys.argv = request["arguments"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1])
