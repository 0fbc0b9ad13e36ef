"""`launch`, and the handle that it returns."""

import atexit
import contextlib
import os
import sys
from typing import Self

from chip_worker.hardware import parse_slice
from podsim._client import Client
from podsim._controller import Controller
from podsim._errors import PodsimError


class Pod:
    """A running pod. It lasts until `close()`, the end of its `with` block, or this process's."""

    __module__ = "podsim"

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._client = Client(controller.address, controller.token)
        self._is_closed = False
        atexit.register(self.close)

    @property
    def address(self) -> str:
        """Where the controller listens, as `host:port`."""
        return self._client.address

    def attach(self) -> Self:
        """Makes this pod JAX's default backend in this process, until it is closed.

        Arrays made earlier stay readable, and need `jax.device_put` before use on the pod.
        """
        if self._is_closed:
            raise PodsimError("This pod has been closed. Start another with podsim.launch.")
        from podsim import _attach  # It imports JAX, which a launcher has no need of.

        _attach.attach(self._client)
        return self

    def close(self) -> None:
        """Ends the pod, and returns JAX to its earlier backend if it was attached."""
        if self._is_closed:
            return
        self._is_closed = True
        atexit.unregister(self.close)
        attachment = sys.modules.get("podsim._attach")
        with attachment.detached(self._client) if attachment else contextlib.nullcontext():
            self._client.close()
            self._controller.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<podsim.Pod at {self.address}{', closed' * self._is_closed}>"


def launch(slice: str, *, num_slices: int = 1, chip: str | os.PathLike[str] | None = None) -> Pod:
    """Starts a pod on this machine, and returns once it is ready.

    Args:
        slice: A name such as `v5e-8` or a shape such as `v5p:2x2x4`, with `+wrap` to close every
            axis into a ring.
        num_slices: How many such slices to join over the data-centre network.
        chip: A TOML file of figures that replace the generation's own, such as `hbm_gib = 8`.

    Raises:
        ValueError: The slice or the chip file describes no hardware.
        PodsimError: The pod could not start, for instance because the host has too little RAM.
    """
    return Pod(Controller(parse_slice(slice, num_slices, chip)))
