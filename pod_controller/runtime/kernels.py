"""What the Pallas kernels and ragged exchanges that depend on data cost in one execution."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from chip_worker.hardware import Slice
from chip_worker.ir import encoding
from chip_worker.ops import arithmetic, is_steered
from pod_controller.compiler import accounts
from pod_controller.compiler.cost import power
from pod_controller.compiler.cost.network import Network
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.small_values.control import Tally
from pod_controller.compiler.timing import steered
from pod_controller.compiler.timing.pallas.course import Given
from pod_proto.chip_pb2 import KernelCall
from pod_proto.compiler_pb2 import Compiled, Part

# By the number of its part, the mean call of each kernel. It stands in for what was assumed.
KernelParts = Mapping[int, Part]


class Kernels:
    """Of one program, with the links in one state."""

    def __init__(self, compiled: Compiled, slice_: Slice) -> None:
        self._is_ieee = compiled.is_ieee
        limited = power.limited(slice_, compiled.power_share)
        self._target = Target(Network(limited, np.array(compiled.devices)))
        ops = encoding.decode(compiled.program).walk()
        calls = [op for op in ops if is_steered(op) and "parts" in op.attributes]
        self._calls = {call["parts"][0]: call for call in calls}

    def of_run(self, by_partition: Sequence[Sequence[KernelCall]]) -> KernelParts:
        made: dict[int, dict[int, list[tuple[Given, float]]]] = collections.defaultdict(dict)
        for partition, calls in enumerate(by_partition):
            for call in calls:
                operands = {at: encoding.decode_tensor(x) for at, x in call.tables.items()}
                scalars = np.frombuffer(call.scalars) if self._reports(call.part) else None
                given = Given(operands, partition, scalars)
                made[call.part].setdefault(partition, []).append((given, call.count))
        parts = {}
        with arithmetic.computing(is_ieee=self._is_ieee):
            for number, calls_by_partition in made.items():
                timer = steered.timer_of(self._calls[number], self._target)
                work = timer.combined({x: timer.mean(y) for x, y in calls_by_partition.items()})
                parts[number] = accounts.describe_kernel(self._calls[number], work, self._target)
        return parts

    def _reports(self, part: int) -> bool:
        return bool(self._calls[part]["reports_scalars"])

    def of_estimate(self, tally: Tally) -> KernelParts:
        parts: dict[int, Part] = {}
        counts: dict[int, float] = collections.defaultdict(float)
        with arithmetic.computing(is_ieee=self._is_ieee):
            for number, tables, times in tally.kernel_calls:
                call = self._calls[number]
                work = steered.work_of(call, self._target, tables)
                part = accounts.describe_kernel(call, work, self._target)
                counts[number] += times
                parts[number] = blend(parts.get(number, part), part, times / counts[number])
        return parts


def blend(old: Part, new: Part, share: float) -> Part:
    """The mean of two parts of one kernel, where `new` has that share. The timeline is its own."""
    mean = Part()
    mean.CopyFrom(new)
    pairs = [(mean, old), *zip(mean.kernels, old.kernels, strict=False)]
    for target, before in [*pairs, *zip(mean.collectives, old.collectives, strict=False)]:
        for field in target.DESCRIPTOR.fields:
            if field.type == field.TYPE_DOUBLE:
                figures = getattr(target, field.name), getattr(before, field.name)
                setattr(target, field.name, share * figures[0] + (1 - share) * figures[1])
    sizes: dict[tuple[int, int], float] = collections.defaultdict(float)
    for part, weight in ((old, 1 - share), (new, share)):
        for link in part.links:
            sizes[link.chip, link.neighbour] += weight * link.bytes
    del mean.links[:]
    mean.links.extend(Part.Link(chip=x, neighbour=y, bytes=size) for (x, y), size in sizes.items())
    return mean
