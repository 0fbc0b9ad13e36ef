"""`podsim jobs`."""

import dataclasses
import datetime
import json
from typing import Annotated

import typer

from pod_proto import pod_pb2
from podsim._cli import options
from podsim._cli.options import Address, AsJson, printable
from podsim._connection.controller import say
from podsim._sdk.job import JobStatus

app = options.group("List, show, cancel and delete a pod's jobs.")

JobId = Annotated[str, typer.Argument(metavar="ID")]


@app.command("list")
def list_jobs(context: typer.Context, address: Address = None, as_json: AsJson = False) -> None:
    """List the jobs, oldest first."""
    with options.connect(context, address) as pod:
        listed = pod._client.call(pod._client.stub.ListJobs, pod_pb2.Empty()).jobs
    statuses = list(map(JobStatus._from_proto, listed))
    if as_json:
        print(json.dumps(list(map(dataclasses.asdict, statuses)), indent=2))
        return
    rows = [
        [x.id, x.state, x.slice, _progress(x), str(x.restarts), _when(x), x.name] for x in statuses
    ]
    options.print_table(["id", "state", "slice", "step", "restarts", "submitted", "name"], rows)


@app.command()
def show(
    context: typer.Context, job_id: JobId, address: Address = None, as_json: AsJson = False
) -> None:
    """Show a job's state, what has happened to it, and its report."""
    with options.connect(context, address) as pod:
        job = pod.job(job_id)
        status, report = job.status(), job.report()
    if as_json:
        print(json.dumps(dataclasses.asdict(status) | {"report": report.to_dict()}, indent=2))
        return
    lines = [
        f"{status.id} {printable(status.name)}",
        f"{status.state} on {status.slice}, step {_progress(status)}, {status.restarts} restart(s)",
    ]
    if status.error:
        lines.append(f"error: {status.error}")
    lines += [f"note: {note}" for note in status.notes]
    lines += [f"checkpoint: {file}" for file in status.checkpoints]
    if report.programs:
        lines += ["", str(report)]
    print(*map(printable, "\n".join(lines).split("\n")), sep="\n")


@app.command()
def cancel(context: typer.Context, job_id: JobId, address: Address = None) -> None:
    """Cancel a job. A running one saves a checkpoint first."""
    with options.connect(context, address) as pod:
        job = pod.job(job_id)
        job.cancel()
        say(f"job {job.id} has ended: {job.status().state}")


@app.command()
def delete(
    context: typer.Context,
    job_ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    address: Address = None,
) -> None:
    """Delete jobs that have ended, with their results, checkpoints and metrics."""
    with options.connect(context, address) as pod:
        for job in [pod.job(job_id) for job_id in dict.fromkeys(job_ids)]:
            job.delete()
            say(f"job {job.id} is deleted")


def _progress(status: JobStatus) -> str:
    return f"{status.step}/{status.steps}" if status.kind == "training" else "-"


def _when(status: JobStatus) -> str:
    return f"{datetime.datetime.fromtimestamp(status.submitted_at):%Y-%m-%d %H:%M:%S}"
