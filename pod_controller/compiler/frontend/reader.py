"""From the StableHLO that a client sends to the program for one device."""

import collections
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
from pod_controller.compiler import flags, rewriting
from pod_controller.compiler.frontend import (
    attributes,
    attribution,
    batching,
    constraints,
    custom_calls,
    importer,
    meshes,
    offload,
    partition,
    psums,
    random_bits,
    refusals,
    repairs,
    sources,
    user_layouts,
)
from pod_proto import compiler_pb2, marks
from pod_proto.compiler_pb2 import Port


def read_program(request: compiler_pb2.CompileRequest) -> tuple[compiler_pb2.Compiled, Block]:
    """The program's name, devices and ports, and its ops for one device."""
    mesh = {axis.name: axis.size for axis in request.mesh}
    devices = list(request.devices) or meshes.place(mesh, Slice.from_json(request.slice))
    with make_ir_context() as context, sources.remembering():
        whole, layout = _deserialize(context, request.module), None
        artifact = request.module
        custom_calls.refuse_what_needs_the_client(whole, artifact)
        if request.HasField("step"):
            from pod_controller.compiler.frontend.sharding import (
                annotate,  # SciPy would delay every start.
            )

            layout = annotate.shard_step(whole, request.step, mesh)
            artifact = whole.operation.get_asm(binary=True, enable_debug_info=True)
        asked, artifact = user_layouts.take(whole, artifact)
        artifact = offload.protect_transfers(whole, artifact)
        artifact = psums.mark_explicit(whole, artifact)
        marked = whole.operation.attributes.get(marks.FLAGS)
        given_flags = json.loads(marked.value) if marked else {}
        if flags.is_on(given_flags, flags.SHARDED_RANDOM_BITS):
            artifact = random_bits.make_elementwise(whole, artifact)
        if len(devices) > 1:
            artifact = batching.find_batch_dimensions(whole, artifact)
            artifact = repairs.repair(whole, artifact, use_shardy=request.use_shardy)
        parts = partition.partition(artifact, len(devices), request)
        name = whole.operation.attributes["sym_name"].value
        module = ir.Module.parse(parts.module)
        attribution.credit_constraints(module)
        block = attribution.attribute(importer.import_module(module, len(devices)), name)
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
    if not request.is_ieee:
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
        is_ieee=request.is_ieee,
    )
    if len(devices) > 1 and not request.use_shardy:
        compiled.warnings.extend(repairs.unrepaired(block))
    ends = zip(inputs + outputs, block.parameters + block.results, strict=True)
    on_host = {x: x.in_space(Space.HOST) for port, x in ends if port.memory_kind != "device"}
    block = rewriting.substitute(block, on_host)
    borrowed = tuple(at for at, port in enumerate(inputs) if not port.donated)
    return compiled, Block(block.parameters, block.ops, block.results, borrowed)


def _deserialize(context: Any, artifact: bytes) -> Any:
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
