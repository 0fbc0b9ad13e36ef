"""What the steered ops that depend on data cost in one execution."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from chip_worker.hardware import Slice
from chip_worker.ir import encoding
from chip_worker.ir.program import Op
from chip_worker.ops import arithmetic, is_offloaded, is_steered
from pod_controller.compiler import accounts, pipeline
from pod_controller.compiler.analysis.memory import Memory
from pod_controller.compiler.cost.work import Work
from pod_controller.compiler.small_values.control import Tally
from pod_controller.compiler.timing import steered
from pod_controller.compiler.timing.pallas.course import Given
from pod_controller.compiler.timing.timing import Timer
from pod_proto.chip_pb2 import KernelCall
from pod_proto.compiler_pb2 import Compiled, Part

# By their numbers, the parts that stand in for what was assumed. A kernel's is its mean call.
KernelParts = Mapping[int, Part]


class Kernels:
    """Of one program, with the links in one state."""

    def __init__(self, compiled: Compiled, slice_: Slice) -> None:
        self._is_ieee = compiled.is_ieee
        self._target = pipeline.target_of(compiled, slice_, compiled.power_share)
        self._plan = encoding.decode(compiled.program)
        calls = [op for op in self._plan.walk() if is_steered(op) and "parts" in op.attributes]
        self._calls = {call["parts"][0]: call for call in calls}

    def of_run(self, by_partition: Sequence[Sequence[KernelCall]]) -> KernelParts:
        made: dict[int, dict[int, list[tuple[Given, float]]]] = collections.defaultdict(dict)
        for partition, calls in enumerate(by_partition):
            for call in calls:
                operands = {at: encoding.decode_tensor(x) for at, x in call.tables.items()}
                scalars = np.frombuffer(call.scalars) if self._reports(call.part) else None
                given = Given(operands, partition, scalars)
                made[call.part].setdefault(partition, []).append((given, call.count))
        works = {}
        with arithmetic.computing(is_ieee=self._is_ieee):
            for number, calls_by_partition in made.items():
                timer = steered.timer_of(self._calls[number], self._target)
                means = {x: timer.mean(y) for x, y in calls_by_partition.items()}
                works[number] = timer.combined(means)
            embeddings = {at: work for at, work in works.items() if is_offloaded(self._calls[at])}
            return self._retimed(embeddings) | {
                number: accounts.describe_kernel(self._calls[number], work, self._target)
                for number, work in works.items()
                if number not in embeddings
            }

    def _retimed(self, embeddings: Mapping[int, Work]) -> dict[int, Part]:
        """What those leave to wait for depends on all that runs beside them."""
        if not embeddings:
            return {}
        target = dataclasses.replace(self._target, embeddings=embeddings)
        return {
            number: accounts.describe_part(part, self._levels, target)
            for number, part in enumerate(Timer(target).parts(self._plan))
            if number not in self._calls
        }

    @functools.cached_property
    def _levels(self) -> dict[Op, int]:
        return Memory(self._plan).program_levels(self._plan)

    def _reports(self, part: int) -> bool:
        return bool(self._calls[part]["reports_scalars"])

    def of_estimate(self, tally: Tally) -> KernelParts:
        parts: dict[int, Part] = {}
        embeddings: dict[int, Work] = {}  # Of several calls, the slowest.
        counts: dict[int, float] = collections.defaultdict(float)
        with arithmetic.computing(is_ieee=self._is_ieee):
            for number, tables, times in tally.kernel_calls:
                call = self._calls[number]
                work = steered.work_of(call, self._target, tables)
                if is_offloaded(call):
                    earlier = embeddings.get(number, work)
                    embeddings[number] = max(earlier, work, key=lambda each: each.seconds)
                    continue
                part = accounts.describe_kernel(call, work, self._target)
                counts[number] += times
                parts[number] = blend(parts.get(number, part), part, times / counts[number])
            return self._retimed(embeddings) | parts


def blend(old: Part, new: Part, share: float) -> Part:
    """The mean of two versions of one part, where `new` has that share. The timeline is its own."""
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
