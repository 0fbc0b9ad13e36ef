"""Whether a pod is the one that a stored job was submitted to.

Built-in figures change between releases, and a job has to outlive that. So of the chip, only the
figures that a chip file changed are compared, whether it was the job's pod that had it or this one.
"""

import math
import tomllib
from importlib import resources

from chip_worker.hardware import Chip, Slice, generations
from pod_proto import report
from pod_proto.job_pb2 import JobChip, JobRecord

# One slice has several names, such as v5e-8 and v5e:2x4.
_SHAPE = ("generation", "topology", "wraparound", "twisted", "num_slices")

_FIRST_HBM_GIB = tomllib.loads(resources.files(__package__).joinpath("first_hbm.toml").read_text())
_ROUNDING = 4 / 2**30  # Those sizes were rounded to whole bytes.


def name_of(slice_: Slice) -> str:
    return slice_.name if slice_.num_slices == 1 else f"{slice_.num_slices} x {slice_.name}"


def describe(chip: Chip) -> JobChip:
    built_in = vars(generations()[chip.generation])
    figures = {name: x for name, x in vars(chip).items() if isinstance(x, int | float)}
    changed = [name for name, value in figures.items() if value != built_in[name]]
    return JobChip(figures=figures, changed=changed)


def complete(record: JobRecord) -> None:
    """Gives a record that has no chip what its report says of it, before a step rewrites that."""
    if not record.HasField("chip"):
        stored = _slice_of(record)
        size = stored.hbm_bytes_per_device * stored.devices / stored.chips / 2**30
        record.chip.figures["hbm_gib"] = size
        if not _is_same(size, _FIRST_HBM_GIB[stored.generation]):
            record.chip.changed.append("hbm_gib")


def mismatch(record: JobRecord, slice_: Slice, pod: Slice) -> str | None:
    """How the slice that it would get of this pod differs from the job's own, if it does."""
    stored, here = _slice_of(record), slice_.to_dict()
    if any(getattr(stored, name) != here[name] for name in _SHAPE):
        return f"is for {record.status.slice}, and this pod is {name_of(pod)}"
    theirs, ours = record.chip, describe(slice_.chip)
    names = [
        name
        for name in sorted({*theirs.changed, *ours.changed})
        if name in theirs.figures
        and name in ours.figures
        and not _is_same(theirs.figures[name], ours.figures[name])
    ]
    if not names:
        return None
    wanted, found = (
        ", ".join(f"{name} = {round(chip.figures[name], 9):.12g}" for name in names)
        for chip in (theirs, ours)
    )
    return f"is for a chip with {wanted}, and this pod's has {found} (see --chip)"


def _slice_of(record: JobRecord) -> report.SliceDescription:
    return report.from_json(record.report).slice


def _is_same(one: float, other: float) -> bool:
    return math.isclose(one, other, abs_tol=_ROUNDING)
