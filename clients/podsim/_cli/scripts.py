"""`podsim run` and `podsim estimate`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from chip_worker.hardware import parse_slice
from pod_proto.settings import Settings
from podsim import _script, _xprof
from podsim._cli.options import SLICE, ChipFile, NumSlices, RayAddress, SliceName, port_option
from podsim._client import Client
from podsim._controller import Controller, say
from podsim._errors import PodsimError
from podsim._pod import Pod, connect
from podsim._report import Report

_DOES_NOT_FIT = 3

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="A path, or with -m a module.")]
ScriptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the script.")
]
IsModule = Annotated[bool, typer.Option("-m", help="Run SCRIPT as `python -m` does.")]
ReportFile = Annotated[
    Path | None, typer.Option(metavar="FILE.json", help="Write the whole report there.")
]
TraceFolder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the modelled timeline there, for XProf.")
]


def run(
    script: Script,
    arguments: ScriptArguments = None,
    slice_name: Annotated[str | None, SLICE] = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Take a turn on this running pod.")
    ] = None,
    is_module: IsModule = False,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
    ray_address: RayAddress = None,
    metrics_port: Annotated[int, port_option("Serve Prometheus's metrics there, as on 9464.")] = 0,
    report: ReportFile = None,
    trace: TraceFolder = None,
) -> None:
    """Run a JAX script on a new pod or a running one, and exit with its status."""
    command = _script.command(script, arguments or [], is_module)
    outputs = _Outputs(report, trace)
    if address and (slice_name or num_slices != 1 or chip or ray_address or metrics_port):
        raise PodsimError("The pod at --address has its hardware already. Give only --address.")
    if address:
        with connect(address) as pod:
            status, job = _script.run_in_turn(command, pod._client)
            outputs.deliver(pod._client, job)
    elif slice_name:
        hardware = parse_slice(slice_name, num_slices, chip).to_json()
        settings = Settings(hardware, ray_address=ray_address, metrics_port=metrics_port)
        status, _ = _run_and_report(command, settings, outputs)
    else:
        raise PodsimError("Give --slice for a new pod, as in v5e-8, or --address of a running one.")
    raise typer.Exit(status)


def estimate(
    slice_name: SliceName,
    script: Script,
    arguments: ScriptArguments = None,
    is_module: IsModule = False,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
    report: ReportFile = None,
    trace: TraceFolder = None,
    max_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after N training steps.")
    ] = None,
) -> None:
    """Say what a JAX script would cost on a slice of any size, without computing anything.

    Exits with 3 if the script succeeds but something in it does not fit in HBM.
    """
    command = _script.command(script, arguments or [], is_module)
    outputs = _Outputs(report, trace)
    hardware = parse_slice(slice_name, num_slices, chip).to_json()
    settings = Settings(hardware, estimating=True, max_steps=max_steps)
    status, result = _run_and_report(command, settings, outputs)
    overflows = result and any(finding.code == "hbm-overflow" for finding in result.findings)
    raise typer.Exit(status or (_DOES_NOT_FIT if overflows else 0))


def _run_and_report(
    command: list[str], settings: Settings, outputs: "_Outputs"
) -> tuple[int, Report | None]:
    controller = Controller(settings)
    with Pod(controller) as pod:
        status = _script.run(command, controller)
        report = outputs.deliver(pod._client, "")
        if status == 0 and report and not pod._client.status().sessions_opened:
            say("the script never used the pod. Does it set JAX_PLATFORMS or jax_platforms?")
    return status, report


class _Outputs:
    """Where the report and the trace go. A mistake shows now, and not after a long run."""

    def __init__(self, file: Path | None, trace: Path | None) -> None:
        self._file = file
        self._trace = trace
        if file and file.suffix.lower() != ".json":
            raise PodsimError(f"Reports are JSON, so the name {str(file)!r} must end in .json.")
        if file and (
            file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK)
        ):
            raise PodsimError(f"Cannot write the report to {file}. Does its folder exist?")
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
        if report.programs or report.findings:
            for line in str(report).splitlines():
                say(line)
        if self._file:
            try:
                self._file.write_text(json.dumps(report.to_dict(), indent=2) + "\n")
            except OSError as error:
                message = f"Cannot write the report to {self._file}: {error.strerror}."
                raise PodsimError(message) from None
        if self._trace and any(program.executions for program in report.programs):
            _xprof.write(client.trace(job), self._trace)
            say(f"for the trace viewer and the op profile, run: xprof --logdir {self._trace}")
        elif self._trace:
            say("there is no trace, because no program ran.")
        return report
