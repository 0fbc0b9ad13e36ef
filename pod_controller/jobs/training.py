"""The loop that trains a job, and takes it up again from a checkpoint when a chip is lost."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from chip_worker import encoding
from chip_worker.dtypes import Array
from chip_worker.errors import Code, PodError
from pod_controller.faults import Faults
from pod_controller.jobs import arrays, strategies
from pod_controller.jobs.arrays import Placed, Sharded
from pod_controller.jobs.batches import Batches
from pod_controller.jobs.job import Job
from pod_controller.report import ProgramRecord
from pod_controller.runtime import shards
from pod_controller.runtime.shards import Executable, Shard
from pod_proto.checkpoints import Checkpoint
from pod_proto.pod_pb2 import Updates

MOST_RESTARTS = 10  # With no new checkpoint in between.

_FINAL_ATTEMPTS = 5  # At saving the result, a second apart.


async def train(job: Job, faults: Faults) -> None:
    record = job.record
    try:
        inputs = asyncio.to_thread(job.files.inputs, record.spec, record.inputs_checksum)
        module, initial, data = await inputs
    except OSError as error:
        message = f"The job's stored inputs are damaged: {error}. Submit it again with resume_from."
        raise PodError(Code.DATA_LOSS, message) from None
    request = strategies.request_for(record.spec, module, job.runtime.pod, record.sharding)
    executable = await job.runtime.load(request)
    for warning in executable.compiled.warnings:
        job.note(warning)
    while not job.cancelling.is_set():
        attempt = _Attempt(job, executable, data)
        try:
            await attempt.run(initial, faults)
            return
        except PodError as error:
            if error.code != Code.UNAVAILABLE:
                raise
            count_restart(job, error.message.partition(" The arrays")[0])
        finally:
            attempt.close()


def count_restart(job: Job, cause: str) -> None:
    if job.record.fruitless_restarts >= MOST_RESTARTS:
        raise PodError(
            Code.ABORTED,
            f"Gave up after {MOST_RESTARTS} restarts with no new checkpoint. The last cause: "
            f"{cause} Use a smaller checkpoint_every, and resume_from to keep what is done.",
        )
    job.record.fruitless_restarts += 1
    job.status.restarts += 1
    job.note(f"Restart {job.status.restarts}, after step {job.status.step}: {cause}")


class _Attempt:
    """From a checkpoint until the end, or until a chip is lost."""

    def __init__(self, job: Job, executable: Executable, data: Sequence[Array]) -> None:
        self._job = job
        self._spec = spec = job.record.spec
        self._runtime = job.runtime
        self._executable = executable
        self._data = data
        self._batches = Batches(len(data[0]), spec.batch_size, spec.seed)
        placed = [Placed(job.record.sharding, split) for split in job.record.sharding.arguments]
        self._placed_state, self._placed_batch = (
            placed[: len(spec.state)],
            placed[len(spec.state) :],
        )
        self._state: list[Sharded] = []
        self._held: list[Shard] = []

    def close(self) -> None:
        self._runtime.engine.cancel(self)
        self._hold_only([])

    async def run(self, initial: Sequence[Array], faults: Faults) -> None:
        job, spec = self._job, self._spec
        step = saved = await self._restore(initial)
        while step < spec.steps and not job.cancelling.is_set():
            step += 1
            await self._make_step(step, faults)
            if step % spec.checkpoint_every == 0 and await self._save(step):
                saved = step
        for attempt in range(_FINAL_ATTEMPTS):
            await asyncio.sleep(min(attempt, 1))
            if step == saved or await self._save(step) or job.cancelling.is_set():
                return
        raise PodError(
            Code.RESOURCE_EXHAUSTED,
            f"{job.status.notes[-1]} The state of step {saved} is the last that was stored. Free "
            "some disk space, and submit the job again with resume_from.",
        )

    async def _restore(self, initial: Sequence[Array]) -> int:
        """Returns the number of the step that the state is from."""
        notes: list[str] = []
        found = await asyncio.to_thread(self._job.files.newest, notes.append)
        step, state = self._spec.steps_done, initial
        if found:
            step, state = found[0].step, [found[0].arrays[each.path] for each in self._spec.state]
        for note in notes:
            self._job.note(f"{note} The job goes on from step {step}.")
        for placed, whole in zip(self._placed_state, state, strict=True):
            self._state.append(placed.scatter(self._runtime, whole, self._held))
        await self._runtime.engine.wait_until_ready(self._held)
        return step

    async def _make_step(self, step: int, faults: Faults) -> None:
        runtime, executable, count = self._runtime, self._executable, len(self._state)
        started = time.monotonic()
        batch = [
            placed.scatter(runtime, whole, self._held)
            for placed, whole in zip(self._placed_batch, await self._draw(step), strict=True)
        ]
        if faults.are_due(step):
            # So that a chip is hit as the step starts, and the others are left in the middle of it.
            await runtime.engine.wait_until_ready(self._held)
            faults.strike(step)
        results, outcome = runtime.execute(self, executable, self._state + batch, kept=())
        self._state = list(results[:count])
        self._hold_only(results)
        if error := await shards.first_failure([outcome]):
            raise error.copy()
        metrics = await arrays.read(runtime, (each[0] for each in results[count:]))
        self._hold_only(self._state)
        record = runtime.recorder.record(executable.fingerprint, executable.compiled)
        await record.settle()
        values = [float(each.item()) for each in metrics]
        self._publish(step, values, record, time.monotonic() - started)

    def _publish(self, step: int, values: list[float], record: ProgramRecord, wall: float) -> None:
        job, progress, seconds = self._job, self._job.progress, record.latest_total("seconds")
        progress.at, progress.wall_seconds, progress.modelled_seconds = time.time(), wall, seconds
        progress.mxu_utilization = record.latest_total("mxu_seconds") / (seconds or 1)
        if step > job.status.step:  # Otherwise it is being made again.
            job.status.step = step
            progress.metrics = dict(zip(self._spec.metrics, values, strict=True))
            job.publish(Updates.Update(step=step, seconds=seconds, metrics=values))

    async def _draw(self, step: int) -> list[Array]:
        def draw() -> list[Array]:
            indices = self._batches.indices(step)
            return [each[indices] for each in self._data]

        return await asyncio.to_thread(draw)  # The data is on disk.

    def _hold_only(self, kept: Iterable[Sharded]) -> None:
        held = [shard for each in kept for shard in each]
        for shard in set(self._held).difference(held):
            shard.release()
        self._held = held

    async def _save(self, step: int) -> bool:
        job, ram = self._job, self._runtime.engine.ram
        size = sum(encoding.decode_type(each.type).host_bytes for each in self._spec.state)
        if not ram.has_room(size):
            raise ram.refusal(size, "a checkpoint")
        state = {
            array.path: await placed.gather(self._runtime, shards)
            for array, placed, shards in zip(
                self._spec.state, self._placed_state, self._state, strict=True
            )
        }
        keys = {x.path: x.key_implementation for x in self._spec.state if x.key_implementation}
        await job.update_report()
        try:
            job.store.flush()  # A job never goes on from a step whose metrics are not stored.
            await asyncio.to_thread(job.files.save, Checkpoint(step, state, keys))
        except OSError as error:
            job.note(f"The checkpoint of step {step} could not be written: {error}.")
            return False
        job.record.fruitless_restarts = 0
        job.progress.checkpoints += 1
        job.publish()
        return True
