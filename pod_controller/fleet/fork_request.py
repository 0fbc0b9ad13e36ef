"""Stands in for Ray's command for a worker: `python -IS fork_request.py SOCKET WORKER.py ...`.

It is run by its path, and imports nothing of podsim, so it takes milliseconds.
"""

import json
import os
import socket
import sys


def main(path: str, *given: str) -> None:
    arguments = [each for each in given if not each.startswith("--language=")]  # For Ray's set-up.
    with socket.socket(socket.AF_UNIX) as nursery:
        if nursery.connect_ex(path):  # macOS has none, since its libraries do not survive a fork.
            os.execv(sys.executable, [sys.executable, *arguments])
        nursery.sendall(
            json.dumps({"arguments": arguments, "environment": {**os.environ}}).encode()
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
