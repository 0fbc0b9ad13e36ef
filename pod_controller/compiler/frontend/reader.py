"""From the StableHLO or HLO that a client sends to the program for one device."""

import collections
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.ir import encoding
from chip_worker.ir.program import Block, Space, Value
from chip_worker.ir.traits import Effects
from chip_worker.ops import traits
from pod_controller.compiler import flags, rewriting
from pod_controller.compiler.frontend import (
    attributes,
    attribution,
    batching,
    compute_on,
    constraints,
    custom_calls,
    hlo,
    importer,
    meshes,
    modules,
    offload,
    partition,
    psums,
    random_bits,
    refusals,
    repairs,
    resizes,
    sources,
    user_layouts,
    variants,
)
from pod_controller.compiler.frontend.canonical import Grid
from pod_proto import compiler_pb2, marks
from pod_proto.compiler_pb2 import Port


def read_program(request: compiler_pb2.CompileRequest) -> tuple[compiler_pb2.Compiled, Block]:
    """The program's name, devices and ports, and its ops for one device."""
    compiled, block = _read(request.module, request)
    if request.variants:
        others = [variants.Variant(*_read(x.module, request), x.replicas) for x in request.variants]
        block = variants.merge(compiled, block, others)
    if request.is_replicated and not _involves_others(block):
        del compiled.devices[1:]
    borrowed = tuple(at for at, port in enumerate(compiled.parameters) if not port.donated)
    return compiled, Block(block.parameters, block.ops, block.results, borrowed)


def _involves_others(block: Block) -> bool:
    ops = block.walk()
    return any(
        traits(op).effects is Effects.COMMUNICATES or op.name == "partition_id" for op in ops
    )


def _read(sent: bytes, request: compiler_pb2.CompileRequest) -> tuple[compiler_pb2.Compiled, Block]:
    mesh, slice_ = {axis.name: axis.size for axis in request.mesh}, Slice.from_json(request.slice)
    devices = list(request.devices) or meshes.place(mesh, slice_)
    partitions = 1 if request.is_replicated else len(devices)
    with make_ir_context() as context, sources.remembering():
        artifact, layout = hlo.to_stablehlo(sent) if request.is_hlo else sent, None
        whole = _deserialize(context, artifact, request)
        identity = _identity(whole) if request.wants_identity else b""
        custom_calls.refuse_what_needs_the_client(whole, artifact)
        if request.HasField("step"):
            from pod_controller.compiler.frontend.sharding import (
                annotate,  # SciPy would delay every start.
            )

            layout = annotate.shard_step(whole, request.step, mesh)
            artifact = modules.serialized(whole)
        asked, artifact = user_layouts.take(whole, artifact)
        marked = whole.operation.attributes.get(marks.FLAGS)
        given_flags = {**request.flags, **(json.loads(marked.value) if marked else {})}
        artifact = _prepare(whole, artifact, given_flags, partitions, request)
        parts = partition.partition(artifact, partitions, request)
        name = request.name or whole.operation.attributes["sym_name"].value
        module = ir.Module.parse(parts.module)
        attribution.credit_constraints(module)
        grid = Grid(len(devices), request.is_replicated)
        block = importer.import_module(module, grid, slice_.chip)
        if request.is_hlo:
            block = attribution.credit_gradients(block)
        block = attribution.attribute(block, name)
        # Partitioning forgets donation and memory kinds, so they come from the program as sent.
        main: Any = ir.SymbolTable(whole.operation)["main"]
        inputs = _ports(
            main, "arg_attrs", main.type.inputs, block.parameters, parts.parameter_shardings
        )
        outputs = _ports(
            main, "res_attrs", main.type.results, block.results, parts.result_shardings
        )
        is_eager = marks.EAGER in whole.operation.attributes
        for at, (port, argument) in enumerate(zip(inputs, main.arguments, strict=True)):
            port.name = sources.argument_name(argument.location) or f"argument {at}"
        uneven = list(constraints.uneven(whole, artifact, inputs + outputs))
    _withdraw_useless_donations(inputs, outputs)
    for port, path in zip(inputs, request.step.state_paths, strict=False):
        port.name = path
    made = {value: op.source for op in block.ops for value in op.results}
    read = {value: op.source for op in reversed(block.ops) if op.source for value in op.operands}
    for port, value in zip(inputs + outputs, block.parameters + block.results, strict=True):
        port.source = made.get(value) or read.get(value) or name
    is_ieee = request.is_ieee or slice_.is_of_gpus
    if not is_ieee:
        refusals.refuse_what_a_tpu_lacks(block, inputs)
    block = user_layouts.apply(block, inputs + outputs, asked)
    compiled = compiler_pb2.Compiled(
        name=name,
        parameters=inputs,
        results=outputs,
        devices=devices,
        layout=layout,
        findings=uneven,
        assumptions=dict.fromkeys(user_layouts.other_tiles(inputs + outputs, asked)),
        is_eager=is_eager,
        flags=given_flags,
        is_ieee=is_ieee,
        identity=identity,
        is_torch=request.is_hlo,
        is_replicated=request.is_replicated,
    )
    ends = zip(inputs + outputs, block.parameters + block.results, strict=True)
    on_host = {x: x.in_space(Space.HOST) for port, x in ends if port.memory_kind != "device"}
    return compiled, rewriting.substitute(block, on_host)


def _prepare(
    whole: Any,
    artifact: bytes,
    given_flags: flags.Flags,
    partitions: int,
    request: compiler_pb2.CompileRequest,
) -> bytes:
    """`artifact`, which is `whole` serialized, as the partitioner is to get it."""
    artifact = offload.protect_transfers(whole, artifact)
    artifact = compute_on.mark(whole, artifact)
    artifact = psums.mark_explicit(whole, artifact)
    artifact = resizes.spell_out(whole, artifact)
    if flags.is_on(given_flags, flags.SHARDED_RANDOM_BITS):
        artifact = random_bits.make_elementwise(whole, artifact)
    if partitions > 1:
        artifact = batching.find_batch_dimensions(whole, artifact)
        artifact = repairs.repair(whole, artifact, use_shardy=request.use_shardy)
    return partition.expand_batch_norms(whole, artifact, request)


def _identity(module: Any) -> bytes:
    return hashlib.sha256(module.operation.get_asm(enable_debug_info=False).encode()).digest()


def _deserialize(context: Any, artifact: bytes, request: compiler_pb2.CompileRequest) -> Any:
    if request.is_hlo:  # What is made of that is not the portable kind.
        return ir.Module.parse(artifact)
    try:
        return stablehlo.deserialize_portable_artifact(context, artifact)
    except ValueError:
        raise PodError(
            Code.INVALID_ARGUMENT,
            f"The program ({len(artifact)} bytes) is corrupt, or is StableHLO that the pod's JAX "
            f"{jax.__version__} is too old to read. Export it again with that version.",
        ) from None


def _ports(
    main: Any, key: str, types: Any, shards: Sequence[Value], shardings: Sequence[bytes]
) -> list[Port]:
    ports = []
    for at, (mlir_type, shard) in enumerate(zip(types, shards, strict=True)):
        marks = main.attributes[key][at] if key in main.attributes else {}
        ports.append(
            Port(
                whole=encoding.encode_type(attributes.read_type(mlir_type)),
                shard=encoding.encode_type(shard),
                op_sharding=shardings[at] if shardings else b"",  # Empty means replicated.
                memory_kind=marks["mhlo.memory_kind"].value
                if "mhlo.memory_kind" in marks
                else "device",
                donated="tf.aliasing_output" in marks or "jax.buffer_donor" in marks,
            )
        )
    return ports


def _withdraw_useless_donations(parameters: list[Port], results: list[Port]) -> None:
    """As with XLA, an argument survives its donation unless a result can take its place."""

    def room(port: Port) -> tuple[int, str]:
        return encoding.decode_type(port.shard).numpy_bytes, port.memory_kind

    wanted = collections.Counter(map(room, results))
    for port in (port for port in parameters if port.donated):
        port.donated = wanted[room(port)] > 0
        wanted[room(port)] -= 1
