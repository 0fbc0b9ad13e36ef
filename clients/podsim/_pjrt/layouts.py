"""The entries that tell JAX how arrays are laid out. A layout is XLA's text for it."""

import functools

from pod_proto.pjrt_pb2 import Request
from pod_proto.program_pb2 import ArrayType
from podsim._pjrt import abi
from podsim._pjrt.abi import Call, entry, objects
from podsim._pjrt.connection import Connection, Failure


@functools.cache
def _default(connection: Connection, element: int, shape: tuple[int, ...]) -> str:
    shard = ArrayType(dtype=abi.ELEMENT_TYPES[element], shape=shape)
    try:
        return connection.ask(Request(default_layout=shard)).result().layout
    except Failure:  # XLA would abort. The array's next use fails, and says why.
        return "{" + ",".join(map(str, reversed(range(len(shape))))) + "}"


@entry("Layouts_PJRT_Client_GetDefaultLayout")
def _of_type(call: Call) -> None:
    shape = tuple(abi.read(call.dims, call.num_dims))
    call.layout = abi.new_handle(_default(objects[call.client].connection, call.type, shape))


@entry("Layouts_PJRT_Buffer_MemoryLayout")
def _of_buffer(call: Call) -> None:
    buffer = objects[call.buffer]
    text = buffer.type.layout or _default(buffer.connection, buffer.type.element, buffer.type.shape)
    call.layout = abi.new_handle(text)


@entry("Layouts_MemoryLayout_Serialize")
def _serialize(call: Call) -> None:
    data = objects[call.layout].encode()
    call.serialized_bytes, call.serialized_layout, free = abi.lend(data)
    call.serialized_bytes_size, call.serialized_layout_deleter = len(data), free
