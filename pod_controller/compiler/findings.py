"""What a compiled program wastes. `reporting.findings` adds what only a whole run shows."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from chip_worker.hardware import Slice, format_bytes, format_time
from chip_worker.ir import encoding, layouts
from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Aliasing, Kind
from chip_worker.ops import is_control_flow, kind, traits
from pod_controller.compiler import formats
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.cost import mxu, vector
from pod_controller.compiler.thresholds import large_bytes
from pod_controller.compiler.timing.timing import Part
from pod_proto.compiler_pb2 import Compiled, Finding, Port

_MOST_PADDING = 1.5  # Times an array's own size.
_LEAST_FILL = 0.4  # Heads of width 128 fill half of the larger MXUs, and are no mistake.
_LEAST_RESHARDED_BYTES = 1 << 20

_PASSED_ON = ("all_gather", "convert", "copy", "optimization_barrier", "reshape", "transpose")

# For JAX, and for PyTorch.
_ADVICE = {
    "missing-donation": (
        "If you no longer need those, donate them, as in jax.jit(step, donate_argnums=0).",
        "Update tensors in place, and call torch_xla.sync() before you read any of them.",
    ),
    "replicated": (
        "give them a PartitionSpec that divides them, as fsdp does.",
        "use mark_sharding, or wrap the model in SpmdFullyShardedDataParallel.",
    ),
    "single-device": (
        "Shard its arguments, and create large arrays already split, as with "
        "jax.jit(init, out_shardings=...).",
        "Use them all with torch_xla.runtime.use_spmd(), or with torch_xla.launch and collectives.",
    ),
}


def examine(compiled: Compiled, main: Block, parts: Sequence[Part], slice_: Slice) -> list[Finding]:
    """`main` is the program before any pass."""
    return [
        *_padding(compiled, slice_),
        *_underfilled(parts, slice_),
        *_relayouts(parts),
        *(() if slice_.is_of_gpus else _serial(parts)),
        *_undonated(compiled, main, slice_),
        *_replicated(compiled, slice_),
        *_single_device(compiled, parts, slice_),
        *_resharded(main),
    ]


def _advice(code: str, compiled: Compiled) -> str:
    for_jax, for_torch = _ADVICE[code]
    return for_torch if compiled.is_torch else for_jax


def _core_ops(parts: Sequence[Part]) -> Iterator[tuple[Op, float]]:
    """Each op that the core works on, and its time in one execution of the program."""
    for part in parts:
        for span, times in part.timeline.walk(part.assumed_count):
            yield span.op, times * span.own_seconds


def _size(port: Port) -> int:
    value = formats.shard_of(port)
    return value.padded_bytes if port.memory_kind == "device" else 0


def _padding(compiled: Compiled, slice_: Slice) -> Iterator[Finding]:
    made = [x for x in reversed(compiled.memory.arrays) if not x.is_argument]
    arrays = [(x.type, x.bytes, x.unpadded_bytes, x.source) for x in made]
    for port in (*compiled.parameters, *compiled.results):
        value = encoding.decode_type(port.shard)
        arrays.append((str(value), _size(port), value.packed_bytes, port.source))
    for type_, (_, size, own, source) in {each[0]: each for each in arrays}.items():
        if size >= _MOST_PADDING * own and size - own >= large_bytes(slice_) / 8:
            yield Finding(
                code="hbm-padding",
                message=f"{type_} takes {format_bytes(size)} of HBM for {format_bytes(own)} of "
                "data, since two of its dimensions are stored in tiles of 8 x 128. Reshape it so "
                "that one is a multiple of 128 and another of 8.",
                source=source,
                bytes=size - own,
            )


def _underfilled(parts: Sequence[Part], slice_: Slice) -> Iterator[Finding]:
    side, by_line = slice_.chip.mxu_side, collections.defaultdict(list)
    for kernel, seconds in _core_ops(parts):
        op = graph.matmul_of(kernel)
        if op and mxu.uses_mxu(op) and (product := mxu.product_of(op)).flops:
            rows, depth, columns = (n / layouts.round_up(n, side) for n in product[1:])
            if (fill := depth * min(rows, columns)) < _LEAST_FILL:
                by_line[op.source].append((seconds * (1 - fill), fill, product))
    for source, found in by_line.items():
        _, fill, (_, rows, depth, columns) = max(found)
        yield Finding(
            code="mxu-underfilled",
            message=f"A device's product of [{rows}, {depth}] and [{depth}, {columns}] fills "
            f"{fill:.0%} of the {side} x {side} MXU. Make all three sides multiples of {side}: "
            "use a larger batch or width, join small matmuls, or split them over fewer devices.",
            source=source,
            seconds=sum(lost for lost, *_ in found),
        )


def _by_line(ops: Iterable[tuple[Op, float]]) -> Iterator[tuple[Op, float]]:
    """For each source line, its slowest op and the seconds of them all."""
    by_line = collections.defaultdict(list)
    for op, seconds in ops:
        by_line[op.source].append((op, seconds))
    for found in by_line.values():
        yield max(found, key=lambda pair: pair[1])[0], sum(seconds for _, seconds in found)


def _relayouts(parts: Sequence[Part]) -> Iterator[Finding]:
    for copy, seconds in _by_line(pair for pair in _core_ops(parts) if pair[0].get("moves")):
        advice = "Keep its axes in one order, with the batch axes of a matmul first."
        if copy["moves"] == "lanes":
            advice = (
                "Keep the same axis last, sum over that one in matmuls, put channels last for "
                "convolutions, and split or merge the last axis only in multiples of 128."
            )
        yield Finding(
            code="layout-change",
            message=f"{copy.result} ({format_bytes(copy.result.packed_bytes)}) is copied only to "
            f"change its layout, and such copies on this line take {format_time(seconds)} "
            f"(modelled). {advice}",
            source=copy.source,
            seconds=seconds,
        )


def _serial(parts: Sequence[Part]) -> Iterator[Finding]:
    """Gathers and scatters whose every index moves less than a row of lanes."""

    def is_serial(op: Op) -> bool:
        moved = op.results[0] if op.name == "gather" else op.operands[-1]
        return moved.size < vector.serial_indices(op) * layouts.LANES

    indexing = (pair for pair in _core_ops(parts) if vector.serial_indices(pair[0]))
    for op, seconds in _by_line(pair for pair in indexing if is_serial(pair[0])):
        yield Finding(
            code="serial-indexing",
            message=f"A {op.name} takes its {vector.serial_indices(op):,} indices one at a time, "
            f"each for less than a row of 128, and such ops on this line take "
            f"{format_time(seconds)} (modelled). Index whole rows, or use slices, jnp.where, or a "
            "product with a one-hot array.",
            source=op.source,
            seconds=seconds,
        )


def _undonated(compiled: Compiled, main: Block, slice_: Slice) -> Iterator[Finding]:
    """Arguments that a result is an update of."""
    updates: dict[Value, set[int]] = collections.defaultdict(set)
    updates |= {value: {at} for at, value in enumerate(main.parameters)}
    for op in main.ops:
        for at, result in enumerate(op.results):
            before = op.operands if kind(op) is Kind.ELEMENTWISE else ()
            before = op.operands[at : at + 1] if traits(op).aliasing is Aliasing.UPDATES else before
            if kind(op) is Kind.EXCHANGE and "updates" in op.attributes:
                before = (op.operands[op["updates"][at]],)
            if is_control_flow(op):
                before = tuple(value for value in op.operands if value.shape == result.shape)
            updates[result] = {place for value in before for place in updates[value]}
    taken: set[int] = set()
    for result in main.results:
        alike = [at for at in updates[result] - taken if str(main.parameters[at]) == str(result)]
        taken.update(sorted(alike, key=lambda at: (not compiled.parameters[at].donated, at))[:1])
    ports = [compiled.parameters[at] for at in taken if not compiled.parameters[at].donated]
    if (size := sum(map(_size, ports))) >= large_bytes(slice_) / 2 and not compiled.is_eager:
        largest = max(ports, key=_size)
        yield Finding(
            code="missing-donation",
            message=f"{compiled.name} returns new versions of {len(ports)} argument(s), such as "
            f"{largest.name}, and holds the old ones too: {format_bytes(size)} on each device. "
            + _advice("missing-donation", compiled),
            source=largest.source,
            bytes=size,
        )


def _replicated(compiled: Compiled, slice_: Slice) -> Iterator[Finding]:
    count = len(compiled.devices)
    whole = [
        [
            port
            for port in ports
            if port.whole == port.shard and _size(port) >= large_bytes(slice_) / 8
        ]
        for ports in (compiled.parameters, compiled.results)
    ]
    ports = max(whole, key=lambda ports: sum(map(_size, ports)))
    sizes = list(map(_size, ports))
    is_large = max(sizes, default=0) >= large_bytes(slice_) or sum(sizes) >= 8 * large_bytes(slice_)
    if count > 1 and is_large and not compiled.is_replicated:  # A replica's batch is whole too.
        largest, wasted = max(ports, key=_size), sum(map(_size, ports)) * (count - 1) // count
        yield Finding(
            code="replicated",
            message=f"{len(ports)} large array(s), such as {largest.name or 'a result'} "
            f"({encoding.decode_type(largest.whole)}), are whole on each of {count} devices. "
            f"Splitting them would save {format_bytes(wasted)} on each: "
            + _advice("replicated", compiled),
            source=largest.source,
            bytes=wasted,
        )


def _single_device(compiled: Compiled, parts: Sequence[Part], slice_: Slice) -> Iterator[Finding]:
    size = compiled.memory.peak_bytes
    if len(compiled.devices) == 1 < slice_.devices and size >= large_bytes(slice_):
        largest = max((*compiled.results, *compiled.parameters), key=_size, default=Port())
        yield Finding(
            code="single-device",
            message=f"{compiled.name} runs on 1 of {slice_.devices} devices, and takes "
            f"{format_bytes(size)} there. {_advice('single-device', compiled)}",
            source=largest.source,
            bytes=size,
            seconds=sum(x.assumed_count * x.timeline.seconds for x in parts)
            * (1 - 1 / slice_.devices),
        )


def _resharded(block: Block) -> Iterator[Finding]:
    readers = collections.defaultdict(list)
    given = set(block.parameters)  # An offset among these is the user's, and no device's place.
    for op in block.ops:
        given.update(() if given.isdisjoint(op.operands) else op.results)
        for value in op.operands:
            readers[value].append(op)

    def is_only_sliced(value: Value) -> bool:
        return bool(readers[value] and value not in block.results) and all(
            (op.name == "dynamic_slice" and given.isdisjoint(op.operands[1:]))
            or (op.name in _PASSED_ON and all(map(is_only_sliced, op.results)))
            for op in readers[value]
        )

    for op in block.ops:
        is_large = op.name == "all_gather" and op.results[0].numpy_bytes >= _LEAST_RESHARDED_BYTES
        if is_large and is_only_sliced(value := op.results[0]):
            yield Finding(
                code="full-reshard",
                message=f"{value} ({format_bytes(value.numpy_bytes)}) is gathered on each device "
                "only to be split again. Keep one sharding, or change one axis at a time with "
                "jax.lax.with_sharding_constraint, which then takes an all-to-all.",
                source=op.source or readers[value][0].source,
                bytes=value.numpy_bytes,
            )
        if is_control_flow(op):
            for region in op.regions:
                yield from _resharded(region)
