"""`launch` and `connect`, and the handle that they return."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from chip_worker.hardware import HardwareError, Slice, parse_slice
from pod_proto import checkpoints, pod_pb2
from pod_proto.settings import TRANSPORTS, Settings
from podsim import _environment
from podsim._connection import folders
from podsim._connection.client import Client
from podsim._connection.controller import Controller, absolute
from podsim._errors import PodsimError
from podsim._sdk.faults import PodFaults
from podsim._sdk.job import Job


class Pod:
    """A running pod.

    One that `launch` started lasts until `close()`, the end of its `with` block, or this
    process's. One from `connect` outlives all three.
    """

    __module__ = "podsim"

    def __init__(self, source: Controller | Client) -> None:
        self._controller = source if isinstance(source, Controller) else None
        self._client = (
            source if isinstance(source, Client) else Client(source.address, source.token)
        )
        self._is_closed = False
        atexit.register(self.close)

    @property
    def address(self) -> str:
        """Where the controller listens, as `host:port`."""
        return self._client.address

    @property
    def metrics_url(self) -> str:
        """What Prometheus scrapes."""
        return self._client.metrics_url()

    @property
    def tpu_info_address(self) -> str:
        """The `addr` for the functions of `tpu_info.metrics`."""
        return self._client.tpu_info_address()

    @property
    def faults(self) -> PodFaults:
        return PodFaults(self._client)

    def attach(self) -> Self:
        """Makes this pod JAX's default backend in this process, until it is closed.

        Arrays made earlier stay readable, and need `jax.device_put` before use on the pod.
        """
        if self._is_closed:
            raise PodsimError("This pod has been closed. Start another with podsim.launch.")
        from podsim._jax import attachment  # It imports JAX, which a launcher has no need of.

        attachment.attach(self._client)
        return self

    def submit(
        self,
        step: Callable[[Any, Any], tuple[Any, Any]],
        state: Any,
        data: Any,
        *,
        steps: int,
        batch_size: int,
        strategy: str | Mapping[str, int] = "auto",
        seed: int = 0,
        checkpoint_every: int = 50,
        name: str | None = None,
        rules: Any = None,
        resume_from: Job | str | os.PathLike[str] | None = None,
        slice: str | None = None,
    ) -> Job:
        """Queues a training job, and returns once all of it is in the pod's state folder.

        Args:
            step: Plain single-device JAX, from `(state, batch)` to `(state, metrics)`. Or a
                `tf.function` with `jit_compile=True` that does the same.
            state: A pytree of arrays and PRNG keys.
            data: A pytree of arrays whose first axis is examples. They may be memory-mapped.
            steps: The number of the last step. Steps count from 1.
            batch_size: Examples in a step, over all devices.
            strategy: "dp", "fsdp", "tp", a mesh such as `{"fsdp": 4, "tensor": 2}`, or "auto" for
                the fastest that fits.
            seed: With the step's number, it decides the batch.
            checkpoint_every: In steps. The last step is always saved.
            name: Any text. The default is the function's name.
            rules: A `PartitionSpec` for the arrays that match each pattern, as in
                `{"*/embedding": P("fsdp", None)}`.
            resume_from: A job, its id or a checkpoint file, whose state and step to go on from.
            slice: A part of the pod, such as `v5e-4`, to run on beside other jobs. The default is
                all of it.

        Raises:
            PodsimError: The job was refused, and nothing was queued.
        """
        from podsim._frameworks import tensorflow
        from podsim._sdk import submission

        if _environment.job_at(self.address):
            raise PodsimError(
                "A script under `podsim run --address` has the pod's turn, so a job that it "
                "submitted could not start. Run it with plain `python`."
            )
        with tensorflow.widths(step):
            step, state, data = tensorflow.for_job(step, state, data)
            request = submission.Request(state, data)
            request.set_options(
                getattr(step, "__name__", "job") if name is None else name,
                strategy,
                rules,
                steps=steps,
                batch_size=batch_size,
                seed=seed,
                checkpoint_every=checkpoint_every,
            )
            request.spec.slice = "" if slice is None else _part_name(slice)
            if resume_from is not None:
                request.resume(self._checkpoint_of(resume_from))
            request.export(step, Slice.from_json(self._client.status().slice).chip)
        failures: list[Exception] = []

        def messages() -> Iterator[pod_pb2.Submission]:
            try:
                yield from request.messages()
            except Exception as error:  # gRPC would hide it. The pod refuses the short stream.
                failures.append(error)

        try:
            status = self._client.call(self._client.stub.Submit, messages(), None)
        finally:
            if failures and isinstance(failures[0], PodsimError):
                raise failures[0] from None
            if failures:
                raise PodsimError(f"Could not read the job's arrays: {failures[0]}") from None
        return Job(self._client, status, (list(request.state), request.structure))

    def _checkpoint_of(self, source: Job | str | os.PathLike[str]) -> checkpoints.Checkpoint:
        if isinstance(source, Job):
            # Its own pod may have ended, and left its state folder to this one.
            return next((x for x in self.jobs() if x.id == source.id), source)._resumption()
        if isinstance(source, str) and source.isalnum():
            is_file = os.path.isfile(source)  # noqa: PTH113  Path's raises if the name is too long.
            if not is_file or any(job.id == source for job in self.jobs()):
                return self.job(source)._resumption()
        try:
            return checkpoints.load(Path(source).read_bytes())
        except (OSError, TypeError) as error:
            raise PodsimError(
                f"resume_from must be a job, its id or a checkpoint file: {error}."
            ) from None
        except checkpoints.CheckpointError as error:
            raise PodsimError(f"The checkpoint {source} {error}.") from None

    def job(self, id: str) -> Job:
        """Raises PodsimError if the pod has no such job."""
        name = pod_pb2.JobName(id=str(id).encode(errors="backslashreplace").decode())
        return Job(self._client, self._client.call(self._client.stub.GetJob, name))

    def jobs(self) -> list[Job]:
        """All in the pod's state folder, oldest first."""
        listed = self._client.call(self._client.stub.ListJobs, pod_pb2.Empty())
        return [Job(self._client, status) for status in listed.jobs]

    def close(self) -> None:
        """Ends a launched pod or leaves a connected one, and detaches JAX if it was attached.

        A launched pod with a state folder first saves a checkpoint of its running job.
        """
        if self._is_closed:
            return
        self._is_closed = True
        atexit.unregister(self.close)
        attachment = sys.modules.get("podsim._jax.attachment")
        with attachment.detached(self._client) if attachment else contextlib.nullcontext():
            self._client.close()
            if self._controller:
                self._controller.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", closed" if self._is_closed else ""
        return f"<podsim.Pod at {self.address}{state}>"


def _part_name(name: object) -> str:
    """A mistake in it shows before the step is traced. Only the pod knows whether it has room."""
    try:
        parse_slice(str(name))
    except HardwareError as error:
        raise PodsimError(str(error)) from None
    return str(name)


def launch(
    slice: str,
    *,
    num_slices: int = 1,
    chip: str | os.PathLike[str] | None = None,
    ray_address: str | None = None,
    transport: str = "auto",
    state_dir: str | os.PathLike[str] | None = None,
    spare_cubes: int = 0,
) -> Pod:
    """Starts a pod, and returns once it is ready.

    Args:
        slice: A name such as `v5e-8` or a shape such as `v5p:2x2x4`, with `+wrap` to close every
            axis into a ring.
        num_slices: How many such slices to join over the data-centre network.
        chip: A TOML file of figures that replace the generation's own, such as `hbm_gib = 8`.
        ray_address: The `host:port` of a Ray cluster for the chips. The default is this machine.
        transport: With "auto", neighbours on one host read large payloads from shared memory.
            "grpc" keeps every byte in the links' streams, as between hosts. Results are the same.
        state_dir: Where jobs and checkpoints are kept. Its unfinished jobs go on. The default is
            a temporary folder, which goes when the pod does.
        spare_cubes: How many more cubes to start, each ready to take the place of a lost one.

    Raises:
        ValueError: The slice or the chip file describes no hardware.
        PodsimError: The pod could not start, for instance because the host has too little RAM.
    """
    if transport not in TRANSPORTS:
        raise ValueError(f"transport must be 'auto' or 'grpc', not {transport!r}.")
    slice_ = parse_slice(slice, num_slices, chip)
    slice_.require_tpus()
    slice_.check_spares(spare_cubes)
    settings = Settings(
        slice_.to_json(),
        ray_address=ray_address,
        transport=transport,
        state_folder=absolute(state_dir),
        spare_cubes=spare_cubes,
    )
    return Pod(Controller(settings))


def connect(address: str | None = None) -> Pod:
    """Joins the pod at `host:port`, or else your only running pod on this machine.

    Raises:
        PodsimError: There is no such pod, or it refuses the token.
    """
    address = address or folders.only_pod()
    client = Client(address, folders.find_token(address), may_return=True)
    try:
        client.memory(0)
    except PodsimError:
        client.close()
        raise
    return Pod(client)
