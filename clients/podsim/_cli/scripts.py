"""`podsim run` and `podsim estimate`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

from chip_worker.hardware import Slice, parse_part, parse_slice
from pod_proto.report import OVERFLOWS
from pod_proto.settings import Settings
from podsim._cli import models, options, script_process
from podsim._cli.options import (
    SLICE,
    ChipFile,
    NumSlices,
    RayAddress,
    SliceName,
    Transport,
    port_option,
)
from podsim._connection.client import Client
from podsim._connection.controller import Controller, say
from podsim._environment import HOST_DEADLINE_SECONDS
from podsim._errors import PodsimError
from podsim._render import html, xprof
from podsim._report import Report
from podsim._sdk.pod import Pod, connect

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="A path, or with -m a module.")]
ScriptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="ARGS", help="Passed to the script.")
]
IsModule = Annotated[bool, typer.Option("-m", help="Run SCRIPT as `python -m` does.")]
ReportFiles = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Write the report there, as .json or .html. Repeatable."),
]
TraceFolder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the modelled timeline there, for XProf.")
]
Processes = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Start the script once for each of N hosts.")
]
HostDeadline = Annotated[
    float, typer.Option(metavar="SECONDS", min=1, max=1e8, help="To wait for a host that is late.")
]


def run(
    script: Script,
    arguments: ScriptArguments = None,
    slice_name: Annotated[str | None, SLICE] = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Take a turn on this running pod.")
    ] = None,
    is_module: IsModule = False,
    processes: Processes = None,
    host_deadline: HostDeadline = HOST_DEADLINE_SECONDS,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
    ray_address: RayAddress = None,
    transport: Transport = "auto",
    metrics_port: Annotated[int, port_option("Serve Prometheus's metrics there, as on 9464.")] = 0,
    report: ReportFiles = None,
    trace: TraceFolder = None,
) -> None:
    """Run a JAX or torch_xla script on a new pod or a running one, and exit with its status."""
    python = script_process.python_arguments(script, arguments or [], is_module)
    command = script_process.Command(python, processes, host_deadline)
    outputs = _Outputs(report or [], trace)
    is_default = num_slices == 1 and transport == "auto"
    if address and (chip or ray_address or metrics_port or not is_default):
        raise PodsimError(
            "The pod at --address has its hardware already. Give only a --slice of it."
        )
    if address:
        with connect(address) as pod:
            whole = Slice.from_json(pod._client.status().slice)
            slice_ = parse_part(slice_name, whole) if slice_name else whole
            command.check(slice_)
            status, job = script_process.run_in_turn(command, pod._client, slice_name or "", slice_)
            outputs.deliver(pod._client, job)
    elif slice_name:
        hardware = parse_slice(slice_name, num_slices, chip)
        hardware.require_tpus()
        settings = Settings(
            hardware.to_json(),
            for_script=True,
            ray_address=ray_address,
            transport=transport,
            metrics_port=metrics_port,
        )
        status, _ = _run_and_report(command, settings, outputs)
    else:
        raise PodsimError(
            "Give --slice for a new pod, as in v5e-8, or --address of a running one. podsim's "
            "options go before the script."
        )
    raise typer.Exit(status)


def estimate(
    slice_name: SliceName,
    script: Annotated[str | None, typer.Argument(metavar="SCRIPT")] = None,
    arguments: ScriptArguments = None,
    is_module: IsModule = False,
    processes: Processes = None,
    host_deadline: HostDeadline = HOST_DEADLINE_SECONDS,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
    report: ReportFiles = None,
    trace: TraceFolder = None,
    max_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after N training steps.")
    ] = None,
    model: Annotated[str | None, models.MODEL] = None,
    batch: Annotated[int | None, models.BATCH] = None,
    length: Annotated[int | None, models.LENGTH] = None,
    mesh: Annotated[
        str | None, typer.Option(metavar="AXES", help="The model's, as fsdp=64,tensor=4.")
    ] = None,
    remat: Annotated[str, typer.Option(metavar="full|minimal", help="The model's.")] = "full",
    save: Annotated[str, typer.Option(metavar="NAMES", help="Tensors to keep, as q,k,v.")] = "",
    offload: Annotated[str, typer.Option(metavar="NAMES", help="To keep on the host.")] = "",
    phase: Annotated[
        Literal["train", "prefill", "decode"], typer.Option(help="The model's.")
    ] = "train",
    precision: Annotated[
        Literal["bf16", "fp8", "int8"], typer.Option(help="Of its matmuls.")
    ] = "bf16",
    weights: models.Weights = None,
    kv_cache: models.KvCache = None,
) -> None:
    """Say what a script or a transformer would cost on any slice, without computing it.

    Exits with 3 if the script succeeds but something in it does not fit in HBM.
    """
    outputs, slice_ = _Outputs(report or [], trace), parse_slice(slice_name, num_slices, chip)
    choices = models.Choices(mesh, phase, precision, remat, save, offload, weights, kv_cache)
    is_of_model = model or batch or length or choices != models.Choices()
    result: Report | None
    if model and batch and length and not (script or processes):
        status, (result, timeline) = 0, models.estimate(slice_, model, batch, length, choices)
        outputs.write(result, lambda: timeline)
    elif script and not is_of_model:
        settings = Settings(slice_.to_json(), estimating=True, max_steps=max_steps)
        python = script_process.python_arguments(script, arguments or [], is_module)
        command = script_process.Command(python, processes, host_deadline)
        status, result = _run_and_report(command, settings, outputs)
    else:
        raise PodsimError("Give either a script, or all of --model, --batch and --seq-len.")
    overflows = result and any(finding.code in OVERFLOWS for finding in result.findings)
    raise typer.Exit(status or (options.DOES_NOT_FIT if overflows else 0))


def _run_and_report(
    command: script_process.Command, settings: Settings, outputs: "_Outputs"
) -> tuple[int, Report | None]:
    command.check(Slice.from_json(settings.slice))
    controller = Controller(settings)
    with Pod(controller) as pod:
        status = script_process.run(
            command, controller, pod._client, is_estimate=settings.estimating
        )
        report = outputs.deliver(pod._client, "")
        if settings.estimating:  # The summary rests on them, and the script's output may hide them.
            for note in controller.notes:
                say(f"note: {note}")
        if status == 0 and report and not pod._client.status().sessions_opened:
            say(
                "the script never used the pod, which serves JAX and torch_xla, and not "
                "TensorFlow's own devices. Does it set JAX_PLATFORMS, jax_platforms or PJRT_DEVICE?"
            )
    return status, report


class _Outputs:
    """Where the report and the trace go. A mistake shows now, and not after a long run."""

    def __init__(self, files: list[Path], trace: Path | None) -> None:
        self._files = files
        self._trace = trace
        for file in files:
            options.require_writable(file, ".json", ".html")
        if trace:
            nearest = next(each for each in (trace, *trace.absolute().parents) if each.exists())
            if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                raise PodsimError(f"Cannot write the trace: {nearest} is not a folder of yours.")

    def deliver(self, client: Client, job: str) -> Report | None:
        try:
            report = client.report(job)
        except PodsimError as error:
            say(f"there is no report. {error}")
            return None
        self.write(report, lambda: client.trace(job))
        return report

    def write(self, report: Report, trace: Callable[[], bytes]) -> None:
        if report.programs or report.findings:
            for line in str(report).splitlines():
                say(line)
        for file in self._files:
            is_page = file.suffix.lower() == ".html"
            text = (
                html.render(report, trace()) if is_page else json.dumps(report.to_dict(), indent=2)
            )
            options.write_report(file, text)
        if self._trace and any(program.executions for program in report.programs):
            xprof.write(trace(), self._trace)
            say(f"for the trace viewer and the op profile, run: xprof --logdir {self._trace}")
        elif self._trace:
            say("there is no trace, because no program ran.")
