"""Runs the clock over a program. A loop's body is timed once, and multiplied."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chip_worker.errors import used_at
from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import is_control_flow, is_offloaded, is_steered, kind
from pod_controller.compiler.analysis import buffers
from pod_controller.compiler.cost import kernels, transfers
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.transfers import Transfer
from pod_controller.compiler.cost.work import Work, moving
from pod_controller.compiler.timing import steered
from pod_controller.compiler.timing.clock import Clock, Flight


@dataclasses.dataclass
class Span:
    """What the core did for one op. A loop's or a branch's work includes its regions' seconds."""

    op: Op
    start: float
    work: Work
    own_seconds: float  # Its share of the block's time that is neither in regions nor exposed.
    regions: list["Repeated"] = dataclasses.field(default_factory=list)
    transfer: Transfer | None = None  # Of a start.
    transfer_start: float = 0
    is_copy_only: bool = False  # Of a steered op that is a part of its own: what comes before it.


@dataclasses.dataclass
class Timeline:
    """One execution of a block."""

    spans: list[Span]
    seconds: float
    exposed_seconds: float  # Those that the core loses to the links, in the regions too.

    def walk(self, times: float = 1) -> Iterator[tuple[Span, float]]:
        """Each span, those of regions included, and how often it happens."""
        for span in self.spans:
            yield span, times
            for region in span.regions:
                yield from region.timeline.walk(times * region.times)


class Repeated(NamedTuple):
    timeline: Timeline
    times: float


class Part(NamedTuple):
    """A whole program, or a region that runs as often as the data decides."""

    timeline: Timeline
    assumed_count: float = 1  # In one execution of the program.
    assumed_share: float = 1  # Each time that its loop or branch runs.
    assumption: str = ""


def core_work(block: Block, target: Target) -> dict[Op, Work]:
    """For each op but transfers. A steered op that depends on data has what is assumed."""
    costs = kernels.kernel_costs(block, target.chip)
    for op in filter(is_steered, block.ops):
        own = steered.work_of(op, target)
        costs[op] = dataclasses.replace(
            own,
            seconds=own.seconds + costs[op].seconds,
            hbm_bytes=own.hbm_bytes + costs[op].hbm_bytes,
            dma_seconds=own.dma_seconds + costs[op].dma_seconds,
            written_bytes=own.written_bytes + costs[op].written_bytes,
        )
    return costs


def mxu_seconds(parts: Iterable[Part]) -> float:
    """What a program's products would take at the peak rate, with what is assumed of its data."""
    spans = (each for part in parts for each in part.timeline.walk(part.assumed_count))
    return sum(times * span.work.mxu_seconds for span, times in spans)


def alone(call: Op, work: Work) -> Timeline:
    """Of a steered op that is a part of its own."""
    span = _span(call, 0, work)
    return Timeline([span], work.seconds, work.seconds - span.own_seconds)


class Timer:
    """It remembers each region's timeline, so passes can ask again."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._timelines: dict[Block, Timeline] = {}

    def timeline(self, block: Block) -> Timeline:
        if block not in self._timelines:
            self._timelines[block] = self._time(block)
        return self._timelines[block]

    def parts(self, main: Block) -> list[Part]:
        """By the numbers that `passes.frequencies` gave them. The first is `main` itself."""
        found = {0: Part(self.timeline(main))}

        def visit(block: Block, count: float) -> None:
            for op in filter(_is_kernel_apart, block.ops):
                timeline = alone(op, steered.work_of(op, self.target))
                found[op["parts"][0]] = Part(timeline, count, 1, _assumption(op))
            for op in map(buffers.transfer_of, filter(_starts_embedding, block.ops)):
                # It overlaps other work, so its time stays in the block, which is timed again.
                found[op["parts"][0]] = Part(Timeline([], 0, 0), count, 1, _assumption(op))
            for op in filter(is_control_flow, block.ops):
                for at, share in enumerate(self._shares(op)):
                    if "parts" in op.attributes:
                        timeline = self.timeline(op.regions[at])
                        found[op["parts"][at]] = Part(
                            timeline, count * share, share, _assumption(op)
                        )
                    visit(op.regions[at], count * share)

        visit(main, 1)
        return [found[number] for number in range(len(found))]

    def seconds(self, block: Block) -> float:
        """With what is assumed of the regions that depend on data."""
        return self.timeline(block).seconds + sum(map(self._undecided_seconds, block.ops))

    def region_seconds(self, op: Op) -> float:
        shares = zip(self._shares(op), op.regions, strict=True)
        return sum(share * self.seconds(region) for share, region in shares)

    def _undecided_seconds(self, op: Op) -> float:
        if _is_kernel_apart(op):
            return steered.work_of(op, self.target).seconds
        if not is_control_flow(op):
            return 0
        decided = sum(each.times * each.timeline.seconds for each in self._decided(op))
        return self.region_seconds(op) - decided

    def _shares(self, op: Op) -> list[float]:
        """How often each region runs, or is assumed to, each time that its op does."""
        if "shares" in op.attributes:
            return list(op["shares"].tolist())
        if kind(op) is Kind.LOOP:
            return [2, 1]
        slowest = max(op.regions, key=self.seconds)
        return [1 if region is slowest else 0 for region in op.regions]

    def _decided(self, op: Op) -> list[Repeated]:
        """Its regions, unless they are parts of their own."""
        if "shares" not in op.attributes:
            return []
        return list(map(Repeated, map(self.timeline, op.regions), self._shares(op)))

    def _time(self, block: Block) -> Timeline:
        costs = core_work(block, self.target)
        clock = Clock()
        spans: list[Span] = []
        flights: dict[Value, Flight] = {}
        offloaded: list[tuple[Span, Flight]] = []
        started: dict[Value, Span] = {}
        stalled = 0.0  # A wait for HBM is the next kernel's, and not the network's.
        for op in block.ops:
            began = clock.now
            if kind(op) is Kind.START:
                spans.append(started.setdefault(op.results[0], self._start(op, clock, flights)))
                if is_offloaded(buffers.transfer_of(op)) and op.results[0] in flights:
                    offloaded.append((spans[-1], flights[op.results[0]]))
            elif kind(op) is Kind.DONE and (flight := flights.get(op.operands[0])):
                clock.wait(flight)
                stalled += clock.now - began if flight.shares_hbm else 0
                _charge_wait(began, clock.now, started[op.operands[0]], offloaded)
            elif costs[op].seconds or is_control_flow(op):
                spans.append(self._run(op, costs[op], clock))
                spans[-1].own_seconds += stalled
                stalled = 0
        clock.finish()
        return self._without_kernels_apart(_timeline(spans, clock))

    def _without_kernels_apart(self, timeline: Timeline) -> Timeline:
        """Transfers hide behind what is assumed of those, but their time is their own parts'."""
        removed = 0.0
        for span in timeline.spans:
            span.start -= removed
            span.transfer_start = max(span.transfer_start - removed, 0)
            if _is_kernel_apart(span.op):
                own = steered.work_of(span.op, self.target)
                apart = alone(span.op, own)
                removed += own.seconds
                timeline.exposed_seconds = max(timeline.exposed_seconds - apart.exposed_seconds, 0)
                span.own_seconds -= apart.spans[0].own_seconds
                copied = span.work.written_bytes - own.written_bytes
                span.work = moving(copied, copied, self.target.chip)
                span.own_seconds = span.own_seconds if span.own_seconds > 1e-15 else 0
                span.is_copy_only = True
        timeline.seconds = max(timeline.seconds - removed, 0)
        return timeline

    def _start(self, op: Op, clock: Clock, flights: dict[Value, Flight]) -> Span:
        transfer = transfers.cost_of(buffers.transfer_of(op), self.target)
        span = Span(op, clock.now, transfer.core, transfer.core.seconds, transfer=transfer)
        if op.get("pipelined"):
            clock.start_for_another_iteration(transfer)
        else:
            flights[op.results[0]] = clock.start(transfer)
            span.transfer_start = flights[op.results[0]].start
        return span

    def _run(self, op: Op, work: Work, clock: Clock) -> Span:
        span = _span(op, clock.now, work)
        if not is_control_flow(op):
            clock.work(work)
            return span
        span.regions = self._decided(op)
        inside = sum(each.times * each.timeline.seconds for each in span.regions)
        # The first iteration's gathers and the last one's sums have no other to hide behind.
        for start in (each for each in op.body.ops if each.get("pipelined")):
            inside += transfers.cost_of(buffers.transfer_of(start), self.target).seconds
        span.work = dataclasses.replace(work, seconds=work.seconds + inside)
        clock.work(Work(span.work.seconds, dma_seconds=span.work.seconds))  # HBM is the regions'.
        return span


def _span(op: Op, start: float, work: Work) -> Span:
    exposed = work.remote.exposed_seconds if work.remote else 0
    return Span(op, start, work, work.seconds - exposed)


def _charge_wait(
    start: float, end: float, awaited: Span, offloaded: list[tuple[Span, Flight]]
) -> None:
    """A wait for the SparseCores is their op's own time, as is one for what queues behind it."""
    for span, flight in offloaded:
        assert span.transfer and awaited.transfer
        if not set(span.transfer.units).isdisjoint(awaited.transfer.units):
            span.own_seconds += max(0, min(end, flight.end) - max(start, flight.start))


def _starts_embedding(op: Op) -> bool:
    return kind(op) is Kind.START and is_steered(buffers.transfer_of(op))


def _is_kernel_apart(op: Op) -> bool:
    return is_steered(op) and "parts" in op.attributes


def _timeline(spans: list[Span], clock: Clock) -> Timeline:
    """Tells the core's own time from that which it loses to the links."""
    for span in spans:
        # Its part in transfers is lost in so far as the links are what limits the block.
        if span.transfer and span.transfer.core.seconds:
            span.own_seconds *= 1 - clock.busiest_link() / clock.now
    own = sum(span.own_seconds for span in spans)
    for region in (region for span in spans for region in span.regions):
        own += region.times * (region.timeline.seconds - region.timeline.exposed_seconds)
    exposed = clock.now - own
    is_rounding = exposed < 1e-9 * clock.now
    return Timeline(spans, clock.now, 0 if is_rounding else exposed)


def _assumption(op: Op) -> str:
    where = used_at(op.source)
    if is_steered(op):
        return steered.assumption(op)
    if kind(op) is Kind.LOOP:
        return f"The loop{where} depends on unknown data. One iteration is assumed."
    return f"The branch{where} depends on unknown data. The most expensive is assumed."
