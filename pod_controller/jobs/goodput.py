"""What faults have cost a job, in the time that a real slice would have taken."""

from chip_worker.hardware import Slice
from pod_proto import report
from pod_proto.job_pb2 import JobTimes


def count_step(times: JobTimes, seconds: float, *, is_new: bool) -> None:
    if is_new:
        times.seconds += seconds
    else:
        times.lost_steps += 1
        times.lost_seconds += seconds


def count_restart(times: JobTimes, slice_: Slice, state_bytes: int) -> None:
    """Any lost chip costs a slice its cube. Each chip then reads its `state_bytes` from storage."""
    times.rewiring_seconds += slice_.chip.rewire_seconds if slice_.cubes else 0
    times.restoring_seconds += slice_.chip.storage_seconds(state_bytes)


def describe(times: JobTimes) -> report.Goodput:
    wasted = times.lost_seconds + times.rewiring_seconds + times.restoring_seconds
    return report.Goodput(
        share=times.seconds / (times.seconds + wasted) if wasted else 1.0,
        useful_seconds=times.seconds,
        lost_steps=times.lost_steps,
        lost_seconds=times.lost_seconds,
        rewiring_seconds=times.rewiring_seconds,
        restoring_seconds=times.restoring_seconds,
    )
