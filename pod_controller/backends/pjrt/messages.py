"""Translations between XLA's messages, the plugin's and podsim's own."""

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.ir import dtypes
from pod_controller.backends import analyses
from pod_controller.compiler import formats
from pod_controller.runtime.shards import Executable
from pod_proto import pjrt_pb2, xla_pb2
from pod_proto.compiler_pb2 import Compiled, CompileRequest, MemoryPlan, Port, TiledLayout

_TUPLE_TYPE, _TUPLE_SHARDING = 13, 2

# XLA numbers the other element types as the proxy protocol does.
_ELEMENT_TYPES = {"float4_e2m1fn": 32, "float8_e8m0fnu": 33}


def compile_request(sent: pjrt_pb2.Request.Compile, slice_: Slice) -> CompileRequest:
    options = xla_pb2.CompileOptions.FromString(sent.options)
    build, partitions = options.build, options.build.assignment.partitions
    devices = [device for partition in partitions for device in partition.replicas] or [0]
    if 1 < len(partitions) < len(devices):
        message = "podsim runs a program as replicas or as partitions, not both. Use one mesh."
        raise PodError(Code.UNIMPLEMENTED, message)
    if build.chooses_shardings:
        message = "podsim does not support XLA's auto-sharding. Say how to shard the arrays."
        raise PodError(Code.UNIMPLEMENTED, message)
    overrides = {
        name: str(getattr(flag, flag.WhichOneof("kind") or "text")).lower()
        for name, flag in options.flags.items()
    }
    return CompileRequest(
        module=sent.module,
        is_hlo=sent.is_hlo,
        name=sent.name,
        flags={**sent.flags, **overrides},
        slice=slice_.to_json(),
        devices=devices,
        is_replicated=len(partitions) < len(devices),
        use_shardy=build.use_shardy,
        propagate_to_parameters=build.propagate_to_parameters,
        propagate_to_results=build.propagate_to_results,
        wants_identity=len(devices) > 1,
    )


def describe(executable: Executable, request: CompileRequest) -> pjrt_pb2.Program:
    """With the devices that were asked for, since processes may share one executable."""
    compiled, plan = executable.compiled, executable.compiled.memory
    groups = [request.devices] if request.is_replicated else [[x] for x in request.devices]
    assignment = xla_pb2.DeviceAssignment(
        replica_count=len(groups[0]),
        partition_count=len(groups),
        partitions=[xla_pb2.DeviceAssignment.Partition(replicas=group) for group in groups],
    )
    return pjrt_pb2.Program(
        name=compiled.name,
        fingerprint=executable.fingerprint,
        devices=request.devices,
        is_replicated=request.is_replicated,
        donated=executable.donated,
        results=[
            pjrt_pb2.Program.Result(
                shard=port.shard, memory_kind=port.memory_kind, layout=formats.to_text(port.layout)
            )
            for port in compiled.results
        ],
        signature=_signature(compiled, is_partitioned=len(groups) > 1, is_hlo=request.is_hlo),
        assignment=assignment.SerializeToString(),
        memory={
            **_memory("", plan),
            **_memory("host_", plan.host),
            "peak_memory_in_bytes": plan.peak_bytes,
        },
        costs=analyses.costs(compiled),
    )


def _memory(prefix: str, plan: MemoryPlan) -> dict[str, int]:
    sizes = {
        "generated_code": 0,
        "argument": plan.argument_bytes,
        "output": plan.output_bytes,
        "alias": plan.aliased_bytes,
        "temp": analyses.temporary_bytes(plan),
    }
    return {f"{prefix}{name}_size_in_bytes": size for name, size in sizes.items()}


def _signature(compiled: Compiled, *, is_partitioned: bool, is_hlo: bool) -> bytes:
    """A module with no ops. Clients read an "optimized program" for its shapes and shardings."""
    shapes = [_shape(x, is_tiled=not is_hlo) for x in (*compiled.parameters, *compiled.results)]
    count = len(compiled.parameters)
    results = xla_pb2.Shape(element_type=_TUPLE_TYPE, elements=shapes[count:])
    shape = xla_pb2.ProgramShape(parameters=shapes[:count], result=results)
    entry = xla_pb2.Module.Computation(name="main", id=1, root=1)
    for at, parameter in enumerate(shape.parameters):
        shape.parameter_names.append(name := f"argument_{at}")
        entry.instructions.add(
            name=name, opcode="parameter", shape=parameter, parameter_number=at, id=at + 2
        )
    entry.instructions.add(
        name="results", opcode="custom-call", shape=results, custom_call_target="podsim", id=1
    )
    entry.shape.CopyFrom(shape)
    module = xla_pb2.Module(
        name=compiled.name, entry_name=entry.name, entry=entry.id, computations=[entry], shape=shape
    )
    if is_partitioned:
        module.parameter_shardings.extend(port.op_sharding for port in compiled.parameters)
        module.result_shardings.type = _TUPLE_SHARDING
        shardings = [port.op_sharding for port in compiled.results]
        module.result_shardings.elements.extend(shardings or [b""])  # An empty tuple has one too.
    config = xla_pb2.ModuleWithConfig.Config(shape=shape)
    return xla_pb2.ModuleWithConfig(module=module, config=config).SerializeToString()


def _shape(port: Port, *, is_tiled: bool) -> xla_pb2.Shape:
    """torch_xla is told no layouts, and so takes every buffer to be row-major."""
    name, rank = port.shard.dtype, len(port.shard.shape)
    return xla_pb2.Shape(
        element_type=_ELEMENT_TYPES.get(name, dtypes.BY_NAME[name].xla_number),
        dimensions=port.shard.shape,
        layout=port.layout if is_tiled else TiledLayout(minor_to_major=reversed(range(rank))),
        is_dynamic=[False] * rank,
    )
