"""What the pod tells the process that started it: a JSON object on each line of a pipe.

The keys are `progress`, `warning`, `error`, and `address` once the pod is ready.
"""

import contextlib
import json
from typing import TextIO


class Events:
    def __init__(self, pipe: TextIO) -> None:
        self._pipe = pipe

    def send(self, **event: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # The owner has gone, and the pod will follow.
            print(json.dumps(event), file=self._pipe, flush=True)
