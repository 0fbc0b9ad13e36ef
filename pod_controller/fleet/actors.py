"""Ray's part: an actor for each chip, and a new one when that is lost."""

import asyncio
import dataclasses
import logging
import subprocess
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import services
from ray._private.node import Node

from chip_worker.errors import Code, PodError
from chip_worker.server import ChipServer
from pod_controller.fleet import fork_request, nursery, ray_settings
from pod_proto import channels
from pod_proto.security import Secrets

_SMALLEST_OBJECT_STORE = 75 << 20  # Tensors travel over gRPC, so the store stays empty.
_START_SECONDS_PER_CHIP = 60

# These start the autoscaler, the dashboard and the relay of logs. A pod has no use for them, they
# would take a third of a small one's start, and `ray.init` has no switch for them.
_UNUSED_HELPERS = ("start_monitor", "start_api_server", "start_log_monitor")

# The raylet insists on two agents, which serve only a dashboard and runtime environments. A `cat`
# lasts as long as they would. With these ports, the raylet does not wait for theirs.
_WITHOUT_AGENTS = (
    "--dashboard_agent_command=sh -c cat",
    "--runtime_env_agent_command=sh -c cat",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    "--runtime_env_agent_port=1",
)


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a chip runs."""

    options: dict[str, Any]  # For Ray.
    host: str = channels.LOOPBACK
    is_this_host: bool = True
    node: str = ""  # Ray's id of it, on a cluster.
    is_relocated: bool = False
    code_folder: Path | None = None  # A private one on its host, where chips share machine code.


# From the sites of all chips and the socket of one that is lost, to its own site or a new one.
Relocate = Callable[[Sequence[Site], int], Awaitable[Site]]


def start_local_ray(chips: int, folder: Path) -> list[Site]:
    """Call it on the main thread: Ray's processes die with the thread that made them."""
    ray_settings.hide_extras()
    start_process = services.start_ray_process

    def start_lean_process(command: list[str], *others: Any, **options: Any) -> Any:
        is_raylet = command[0] == services.RAYLET_EXECUTABLE
        return start_process(_lean(command, folder) if is_raylet else command, *others, **options)

    with (
        mock.patch.multiple(Node, **dict.fromkeys(_UNUSED_HELPERS, mock.DEFAULT)),
        mock.patch.object(services, "start_ray_process", start_lean_process),
    ):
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
    (code_folder := folder / "loops").mkdir()
    return [Site({"resources": {"chip": 1}}, code_folder=code_folder)] * chips


def _lean(raylet: list[str], folder: Path) -> list[str]:
    """Its command, with workers from the nursery and without agents. The last of a flag holds."""
    flag = "--python_worker_command="
    usual = next(each for each in raylet if each.startswith(flag))
    _, _, worker = usual.partition("setup_worker.py")
    asking = [sys.executable, "-IS", fork_request.__file__, str(nursery.socket_in(folder))]
    return [*raylet, flag + subprocess.list2cmdline(asking) + worker.lstrip('"'), *_WITHOUT_AGENTS]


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
                len(self.sites), self.secrets, site.host, self._transport, site.code_folder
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
