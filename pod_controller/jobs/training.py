"""The loop that trains a job, and takes it up again from a checkpoint when a chip is lost."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable, Sequence

from chip_worker.errors import Code, PodError
from chip_worker.ir import encoding
from chip_worker.ir.dtypes import Array
from pod_controller.containment import contained
from pod_controller.fleet.faults import FaultInjector
from pod_controller.jobs import arrays, files, goodput, strategies
from pod_controller.jobs.arrays import Placed, Sharded
from pod_controller.jobs.batches import Batches
from pod_controller.jobs.job import CannotGoOn, Job, Stopped
from pod_controller.reporting.programs import ProgramRecord
from pod_controller.runtime import shards
from pod_controller.runtime.shards import Executable, Shard
from pod_proto.checkpoints import Checkpoint
from pod_proto.pod_pb2 import Updates

MOST_RESTARTS = 10  # With no new checkpoint in between.

_FINAL_ATTEMPTS = 5  # At saving the result, a second apart.


async def train(job: Job, faults: FaultInjector) -> None:
    try:
        await _train(job, faults)
    except (Stopped, CannotGoOn):
        raise
    except Exception as cause:
        error = PodError.wrap(cause, "to run the job")
        # Its own pod accepted it. To fail it here would delete inputs that another can still use.
        is_final = error.code in (Code.DATA_LOSS, Code.ABORTED)
        if job.is_recovered and not job.has_stepped and not is_final:
            raise CannotGoOn(error.message) from None
        raise


async def _train(job: Job, faults: FaultInjector) -> None:
    async with job.interruptible():
        executable, initial, data = await _load(job)
    while not job.stopping.is_set():
        attempt = _Attempt(job, executable, data)
        try:
            await attempt.run(initial, faults)
            return
        except PodError as error:
            if error.code != Code.UNAVAILABLE:
                raise
            cause = error.message.partition(" The arrays")[0]
            if job.stopping.is_set():
                job.note(f"No checkpoint could be saved after step {job.status.step}: {cause}")
            else:
                count_restart(job, cause)
        finally:
            attempt.close()
        async with job.interruptible():
            await job.runtime.engine.until_sound()
    raise Stopped


async def _load(job: Job) -> tuple[Executable, list[Array], list[Array]]:
    record = job.record
    try:
        inputs = asyncio.to_thread(job.files.inputs, record.spec, record.inputs_checksum)
        module, initial, data = await inputs
    except (files.Damaged, FileNotFoundError) as error:
        message = f"The job's stored inputs are damaged: {error}. {_advice(job)}"
        raise PodError(Code.DATA_LOSS, message) from None
    except OSError as error:
        raise CannotGoOn(f"Its stored inputs cannot be read: {error}.") from None
    request = strategies.request_for(record.spec, module, job.runtime.slice, record.sharding)
    return await job.runtime.load(request), initial, data


def _advice(job: Job) -> str:
    if stored := job.files.checkpoints():
        return f"Submit the job again with resume_from, to go on from {stored[-1].name}."
    return "It has no checkpoint, so submit it again from the start."


def count_restart(job: Job, cause: str) -> None:
    if job.record.fruitless_restarts >= MOST_RESTARTS:
        raise PodError(
            Code.ABORTED,
            f"Gave up after {MOST_RESTARTS} restarts with no new checkpoint. The last cause: "
            f"{cause} Use a smaller checkpoint_every. {_advice(job)}",
        )
    job.record.fruitless_restarts += 1
    job.status.restarts += 1
    goodput.count_restart(job.record.times, job.slice, _state_bytes_of_a_chip(job))
    job.note(f"Restart {job.status.restarts}, after step {job.status.step}: {cause}")


def _state_bytes_of_a_chip(job: Job) -> int:
    sharding, total = job.record.sharding, 0
    sizes = {axis.name: axis.size for axis in sharding.mesh}
    for array, split in zip(job.record.spec.state, sharding.arguments, strict=False):
        shards = math.prod(sizes[axis] for each in split.dimensions for axis in each.axes)
        total += encoding.decode_type(array.type).packed_bytes // shards
    return total * job.slice.chip.devices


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
        # The last step that was made, and its state. The chips keep that through the next step,
        # even if it is donated, so a step can be broken off and the one before it saved.
        self._step = self._saved = spec.steps_done
        self._state: list[Sharded] = []
        self._held: list[Shard] = []

    def close(self) -> None:
        self._runtime.engine.cancel(self)
        self._hold_only([])

    async def run(self, initial: Sequence[Array], faults: FaultInjector) -> None:
        job, spec = self._job, self._spec
        async with job.interruptible():
            await self._restore(initial)
        with contextlib.suppress(Stopped):
            while self._step < spec.steps and not job.stopping.is_set():
                async with job.interruptible():
                    await self._make_step(self._step + 1, faults)
                if self._step % spec.checkpoint_every == 0 and self._step < spec.steps:
                    await self._save(is_last=False)
        self._runtime.engine.cancel(self)  # A step that was broken off.
        if self._step < spec.steps:
            await self._save(is_last=True)
            raise Stopped
        await self._save_result()

    async def _save_result(self) -> None:
        for attempt in range(_FINAL_ATTEMPTS):
            await asyncio.sleep(min(attempt, 1))
            if not (complaint := await self._save(is_last=True)):
                return
            if self._job.stopping.is_set():
                raise Stopped
        message = f"{complaint} Free some disk space. {_advice(self._job)}"
        raise PodError(Code.RESOURCE_EXHAUSTED, message)

    async def _restore(self, initial: Sequence[Array]) -> None:
        job, state = self._job, initial
        notes: list[str] = []
        try:
            found = await asyncio.to_thread(job.files.newest, notes.append)
        except PodError as error:
            raise CannotGoOn(error.message) from None
        if found:
            self._step = self._saved = found[0].step
            state = [found[0].arrays[each.path] for each in self._spec.state]
            # A full disk may have left the record behind.
            job.status.step = max(job.status.step, self._step)
        for note in notes:
            job.note(f"{note} The job goes on from step {self._step}.")
        for placed, whole in zip(self._placed_state, state, strict=True):
            self._state.append(placed.scatter(self._runtime, whole, self._held))
        await self._runtime.engine.wait_until_ready(self._held)

    async def _make_step(self, step: int, faults: FaultInjector) -> None:
        runtime, executable, count = self._runtime, self._executable, len(self._state)
        started = time.monotonic()
        batch = [
            placed.scatter(runtime, whole, self._held)
            for placed, whole in zip(self._placed_batch, await self._draw(step), strict=True)
        ]
        if faults.are_due(step, self._job.status.chips):
            # So that a chip is hit as the step starts, and the others are left in the middle of it.
            await runtime.engine.wait_until_ready(self._held)
            faults.strike(step, self._job.status.chips)
        results, outcome = runtime.execute(self, executable, self._state + batch, kept=())
        self._hold_only(results)
        if error := await shards.first_failure([outcome]):
            raise error.copy()
        metrics = await arrays.read(runtime, (each[0] for each in results[count:]))
        self._hold_only(results[:count])
        await self._job.recorder.settle()
        record = self._job.recorder.record_of(executable)
        values = [float(each.item()) for each in metrics]
        self._step, self._state = step, list(results[:count])
        self._publish(step, values, record, time.monotonic() - started)

    def _publish(self, step: int, values: list[float], record: ProgramRecord, wall: float) -> None:
        job, progress, seconds = self._job, self._job.progress, record.latest_total("seconds")
        progress.at, progress.wall_seconds, progress.modelled_seconds = time.time(), wall, seconds
        progress.mxu_utilization = record.latest_total("mxu_seconds") / (seconds or 1)
        goodput.count_step(job.record.times, seconds, is_new=step > job.status.step)
        progress.goodput = goodput.describe(job.record.times).share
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

    async def _save(self, *, is_last: bool) -> str | None:
        """Returns why the checkpoint could not be written, if it could not."""
        job, step = self._job, self._step
        if step == self._saved:
            return None
        checkpoint = await self._gather()
        with contained("to make the job's report", job.note):
            await job.update_report()
        try:
            if is_last:
                job.store.try_to_flush()  # The state matters more than the metrics before it.
                is_result = step == self._spec.steps
                with job.store.pausing():
                    await asyncio.to_thread(job.files.save_last, checkpoint, is_result=is_result)
            else:
                job.store.flush()  # Or the job could go on from beyond its stored metrics.
                await asyncio.to_thread(job.files.save, checkpoint)
        except OSError as error:
            job.note(complaint := f"The checkpoint of step {step} could not be written: {error}.")
            return complaint
        self._saved = step
        job.record.fruitless_restarts = 0
        job.progress.checkpoints += 1
        job.publish()
        return None

    async def _gather(self) -> Checkpoint:
        ram, size = self._runtime.engine.ram, files.state_bytes(self._spec)
        if not ram.has_room(size):
            raise ram.refusal(size, "a checkpoint")
        state = {
            array.path: await placed.gather(self._runtime, shards)
            for array, placed, shards in zip(
                self._spec.state, self._placed_state, self._state, strict=True
            )
        }
        keys = {x.path: x.key_implementation for x in self._spec.state if x.key_implementation}
        return Checkpoint(self._step, state, keys)
