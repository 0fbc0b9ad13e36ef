"""The controller's process: it starts the chips and serves JAX and the Pod API on one port."""

import asyncio
import os
import signal
import sys
import threading
from pathlib import Path

import grpc

from chip_worker.errors import PodError
from chip_worker.hardware import Slice
from chip_worker.ir import layouts
from pod_controller.compiler.cache import Cache
from pod_controller.compiler.process import Compiler
from pod_controller.fleet.chips import Chips
from pod_controller.fleet.cubes import Cubes
from pod_controller.fleet.faults import FaultInjector
from pod_controller.fleet.fleet import Fleet
from pod_controller.jobs.queue import Queue
from pod_controller.jobs.slices import Carver
from pod_controller.jobs.store import Store
from pod_controller.monitoring.meter import Meter
from pod_controller.monitoring.snapshot import Monitor
from pod_controller.reporting.recorder import Recorder
from pod_controller.runtime.engine import Engine
from pod_controller.runtime.host import require_room_for_chips
from pod_controller.runtime.runtime import Runtime
from pod_controller.runtime.steps import StepLimit
from pod_controller.runtime.tenants import Tenants
from pod_controller.server import certificate, lifetime, listeners
from pod_controller.server.api import EstimatingService, PodService
from pod_controller.server.events import Events
from pod_proto import channels, security
from pod_proto.settings import CERTIFICATE_FILE, Settings

_JOIN_SECONDS = 20

_ZEROS = (
    "what derives from large arrays is unknown in an estimate. The script reads it as zero, which "
    "is then assumed in any loop or branch of its own"
)


class Controller:
    def __init__(self, folder: Path, events: Events) -> None:
        self._folder = folder
        self._events = events
        self._settings = Settings.read(folder)
        self.is_estimating = self._settings.estimating
        self._slice = Slice.from_json(self._settings.slice)
        self._token = (folder / "token").read_text()
        cache = Cache(Path(self._settings.cache_folder)) if self._settings.cache_folder else None
        self._compiler = Compiler(
            folder / "compiler.log", cache, is_ieee=self._settings.arithmetic == "ieee"
        )
        self._recorder = Recorder(self._slice)  # Of the clients that are not jobs.
        listeners.require_free_ports(self._settings)

    async def serve_estimates(self) -> None:
        events, most_steps = self._events, self._settings.max_steps
        self._compiler.start()
        steps = None
        if most_steps:
            steps = StepLimit(most_steps, lambda: events.send(stop=str(most_steps)))
        engine = Engine(self._slice, lambda: events.send(note=_ZEROS))
        runtime = Runtime(engine, self._compiler, steps)
        tenants = self._tenants(runtime)
        # gRPC answers the calls about jobs with UNIMPLEMENTED.
        service = EstimatingService(runtime, self._recorder, tenants, self._token)  # type: ignore[abstract]
        secrets = self._secrets(None)
        server, port = await listeners.grpc_server(self._settings, secrets, service, tenants)
        await self._open(server, port)
        await server.wait_for_termination()

    async def serve(self) -> None:
        """Returns when the pod is shut down."""
        settings = self._settings
        state_folder = Path(settings.state_folder or self._folder / "state")
        store = Store(state_folder, or_next_free=settings.numbers_state_folders)
        self._compiler.start()
        await asyncio.sleep(0)  # Lets the compiler's process begin loading while Ray blocks us.
        identity = self._identity(store.folder)
        fleet = await self._start_chips(identity)
        meter, faults = Meter(), FaultInjector(fleet)
        everywhere = meter.listener(self._slice, range(self._slice.chips))
        runtime = Runtime(Chips(fleet), self._compiler, listeners=[everywhere])
        queue = Queue(store, Carver(fleet, runtime, meter.listener), faults)
        tenants = self._tenants(runtime)
        monitor = Monitor(runtime, meter, fleet, queue)
        service = PodService(
            runtime, self._recorder, tenants, self._token, fleet, faults, queue, monitor, settings
        )
        own = None if security.is_loopback(settings.host) else identity
        if own:
            (self._folder / CERTIFICATE_FILE).write_bytes(self._secrets(own).certificate)
        server, port = await listeners.grpc_server(settings, self._secrets(own), service, tenants)
        service.ports = await listeners.serve_monitors(settings, server, port, monitor, own)
        # Not sooner, since Ray sets a handler of its own.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, service.is_shutting_down.set)
        await self._open(server, port)
        duties = runtime.engine.supervise, fleet.watch_for_freezes, queue.serve, monitor.run
        tasks = [asyncio.create_task(duty()) for duty in (*duties, service.is_shutting_down.wait)]
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
        await queue.close(saving=bool(settings.state_folder))
        service.has_closed.set()
        await server.stop(grace=1)

    async def _open(self, server: grpc.aio.Server, port: int) -> None:
        await server.start()
        Settings.mark_ready(self._folder)
        self._events.send(address=channels.reachable_address(self._settings.host, port))

    def _tenants(self, runtime: Runtime) -> Tenants:
        return Tenants(
            runtime.with_listener(self._recorder),
            self._token,
            lambda text: self._events.send(warning=text),
        )

    def _identity(self, state_folder: Path) -> Path | None:
        """The file of its key and certificate, if anything of the pod may leave this machine."""
        settings = self._settings
        is_local = security.is_loopback(settings.host) and not settings.ray_address
        if is_local or not settings.uses_tls:
            return None
        return certificate.file_in(state_folder)

    def _secrets(self, identity: Path | None) -> security.Secrets:
        return security.Secrets(self._token, *(certificate.read(identity) if identity else ()))

    async def _start_chips(self, identity: Path | None) -> Fleet:
        # Importing Ray would be most of an estimate's start-up.
        from pod_controller.fleet import actors, cluster

        slice_, events = self._slice, self._events
        cubes = Cubes(slice_, self._settings.spare_cubes)
        count = cubes.socket_count
        if address := self._settings.ray_address:
            events.send(progress="joining the Ray cluster")
            silence = cluster.refusal_to_join(address, f"no answer in {_JOIN_SECONDS} s").message
            alarm = threading.Timer(_JOIN_SECONDS, events.send, kwargs={"error": silence})
            alarm.start()
            cluster.join(address)
            alarm.cancel()
            sites = await cluster.reserve(slice_, count)
            if identity and cluster.shows_secrets(sites):
                events.send(warning=cluster.SECRETS_IN_CLEAR)
        else:
            require_room_for_chips(slice_, count)
            events.send(progress="starting Ray")
            sites = actors.start_local_ray(count, self._folder)
        relocate = cluster.relocate if address else None
        chips = actors.Actors(sites, self._secrets(identity), self._settings.transport, relocate)
        await chips.start(
            range(count), lambda up: events.send(progress=f"starting chips, {up} of {count} up")
        )
        events.send(progress="linking chips")
        fleet = Fleet(slice_, chips, cubes)
        await fleet.link()
        return fleet


async def serve_or_explain(folder: Path, events: Events) -> None:
    try:
        controller = Controller(folder, events)
        await (controller.serve_estimates() if controller.is_estimating else controller.serve())
        os._exit(0)  # The session's leader ends the rest, sooner than Ray would.
    except PodError as error:
        events.send(error=error.message)
        await asyncio.Event().wait()  # The owner ends the pod once it has read why.


def main(folder: Path) -> None:
    events = Events(os.fdopen(os.dup(sys.stdout.fileno()), "w"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # So that a stray print corrupts nothing.
    threading.Thread(target=lifetime.clear_up_when_orphaned, args=(folder,), daemon=True).start()
    with layouts.tiling_of(Slice.from_json(Settings.read(folder).slice)):
        asyncio.run(serve_or_explain(folder, events))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
