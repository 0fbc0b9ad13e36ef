"""Ray's part: an actor for each chip, and a new one when that is lost."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private.node import Node

from chip_worker.errors import Code, PodError
from chip_worker.server import ChipServer
from pod_proto import channels
from pod_proto.security import Secrets

_SMALLEST_OBJECT_STORE = 75 << 20  # Tensors travel over gRPC, so the store stays empty.
_START_SECONDS_PER_CHIP = 60

# These start the autoscaler, the dashboard and the relay of logs. A pod has no use for them, they
# would take a third of a small one's start, and `ray.init` has no switch for them.
_UNUSED_HELPERS = ("start_monitor", "start_api_server", "start_log_monitor")


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a chip runs."""

    options: dict[str, Any]  # For Ray.
    host: str = channels.LOOPBACK
    is_this_host: bool = True
    node: str = ""  # Ray's id of it, on a cluster.
    is_relocated: bool = False


# From the sites of all chips and the socket of one that is lost, to its own site or a new one.
Relocate = Callable[[Sequence[Site], int], Awaitable[Site]]


def start_local_ray(chips: int, folder: Path) -> list[Site]:
    """Call it on the main thread: Ray's processes die with the thread that made them."""
    with mock.patch.multiple(Node, **dict.fromkeys(_UNUSED_HELPERS, mock.DEFAULT)):
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=0,
            num_gpus=0,
            # Ray looks for real TPUs, and asks the cloud about them, unless it is told of none.
            resources={"chip": chips, "TPU": 0},
            object_store_memory=_SMALLEST_OBJECT_STORE,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder / "ray"),
        )
    return [Site({"resources": {"chip": 1}})] * chips


class Actors:
    """By socket: see `cubes`."""

    def __init__(
        self,
        sites: Sequence[Site],
        secrets: Secrets,
        transport: str,
        relocate: Relocate | None = None,
    ) -> None:
        self.sites = list(sites)
        self.secrets = secrets
        self.addresses = [""] * len(sites)
        self._transport = transport
        self._relocate = relocate
        self._class: Any = ray.remote(num_cpus=0)(ChipServer)
        self._handles: dict[int, Any] = {}  # Ray ends an actor when its last handle goes.
        self._relocating = asyncio.Lock()

    async def start(
        self, sockets: Sequence[int], report: Callable[[int], None] = lambda count: None
    ) -> None:
        """Reports how many are up as they come."""
        for socket in sockets:
            self.stop(socket)
            if self._relocate and self.addresses[socket]:
                async with self._relocating:  # Each choice depends on those before it.
                    self.sites[socket] = await self._relocate(self.sites, socket)
            site = self.sites[socket]
            actor = self._class.options(**site.options)
            self._handles[socket] = actor.remote(
                len(self.sites), self.secrets, site.host, self._transport
            )
        handles = [self._handles[socket] for socket in sockets]
        answers = [asyncio.ensure_future(handle.address.remote()) for handle in handles]
        for handle in handles:
            handle.serve.remote()
        pending = set(answers)
        while pending:
            report(len(answers) - len(pending))
            done, pending = await asyncio.wait(
                pending, timeout=_START_SECONDS_PER_CHIP, return_when=asyncio.FIRST_COMPLETED
            )
            for answer in done or pending:
                socket = sockets[answers.index(answer)]
                if not done or answer.exception():
                    why = answer.exception() if done else f"{_START_SECONDS_PER_CHIP} s passed"
                    message = f"Could not start chip {socket} on {self.sites[socket].host}: {why}"
                    raise PodError(Code.UNAVAILABLE, message)
                self.addresses[socket] = answer.result()

    def stop(self, socket: int) -> None:
        if handle := self._handles.pop(socket, None):
            ray.kill(handle)  # It may only be frozen, which Ray never notices.
