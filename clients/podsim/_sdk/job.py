"""The handle on a job."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pod_proto import checkpoints, job_pb2, pod_pb2
from podsim._connection.client import Client
from podsim._connection.controller import say
from podsim._errors import PodsimError, Unreachable
from podsim._render import xprof
from podsim._report import Report

_RETURN_SECONDS = 60
_LAST_STEP = (1 << 63) - 1


@dataclasses.dataclass(frozen=True)
class Update:
    step: int
    metrics: dict[str, float]
    seconds: float  # Modelled.


@dataclasses.dataclass(frozen=True)
class JobStatus:
    """docs/jobs.md says what each field means."""

    id: str
    name: str
    kind: str
    state: str
    step: int
    steps: int
    restarts: int
    error: str | None
    notes: list[str]
    slice: str
    chips: list[int]
    checkpoints: list[str]
    submitted_at: float
    started_at: float | None
    ended_at: float | None

    @classmethod
    def _from_proto(cls, status: job_pb2.JobStatus) -> Self:
        fields = {field.name: getattr(status, field.name) for field in dataclasses.fields(cls)}
        fields |= {name: list(fields[name]) for name in ("notes", "chips", "checkpoints")}
        fields |= {name: fields[name] or None for name in ("error", "started_at", "ended_at")}
        return cls(**fields)


class Job:
    """A job on a pod. It goes on whatever becomes of this handle or this process."""

    __module__ = "podsim"

    def __init__(
        self, client: Client, status: job_pb2.JobStatus, shape: tuple[list[str], Any] | None = None
    ) -> None:
        self._client = client
        self._id = status.id
        self._name = status.name
        self._shape = shape  # The paths and structure of the state, if this handle submitted it.

    @property
    def id(self) -> str:
        return self._id

    @property
    def name(self) -> str:
        return self._name

    def status(self) -> JobStatus:
        client = self._client
        return JobStatus._from_proto(client.call(client.stub.GetJob, pod_pb2.JobName(id=self.id)))

    def watch(self) -> Iterator[Update]:
        """Each step once, from the first, until the job ends. Raises PodsimError if it fails."""
        yield from self._updates(after_step=0)
        self._raise_if_failed()

    def result(self, like: Any = None) -> Any:
        """Waits for the job, and returns its final state as NumPy arrays and PRNG keys.

        The structure is that of `like`, else the submitted one if this handle submitted the job,
        else a dict by pytree path. Raises PodsimError unless the job succeeds.
        """
        from podsim._jax import trees  # It imports JAX, which the command line has no need of.

        for _ in self._updates(after_step=_LAST_STEP):
            pass
        status = self._raise_if_failed()
        if status.state == "cancelled" or status.kind == "script":
            what = "was cancelled" if status.state == "cancelled" else "is a script"
            raise PodsimError(f"Job {self.id} {what}, so it has no result.")
        checkpoint = self._checkpoint()
        if checkpoint.step != status.steps:
            raise PodsimError(
                f"The final checkpoint of job {self.id} is damaged or missing. That of step "
                f"{checkpoint.step} is whole: submit the job again with resume_from={self.id!r}."
            )
        arrays, shape = trees.with_keys(checkpoint), self._shape
        if like is not None:
            leaves, structure = trees.flatten(like, "state")
            shape = list(leaves), structure
        return trees.unflatten(arrays, *shape) if shape else arrays

    def report(self) -> Report:
        """What a step costs on the real slice, and how the controller sharded it."""
        report = self._client.report(self.id)
        with contextlib.suppress(PodsimError):  # It has no timeline until it has made a step.
            return report._with_trace(self._client.trace(self.id))
        return report

    def trace(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the modelled timeline for `xprof --logdir FOLDER`, and returns the new file.

        A training job that has not made a step yet is waited for.
        """
        if self.status().kind == "training":
            next(self._updates(after_step=0), None)
        return xprof.write(self._client.trace(self.id), folder)

    def cancel(self) -> None:
        """Returns once the job has ended. A running job saves a checkpoint first, if it can."""
        self._client.call(self._client.stub.CancelJob, pod_pb2.JobName(id=self.id), None)

    def delete(self) -> None:
        """Removes the job, with its result, checkpoints and metrics, from the state folder.

        Raises PodsimError if it has not ended: `cancel` it first.
        """
        self._client.call(self._client.stub.DeleteJob, pod_pb2.JobName(id=self.id), None)

    def __repr__(self) -> str:
        return f"<podsim.Job {self.id} {self.name!r}>"

    def _updates(self, after_step: int) -> Iterator[Update]:
        client = self._client
        while True:
            try:
                request = pod_pb2.Watch(id=self.id, after_step=after_step)
                for batch in client.stream(client.stub.WatchJob, request):
                    for each in batch.updates:
                        after_step = each.step
                        metrics = dict(zip(batch.names, each.metrics, strict=True))
                        yield Update(each.step, metrics, each.seconds)
                return
            except Unreachable:
                if client.may_return:
                    say(f"lost the pod at {client.address}; waiting {_RETURN_SECONDS} s for it")
                if not (client.may_return and client.wait_for_return(_RETURN_SECONDS)):
                    raise PodsimError(
                        f"The pod at {client.address} has gone. If it had a state folder, start a "
                        f"pod on that, and pod.job({self.id!r}) goes on."
                    ) from None

    def _raise_if_failed(self) -> JobStatus:
        if (status := self.status()).state == "failed":
            raise PodsimError(f"Job {self.id} failed: {status.error}")
        return status

    def _resumption(self) -> checkpoints.Checkpoint:
        made, checkpoint = self.status().step, self._checkpoint()
        if checkpoint.step < made:
            say(f"job {self.id} made {made} steps, but goes on from step {checkpoint.step}'s state")
        return checkpoint

    def _checkpoint(self) -> checkpoints.Checkpoint:
        pieces = self._client.stream(self._client.stub.ReadCheckpoint, pod_pb2.JobName(id=self.id))
        return checkpoints.load(b"".join(piece.data for piece in pieces))
