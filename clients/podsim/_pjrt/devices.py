"""The entries for a client, its devices and their memories."""

import grpc

from pod_proto.devices import MEMORY_KINDS, Description, memory_stats
from pod_proto.pjrt_pb2 import Request
from podsim._pjrt import abi
from podsim._pjrt.abi import Call, entry, objects
from podsim._pjrt.connection import Connection, Failure


class Client:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.process = process = connection.process
        order = [x for x in process.slice.devices_by_host() if x in process.owners]
        self.devices = {number: Device(self, number) for number in order}
        self.own = [device for device in self.devices.values() if device.is_own]


class Device:
    def __init__(self, client: Client, number: int) -> None:
        process = client.process
        owner = process.owners[number]
        self.client = client
        self.id = number
        self.is_own = owner == process.index
        self.description = Description(number, owner, process.slice.device_attributes(number))
        self.handle = abi.new_readable_handle(self)
        self.memories = {kind: Memory(self, kind) for kind in MEMORY_KINDS if self.is_own}


class Memory:
    def __init__(self, device: Device, kind: str) -> None:
        self.device = device
        self.kind = kind
        self.id = device.id * len(MEMORY_KINDS) + MEMORY_KINDS.index(kind)
        self.handle = abi.new_readable_handle(self)


@entry("Client_PlatformName")
def _platform(call: Call) -> None:
    abi.give_text(call, "platform_name", "tpu")


@entry("Client_PlatformVersion")
def _platform_version(call: Call) -> None:
    abi.give_text(call, "platform_version", f"podsim {objects[call.client].process.slice.name}")


@entry("Client_ProcessIndex")
def _own_process(call: Call) -> None:
    call.process_index = objects[call.client].process.index


@entry("Client_Devices")
def _devices(call: Call) -> None:
    devices = objects[call.client].devices.values()
    abi.give_handles(call, "devices", tuple(device.handle for device in devices))


@entry("Client_AddressableDevices")
def _own_devices(call: Call) -> None:
    devices = objects[call.client].own
    abi.give_handles(call, "addressable_devices", tuple(device.handle for device in devices))


@entry("Client_AddressableMemories")
def _own_memories(call: Call) -> None:
    memories = [x.handle for device in objects[call.client].own for x in device.memories.values()]
    abi.give_handles(call, "addressable_memories", tuple(memories))


@entry("Client_LookupDevice")
def _find_device(call: Call) -> None:
    if call.id not in (devices := objects[call.client].devices):
        raise Failure(grpc.StatusCode.INVALID_ARGUMENT, f"There is no device {call.id}.")
    call.device = devices[call.id].handle


@entry("Client_LookupAddressableDevice")
def _find_own_device(call: Call) -> None:
    call.addressable_device = objects[call.client].own[call.local_hardware_id].handle


@entry("Device_GetDescription")
def _description(call: Call) -> None:
    call.device_description = call.device


@entry("DeviceDescription_Id")
def _id(call: Call) -> None:
    call.id = objects[call.device_description].id


@entry("DeviceDescription_ProcessIndex")
def _process(call: Call) -> None:
    call.process_index = objects[call.device_description].description.process


@entry("DeviceDescription_Attributes")
def _attributes(call: Call) -> None:
    attributes = objects[call.device_description].description.attributes
    abi.give_named_values(call, "attributes", attributes)


@entry("DeviceDescription_Kind")
def _kind(call: Call) -> None:
    chip = objects[call.device_description].client.process.slice.chip
    abi.give_text(call, "device_kind", chip.device_kind)


@entry("DeviceDescription_DebugString")
def _short_text(call: Call) -> None:
    abi.give_text(call, "debug_string", objects[call.device_description].description.short_text)


@entry("DeviceDescription_ToString")
def _long_text(call: Call) -> None:
    abi.give_text(call, "to_string", objects[call.device_description].description.long_text)


@entry("Device_IsAddressable")
def _is_own(call: Call) -> None:
    call.is_addressable = objects[call.device].is_own


@entry("Device_LocalHardwareId")
def _local_id(call: Call) -> None:
    device = objects[call.device]
    call.local_hardware_id = device.client.own.index(device) if device.is_own else -1


@entry("Device_AddressableMemories")
def _memories(call: Call) -> None:
    memories = objects[call.device].memories.values()
    abi.give_handles(call, "memories", tuple(memory.handle for memory in memories))


@entry("Device_DefaultMemory")
def _default_memory(call: Call) -> None:
    if not (device := objects[call.device]).is_own:
        raise Failure(grpc.StatusCode.UNIMPLEMENTED, f"Device {device.id} is another process's.")
    call.memory = device.memories["device"].handle


@entry("Device_MemoryStats")
def _memory_stats(call: Call) -> None:
    device = objects[call.device]
    reply = device.client.connection.ask(Request(memory=device.id)).result()
    figures = memory_stats(reply.memory)
    for field in dir(call):
        if field in figures:
            setattr(call, field, figures[field])
        elif field.endswith("_is_set"):
            setattr(call, field, field.removesuffix("_is_set") in figures)


@entry("Memory_Id")
def _memory_id(call: Call) -> None:
    call.id = objects[call.memory].id


@entry("Memory_Kind")
def _memory_kind(call: Call) -> None:
    abi.give_text(call, "kind", objects[call.memory].kind)


@entry("Memory_Kind_Id")
def _memory_kind_id(call: Call) -> None:
    call.kind_id = MEMORY_KINDS.index(objects[call.memory].kind)


@entry("Memory_DebugString")
def _memory_short_text(call: Call) -> None:
    memory = objects[call.memory]
    abi.give_text(call, "debug_string", f"{memory.kind} memory of TPU_{memory.device.id}")


@entry("Memory_ToString")
def _memory_long_text(call: Call) -> None:
    memory = objects[call.memory]
    text = f"TpuMemory(id={memory.id}, kind={memory.kind}, device={memory.device.id})"
    abi.give_text(call, "to_string", text)


@entry("Memory_AddressableByDevices")
def _memory_devices(call: Call) -> None:
    abi.give_handles(call, "devices", (objects[call.memory].device.handle,))
