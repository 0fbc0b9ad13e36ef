"""The controller's process: it starts the chips and serves JAX and the Pod API on one port."""

import asyncio
import json
import os
import sys
import threading
from pathlib import Path

import grpc

from chip_worker.errors import PodError
from chip_worker.hardware import Slice
from pod_controller import lifetime
from pod_controller.api import PodService
from pod_controller.backend.service import BackendService
from pod_controller.compiler.process import Compiler
from pod_controller.events import Events
from pod_controller.runtime import host
from pod_controller.runtime.chips import Chips
from pod_controller.runtime.engine import Engine
from pod_controller.runtime.runtime import Runtime
from pod_controller.runtime.steps import StepLimit
from pod_proto import channels, ifrt_pb2_grpc, pod_pb2_grpc

_ZEROS = "an estimate computes nothing, so every value that the script reads back is zero"

# JAX sends each shard of each array as a call of its own, and does not retry a refused one.
_SERVER_OPTIONS = (
    *channels.OPTIONS,
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
)


async def start_chips(pod: Slice, folder: Path, token: str, events: Events) -> Chips:
    from pod_controller.runtime import cluster  # Importing Ray is most of an estimate's start-up.

    host.require_room_for_chips(pod)
    events.send(progress="starting Ray")
    addresses = await cluster.start_chips(
        pod,
        folder,
        token,
        lambda count: events.send(progress=f"starting chips, {count} of {pod.chips} up"),
    )
    events.send(progress="linking chips")
    chips = Chips(pod, addresses, token)
    await chips.connect_links()
    return chips


async def serve(folder: Path, events: Events) -> None:
    settings = json.loads((folder / "settings.json").read_text())
    pod, token = Slice.from_json(settings["slice"]), (folder / "token").read_text()
    compiler = Compiler(folder / "compiler.log")
    compiler_started = asyncio.create_task(compiler.start())
    await asyncio.sleep(0)  # Lets the compiler's process begin loading while Ray blocks this loop.
    if settings["estimating"]:
        engine = Engine(lambda: events.send(note=_ZEROS))
    else:
        engine = await start_chips(pod, folder, token, events)
    await compiler_started

    most_steps = settings["max_steps"]
    steps = most_steps and StepLimit(most_steps, lambda: events.send(stop=str(most_steps)))
    runtime = Runtime(pod, engine, steps or None)
    backend = BackendService(runtime, compiler, token, events)
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    ifrt_pb2_grpc.add_GrpcIfrtServiceServicer_to_server(backend, server)
    pod_pb2_grpc.add_PodServicer_to_server(PodService(runtime, backend, compiler, token), server)
    port = server.add_insecure_port(f"{channels.LOOPBACK}:0")
    await server.start()
    events.send(address=f"{channels.LOOPBACK}:{port}")
    await engine.supervise()


async def serve_or_explain(folder: Path, events: Events) -> None:
    try:
        await serve(folder, events)
    except PodError as error:
        events.send(error=error.message)
        await asyncio.Event().wait()  # The owner ends the pod once it has read why.


def main(folder: Path) -> None:
    events = Events(os.fdopen(os.dup(sys.stdout.fileno()), "w"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # So that a stray print corrupts nothing.
    threading.Thread(target=lifetime.clear_up_when_orphaned, args=(folder,), daemon=True).start()
    asyncio.run(serve_or_explain(folder, events))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
