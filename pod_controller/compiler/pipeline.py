"""The whole compiler: partition, import, passes and memory plan."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from chip_worker import encoding
from chip_worker.errors import used_at
from chip_worker.hardware import Slice
from chip_worker.program import Block, Value
from pod_controller.compiler import memory, passes
from pod_controller.compiler.frontend import attributes, importer, partition
from pod_proto import compiler_pb2
from pod_proto.compiler_pb2 import Port


def compile_program(request: compiler_pb2.CompileRequest) -> compiler_pb2.Compiled:
    partitioned = partition.partition(request)
    with make_ir_context() as context:
        imported = importer.import_module(ir.Module.parse(partitioned.module), len(request.devices))
        # Partitioning forgets donation and memory kinds, so they come from the program as sent.
        whole: Any = stablehlo.deserialize_portable_artifact(context, request.module)
        name = whole.operation.attributes["sym_name"].value
        main: Any = ir.SymbolTable(whole.operation)["main"]
        parameters = _ports(
            main,
            "arg_attrs",
            main.type.inputs,
            imported.parameters,
            partitioned.parameter_shardings,
        )
        results = _ports(
            main, "res_attrs", main.type.results, imported.results, partitioned.result_shardings
        )
    _withdraw_useless_donations(parameters, results)
    program = passes.lower(imported, Slice.from_json(request.slice).chip, len(request.devices))
    return compiler_pb2.Compiled(
        name=name,
        program=encoding.encode(program),
        parameters=parameters,
        results=results,
        memory=memory.plan_memory(program, parameters, results),
        warnings=_warnings(imported, len(request.devices)),
    )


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
        return encoding.decode_type(port.shard).host_bytes, port.memory_kind

    wanted = collections.Counter(map(room, results))
    for port in (port for port in parameters if port.donated):
        port.donated = wanted[room(port)] > 0
        wanted[room(port)] -= 1


def _warnings(program: Block, partitions: int) -> list[str]:
    if partitions == 1 or jax.__version_info__ >= (0, 12):
        return []
    lines = {op.source for op in program.walk() if op.get("batch_group_count", 1) > 1}
    return [
        f"The partitioner in JAX {jax.__version__} can get the kernel gradient of the grouped "
        f"convolution{used_at(line)} wrong when the batch is split over one axis of a larger "
        "mesh, on any backend. Compare with one device, or use JAX 0.12 or later."
        for line in sorted(lines)
    ]
