"""`podsim up`, `status` and `down`."""

import collections
import contextlib
import json
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from chip_worker.hardware import CUT, Slice, format_bytes, parse_slice
from pod_proto import channels, job_pb2, pod_pb2
from pod_proto.settings import CERTIFICATE_FILE, SAVE_SECONDS, Settings, usual_cache_folder
from podsim._cli import options
from podsim._cli.options import (
    Address,
    AsJson,
    ChipFile,
    NumSlices,
    RayAddress,
    SliceName,
    Transport,
    port_option,
)
from podsim._connection import folders
from podsim._connection.client import Client
from podsim._connection.controller import Controller, absolute, say
from podsim._errors import PodsimError, Unreachable
from podsim._sdk.pod import connect

_END_SECONDS = 10


def up(
    slice_name: SliceName,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
    spare_cubes: Annotated[
        int, typer.Option(metavar="N", help="Start so many more cubes, to replace lost ones.")
    ] = 0,
    ray_address: RayAddress = None,
    transport: Transport = "auto",
    state_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep jobs there, and not in your own state folder."),
    ] = None,
    ephemeral: Annotated[
        bool, typer.Option("--ephemeral", help="Let jobs and checkpoints go when the pod does.")
    ] = False,
    host: Annotated[
        str, typer.Option(metavar="H", help="Listen there, with TLS unless it is loopback.")
    ] = channels.LOOPBACK,
    no_tls: Annotated[
        bool, typer.Option("--no-tls", help="Send the token and all data in clear.")
    ] = False,
    port: Annotated[int, port_option("For clients. The default is any free one.")] = 0,
    metrics_port: Annotated[int | None, port_option("For Prometheus: 9464, if it is free.")] = None,
    tpu_info_port: Annotated[int | None, port_option("For tpu-info: 8431, if it is free.")] = None,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Stay, and end the pod on Ctrl-C or SIGTERM.")
    ] = False,
) -> None:
    """Start a pod that serves jobs and scripts until `podsim down`, and print its address."""
    if ephemeral and state_dir:
        raise PodsimError("--ephemeral keeps nothing, and --state-dir keeps jobs. Give only one.")
    slice_ = parse_slice(slice_name, num_slices, chip)
    slice_.require_tpus()
    slice_.check_spares(spare_cubes)
    usual_folder = None if ephemeral or state_dir else folders.usual_state_folder(slice_)
    settings = Settings(
        slice_.to_json(),
        spare_cubes=spare_cubes,
        ray_address=ray_address,
        transport=transport,
        state_folder=absolute(state_dir or usual_folder),
        cache_folder=None if ephemeral else usual_cache_folder(),
        numbers_state_folders=bool(usual_folder),
        host=channels.LOOPBACK if host == "localhost" else host.strip("[]"),
        uses_tls=not no_tls,
        port=port,
        metrics_port=metrics_port,
        tpu_info_port=tpu_info_port,
    )
    if foreground:
        _stay(settings)
    else:
        _announce(Controller(settings, detached=True), settings)


def _announce(controller: Controller, settings: Settings) -> None:
    with contextlib.closing(Client(controller.address, controller.token)) as client:
        say(f"metrics are at {client.metrics_url()}, and tpu-info's at {client.tpu_info_address()}")
        folder = client.status().state_folder
        jobs = client.call(client.stub.ListJobs, pod_pb2.Empty()).jobs
    if not settings.state_folder:
        say("jobs and checkpoints will go when the pod does, as --ephemeral asks")
    elif folder == settings.state_folder:
        say(f"jobs and checkpoints are kept in {folder}")
    else:
        say(f"another pod has this slice's first folder, so jobs are kept in {folder}")
    for job in jobs:
        if job.waits:
            say(options.printable(job.notes[-1]))
        elif job.state in ("queued", "running"):
            say(f"job {job.id} goes on, with {job.step} of its {job.steps} steps made")
    if settings.host != channels.LOOPBACK:
        say(f"clients elsewhere need {folders.TOKEN_VARIABLE}, from {controller.folder}/token")
    if (certificate := controller.folder / CERTIFICATE_FILE).exists():
        say(f"they also need {folders.CERTIFICATE_VARIABLE} to name a copy of {certificate}")
    print(controller.address, flush=True)


def _stay(settings: Settings) -> None:
    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second must not cut the saving short.
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    controller = Controller(settings)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _announce(controller, settings)
            if controller.process.wait():
                raise typer.Exit(1)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        controller.stop()


def status(address: Address = None, as_json: AsJson = False) -> None:
    """Show a pod's chips, links and queue."""
    with connect(address) as pod:
        facts = _facts(pod._client)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    described = facts["slice"]
    print(f"{described['name']} at {facts['address']}: {described['devices']} devices")
    print(f"metrics: {facts['metrics_url']}, tpu-info: {facts['tpu_info_address']}")
    print(f"state folder: {facts['state_dir']}")
    print(f"jobs: {facts['running']} running, {facts['queued']} queued")
    if cubes := collections.Counter(cube["state"] for cube in facts["cubes"]):
        print("cubes:", ", ".join(f"{count} {state}" for state, count in cubes.items()))
    for link in facts["faulty_links"]:
        state = f"{link['factor']:g} times slower" if link["factor"] else "cut"
        print(f"link {'-'.join(map(str, link['chips']))}: {state}")
    for fault in facts["waiting_faults"]:
        print(f"at step {fault['at_step']}:", fault["kind"], *fault["chips"], *_cube_of(fault))
    rows = [
        [str(each[key]) for key in ("chip", "state", "address", "replacements")]
        + [format_bytes(each["hbm_used_bytes"]), each["job"] or "-"]
        for each in facts["chips"]
    ]
    options.print_table(["chip", "state", "address", "replaced", "HBM used", "job"], rows)


def _cube_of(fault: dict[str, Any]) -> list[int]:
    return [fault["cube"]] if "cube" in fault else []


def _facts(client: Client) -> dict[str, Any]:
    found = client.status()
    slice_, answering = Slice.from_json(found.slice), {chip.chip for chip in found.chips}
    states = [job.state for job in client.call(client.stub.ListJobs, pod_pb2.Empty()).jobs]
    snapshot = json.loads(client.call(client.stub.GetSnapshot, pod_pb2.Empty()).json)
    return {
        "address": client.address,
        "metrics_url": client.metrics_url(),
        "tpu_info_address": client.tpu_info_address(),
        "slice": slice_.to_dict(),
        "state_dir": found.state_folder,
        "running": states.count("running"),
        "queued": states.count("queued"),
        "chips": [
            {
                "chip": chip,
                "state": "up" if chip in answering else "silent" if address else "starting",
                "address": address,
                "replacements": found.replacements[chip],
                "job": snapshot["chips"][chip]["job_id"] or None,
                "hbm_used_bytes": sum(client.memory(x).used_bytes for x in slice_.devices_of(chip)),
            }
            for chip, address in enumerate(found.chip_addresses)
        ],
        "cubes": snapshot["cubes"],
        "faulty_links": [
            {"chips": ends, "factor": None if factor == CUT else factor}
            for *ends, factor in slice_.faults
        ],
        "waiting_faults": [
            {
                "kind": pod_pb2.Fault.Kind.Name(fault.kind).lower().replace("_", "-"),
                "chips": list(fault.chips),
                **({"cube": fault.cube} if fault.kind == fault.KILL_CUBE else {}),
                "at_step": fault.at_step,
            }
            for fault in found.waiting_faults
        ],
    }


def down(address: Address = None) -> None:
    """End a pod, once its running job has saved a checkpoint.

    Its unfinished jobs go on when a pod next starts on its state folder.
    """
    address = address or folders.only_pod(to_end=True)
    folder = folders.folder_of(address)
    settings = folder and folders.settings_of(folder)
    if settings and (settings.for_script or settings.estimating):
        raise PodsimError(channels.BELONGS_TO_SCRIPT)
    unfinished: Sequence[job_pb2.JobStatus] = ()
    patience = _END_SECONDS
    with contextlib.closing(Client(address, folders.find_token(address))) as client:
        try:
            client.call(client.stub.GetPorts, pod_pb2.Empty(), _END_SECONDS)  # Is it listening?
            unfinished = client.call(client.stub.ShutDown, pod_pb2.Empty(), SAVE_SECONDS).jobs
        except Unreachable:
            if not folder:
                raise
            patience += SAVE_SECONDS  # It may only be busy, and still save.
            if leader := folders.leader(folder):
                with contextlib.suppress(psutil.NoSuchProcess):
                    leader.terminate()
    deadline = time.monotonic() + patience
    while folder and folder.exists():
        if time.monotonic() > deadline:
            raise PodsimError(f"The pod at {address} has not ended after {patience} s.")
        time.sleep(0.05)
    say(f"the pod at {address} is down")
    if settings and not settings.state_folder:
        say("it had no state folder, so its jobs and checkpoints went with it")
        return
    for job in unfinished:
        if job.kind == "training":
            start = job.checkpoints[-1] if job.checkpoints else "its initial state"
            say(f"job {job.id} is at step {job.step} of {job.steps}, and will go on from {start}")
