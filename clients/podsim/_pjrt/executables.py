"""The entries that compile programs, describe them and launch them."""

import itertools
import re
import weakref

import grpc

from pod_proto import xla_pb2
from pod_proto.pjrt_pb2 import Request
from podsim import _environment
from podsim._pjrt import abi, buffers, events, lines
from podsim._pjrt.abi import Call, entry, ffi, objects
from podsim._pjrt.connection import Failure
from podsim._pjrt.devices import Client

_UNNAMED = "SyncTensorsGraph"  # What torch_xla calls every graph that the user has not named.

_numbers = itertools.count(1)


class _Executable:
    """Loaded or not: a handle of either kind stands for one of these."""

    def __init__(self, client: Client, sent: Request.Compile) -> None:
        self.client = client
        self.sent = sent
        self.number = sent.program = next(_numbers)
        self.line = lines.here().line
        weakref.finalize(self, client.connection.dropped_programs.append, self.number)
        self.program = program = client.connection.ask(Request(compile=sent)).result().program
        self.devices = [client.devices[x] for x in program.devices if client.devices[x].is_own]
        self.donated = set(program.donated)
        self.types = [
            buffers.Type.of(abi.ELEMENT_TYPES.index(x.shard.dtype), x.shard.shape, x.layout)
            for x in program.results
        ]
        self.results = {  # What it makes on each device.
            device.id: [
                buffers.Buffer(type_, device.memories[result.memory_kind])
                for type_, result in zip(self.types, program.results, strict=True)
            ]
            for device in self.devices
        }


@entry("Client_Compile")
def _compile(call: Call) -> None:
    module = abi.read(call.program.code, call.program.code_size)
    sent = Request.Compile(
        module=module,
        is_hlo=abi.read(call.program.format, call.program.format_size) == b"hlo",
        options=abi.read(call.compile_options, call.compile_options_size),
        flags=_environment.compiler_flags(),
    )
    if sent.is_hlo:
        name = re.sub(r"\.\d+$", "", xla_pb2.Named.FromString(module).name)
        sent.name = f"torch_{lines.here().function}" if name == _UNNAMED else name
    call.executable = abi.new_handle(_Executable(objects[call.client], sent))


@entry("Executable_Serialize")
def _serialize(call: Call) -> None:
    """For a framework's cache on disk. Loading compiles again, so an entry is never stale."""
    data = objects[call.executable].sent.SerializeToString()
    call.serialized_bytes, call.serialized_executable, free = abi.lend(data)
    call.serialized_bytes_size, call.serialized_executable_deleter = len(data), free


@entry("Executable_DeserializeAndLoad")
def _deserialize(call: Call) -> None:
    data = abi.read(call.serialized_executable, call.serialized_executable_size)
    sent = Request.Compile.FromString(data)
    if size := call.overridden_serialized_compile_options_size:
        sent.options = abi.read(call.overridden_serialized_compile_options, size)
    call.loaded_executable = abi.new_handle(_Executable(objects[call.client], sent))


@entry("LoadedExecutable_Execute")
def _launch(call: Call) -> None:
    executable, options = objects[call.executable], call.options
    devices = [objects[call.execute_device]] if call.execute_device else executable.devices
    if options.num_send_ops or options.num_recv_ops:
        message = "podsim does not support host callbacks that send and receive."
        raise Failure(grpc.StatusCode.UNIMPLEMENTED, message)
    rows = [abi.read(call.argument_lists[at], call.num_args) for at in range(len(devices))]
    arguments = [handle for row in rows for handle in row]
    buffers.require_alive(arguments)
    kept = abi.read(options.non_donatable_input_indices, options.num_non_donatable_input_indices)
    results = abi.new_handles([x for device in devices for x in executable.results[device.id]])
    launch = Request.Launch(
        program=executable.number,
        devices=[device.id for device in devices],
        arguments=arguments,
        first_result=results.start,
        kept=kept,
        line=lines.here().line or executable.line,
    )
    answer = executable.client.connection.launch(launch)
    buffers.deleted.update(row[at] for row in rows for at in executable.donated.difference(kept))
    count = len(executable.types)
    for at in range(len(devices)):
        if count:
            call.output_lists[at][0:count] = results[at * count : (at + 1) * count]
        if call.device_complete_events:
            call.device_complete_events[at] = events.new_event(answer)


@entry("LoadedExecutable_GetExecutable")
def _unloaded(call: Call) -> None:
    call.executable = abi.new_handle(objects[call.loaded_executable])


@entry("LoadedExecutable_AddressableDevices")
def _own_devices(call: Call) -> None:
    devices = objects[call.executable].devices
    abi.give_handles(call, "addressable_devices", tuple(device.handle for device in devices))


@entry("LoadedExecutable_GetDeviceAssignment")
def _assignment(call: Call) -> None:
    data = objects[call.executable].program.assignment
    call.serialized_bytes, call.serialized_device_assignment, free = abi.lend(data)
    call.serialized_bytes_size, call.serialized_device_assignment_deleter = len(data), free


@entry("Executable_Name")
def _name(call: Call) -> None:
    abi.give_text(call, "executable_name", objects[call.executable].program.name)


@entry("Executable_Fingerprint")
def _fingerprint(call: Call) -> None:
    fingerprint = objects[call.executable].program.fingerprint
    abi.give_text(call, "executable_fingerprint", fingerprint.decode())


@entry("Executable_NumReplicas")
def _replicas(call: Call) -> None:
    program = objects[call.executable].program
    call.num_replicas = len(program.devices) if program.is_replicated else 1


@entry("Executable_NumPartitions")
def _partitions(call: Call) -> None:
    program = objects[call.executable].program
    call.num_partitions = 1 if program.is_replicated else len(program.devices)


@entry("Executable_NumOutputs")
def _result_count(call: Call) -> None:
    call.num_outputs = len(objects[call.executable].types)


@entry("Executable_OutputElementTypes")
def _result_elements(call: Call) -> None:
    elements = tuple(type_.element for type_ in objects[call.executable].types)
    call.output_types, call.num_output_types = abi.constant("int", elements), len(elements)


@entry("Executable_OutputDimensions")
def _result_shapes(call: Call) -> None:
    shapes = [type_.shape for type_ in objects[call.executable].types]
    call.num_outputs = len(shapes)
    call.dims = abi.constant("int64_t", tuple(itertools.chain(*shapes)))
    call.dim_sizes = abi.constant("size_t", tuple(map(len, shapes)))


@entry("Executable_OutputMemoryKinds")
def _result_memories(call: Call) -> None:
    kinds = [result.memory_kind.encode() for result in objects[call.executable].program.results]
    call.num_outputs = len(kinds)
    call.memory_kinds = abi.constant("char *", tuple(abi.constant("char", x) for x in kinds))
    call.memory_kind_sizes = abi.constant("size_t", tuple(map(len, kinds)))


@entry("Executable_OptimizedProgram")
def _signature(call: Call) -> None:
    """It is asked twice: for the size, and then with room for the bytes."""
    signature = objects[call.executable].program.signature
    abi.give_text(call.program, "format", "hlo_with_config")
    call.program.code_size = len(signature)
    if call.program.code:
        ffi.memmove(call.program.code, signature, len(signature))


@entry("Executable_GetCompiledMemoryStats")
def _memory(call: Call) -> None:
    for field, size in objects[call.executable].program.memory.items():
        if ffi.offsetof("Executable_GetCompiledMemoryStats_Args", field) < call.struct_size:
            setattr(call, field, size)  # An older client's struct ends sooner.


@entry("Executable_GetCostAnalysis")
def _costs(call: Call) -> None:
    abi.give_named_values(call, "properties", objects[call.executable].program.costs)
