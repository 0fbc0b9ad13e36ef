"""Translations between the proxy protocol's messages and podsim's own terms."""

from collections.abc import Sequence

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.ir import dtypes
from chip_worker.ir.program import Value
from pod_controller.backends import analyses
from pod_controller.compiler import formats
from pod_controller.runtime.session import Pick
from pod_controller.runtime.shards import Executable
from pod_proto import compiler_pb2, ifrt_pb2
from pod_proto.devices import MEMORY_KINDS, Description
from pod_proto.ifrt_pb2 import Request, Response

_ONE_DEVICE = "xla::ifrt::SingleDeviceSharding"
_MANY_DEVICES = "xla::ifrt::HloSharding"
_LISTS_OF_DEVICES: dict[str, type[ifrt_pb2.ManyDeviceSharding | ifrt_pb2.ConcreteSharding]] = {
    _MANY_DEVICES: ifrt_pb2.ManyDeviceSharding,
    "xla::ifrt::ConcreteEvenSharding": ifrt_pb2.ConcreteSharding,
    "xla::ifrt::ConcreteSharding": ifrt_pb2.ConcreteSharding,
}


def failure(request: Request, error: PodError) -> Response:
    status = ifrt_pb2.Status(code=error.to_proto().code, message=error.message)
    return Response(header=Response.Header(id=request.header.id, status=status))


def read_value(element_type: ifrt_pb2.ElementType, shape: ifrt_pb2.Integers) -> Value:
    if element_type.number not in dtypes.BY_XLA_NUMBER:
        message = f"podsim does not support arrays of XLA's element type {element_type.number}."
        raise PodError(Code.UNIMPLEMENTED, message)
    return Value(dtypes.BY_XLA_NUMBER[element_type.number].dtype, tuple(shape.values))


def read_sharding(sharding: ifrt_pb2.Sharding) -> tuple[list[int], str]:
    """The devices and the memory kind. The client itself cuts arrays up and joins them again."""
    if sharding.serialized.type_name == _ONE_DEVICE:
        one = ifrt_pb2.SingleDeviceSharding.FromString(sharding.serialized.data)
        return [one.device], one.memory_kind or "device"
    if message := _LISTS_OF_DEVICES.get(sharding.serialized.type_name):
        many = message.FromString(sharding.serialized.data)
        return list(many.devices.values), many.memory_kind or "device"
    raise PodError(Code.UNIMPLEMENTED, f"podsim does not support {sharding.serialized.type_name}.")


def read_remap(plan: ifrt_pb2.RemapPlan, devices: Sequence[Sequence[int]]) -> list[list[Pick]]:
    """`devices` are each input's. No shard moves, so an output's devices order its shards."""
    by_device: list[dict[int, Pick]] = [{} for _ in plan.outputs]
    for ranges in plan.by_index:
        shards = list(enumerate(devices[ranges.input]))
        for span in map(slice, ranges.starts, ranges.ends, ranges.steps):
            for shard, device in shards[span]:
                by_device[ranges.output][device] = Pick(ranges.input, shard)
    for wanted in plan.by_device:
        for source in wanted.sources:
            chosen = set(source.devices.values)
            for shard, device in enumerate(devices[source.input]):
                if device in chosen:
                    by_device[wanted.output][device] = Pick(source.input, shard)
    return [
        [picks[device] for device in read_sharding(output.sharding)[0]]
        for picks, output in zip(by_device, plan.outputs, strict=True)
    ]


def compile_request(request: Request.Compile, slice_: Slice) -> compiler_pb2.CompileRequest:
    build = ifrt_pb2.CompileOptions.FromString(request.options.data).xla.build
    if any(len(each.replicas) != 1 for each in build.assignment.partitions):
        message = "podsim runs partitioned programs, not replicated ones. Use jax.shard_map."
        raise PodError(Code.UNIMPLEMENTED, message)
    return compiler_pb2.CompileRequest(
        module=request.program.data,
        slice=slice_.to_json(),
        devices=[each.replicas[0] for each in build.assignment.partitions] or [0],
        use_shardy=build.use_shardy,
        propagate_to_parameters=build.propagate_to_parameters,
        propagate_to_results=build.propagate_to_results,
    )


def default_layout(request: Request.DefaultLayout) -> ifrt_pb2.Bytes:
    shard = read_value(request.element_type, ifrt_pb2.Integers(values=request.shape))
    return ifrt_pb2.Bytes(data=formats.to_text(formats.tiled(shard)).encode())


def describe_pod(slice_: Slice, session: int) -> Response.Init:
    devices = slice_.devices_by_host()
    return Response.Init(
        platform="tpu",
        platform_version=f"podsim {slice_.name}",
        runtime="podsim",
        session=session,
        devices=[_describe_device(slice_, device) for device in devices],
        addressable_devices=devices,
        primary_devices=devices,
        # jax.export asks this of the default backend.
        attributes=ifrt_pb2.Attributes(
            entries={"serialize_with_sdy": ifrt_pb2.Attribute(flag=True)}
        ),
        memories=[
            Response.Memory(
                id=memory,
                kind=kind,
                kind_id=MEMORY_KINDS.index(kind),
                devices=[device],
                short_text=f"{kind} memory of TPU_{device}",
                long_text=f"TpuMemory(id={memory}, kind={kind}, device={device})",
            )
            for device in devices
            for memory, kind in zip(_memories(device), MEMORY_KINDS, strict=True)
        ],
    )


def _memories(device: int) -> range:
    return range(device * len(MEMORY_KINDS), (device + 1) * len(MEMORY_KINDS))


def _describe_device(slice_: Slice, device: int) -> Response.Device:
    described = Description(device, 0, slice_.device_attributes(device))
    attributes = {
        name: ifrt_pb2.Attribute(integer=x)
        if isinstance(x, int)
        else ifrt_pb2.Attribute(integers=ifrt_pb2.Attribute.List(values=x))
        for name, x in described.attributes.items()
    }
    return Response.Device(
        id=device,
        hardware_id=device,
        local_id=device,
        platform="tpu",
        kind=slice_.chip.device_kind,
        short_text=described.short_text,
        long_text=described.long_text,
        default_memory=_memories(device)[0],
        memories=_memories(device),
        attributes=ifrt_pb2.Attributes(entries=attributes),
    )


def describe_executable(executable: Executable, handle: int) -> Response.Compile:
    compiled, devices = executable.compiled, executable.devices
    return Response.Compile(
        executable=handle,
        name=compiled.name,
        device_count=len(devices),
        devices=devices,
        addressable_devices=devices,
        fingerprint=executable.fingerprint,
        ready_future=handle,
    )


def metadata(executable: Executable) -> Response.Metadata:
    kinds, compiled, plan = Response.Metadata, executable.compiled, executable.compiled.memory

    def shardings(ports: Sequence[compiler_pb2.Port]) -> Response.Metadata.OpShardings:
        return kinds.OpShardings(shardings=[port.op_sharding for port in ports])

    def layouts(ports: Sequence[compiler_pb2.Port]) -> Response.Metadata.Layouts:
        return kinds.Layouts(layouts=[port.layout.SerializeToString() for port in ports])

    names = kinds.MemoryKinds.Names(names=[port.memory_kind for port in compiled.results])
    return Response.Metadata(
        parameter_shardings=shardings(compiled.parameters),
        result_shardings=shardings(compiled.results),
        result_memory_kinds=kinds.MemoryKinds(lists=[names]),
        parameter_layouts=layouts(compiled.parameters),
        result_layouts=layouts(compiled.results),
        donated=kinds.Indices(indices=executable.donated),
        memory_use=kinds.MemoryUse(
            argument_bytes=plan.argument_bytes,
            output_bytes=plan.output_bytes,
            aliased_bytes=plan.aliased_bytes,
            temporary_bytes=analyses.temporary_bytes(plan),
            peak_bytes=plan.peak_bytes,
            host_argument_bytes=plan.host.argument_bytes,
            host_output_bytes=plan.host.output_bytes,
            host_aliased_bytes=plan.host.aliased_bytes,
            host_temporary_bytes=analyses.temporary_bytes(plan.host),
        ),
    )


def cost_analysis(executable: Executable) -> Response.CostAnalysis:
    figures = {
        name: ifrt_pb2.Attribute(integer=x) if isinstance(x, int) else ifrt_pb2.Attribute(real=x)
        for name, x in analyses.costs(executable.compiled).items()
    }
    return Response.CostAnalysis(figures=ifrt_pb2.Attributes(entries=figures))


def describe_result(
    port: compiler_pb2.Port, devices: Sequence[int], handle: int
) -> Response.Execute.Result:
    one = ifrt_pb2.SingleDeviceSharding(device=devices[0], memory_kind=port.memory_kind)
    serialized = ifrt_pb2.Serialized(type_name=_ONE_DEVICE, data=one.SerializeToString())
    if len(devices) > 1:
        many = ifrt_pb2.ManyDeviceSharding(
            devices=ifrt_pb2.Integers(values=devices),
            op_sharding=port.op_sharding,
            memory_kind=port.memory_kind,
        )
        serialized = ifrt_pb2.Serialized(type_name=_MANY_DEVICES, data=many.SerializeToString())
    return Response.Execute.Result(
        element_type=ifrt_pb2.ElementType(number=dtypes.BY_NAME[port.whole.dtype].xla_number),
        shape=ifrt_pb2.Integers(values=port.whole.shape),
        sharding=ifrt_pb2.Sharding(serialized=serialized),
        handle=handle,
    )
