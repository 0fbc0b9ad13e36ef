"""The entries for buffers. Each is one shard on one device, and the pod knows it by its handle."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import grpc
import ml_dtypes  # noqa: F401 (It teaches NumPy the names of the narrow types.)
import numpy as np

from pod_proto import marks
from pod_proto.pjrt_pb2 import Request
from pod_proto.program_pb2 import ArrayType
from podsim._pjrt import abi, events
from podsim._pjrt.abi import Call, entry, ffi, objects
from podsim._pjrt.connection import Connection, Failure
from podsim._pjrt.devices import Memory


class Type(NamedTuple):
    element: int  # A place in `abi.ELEMENT_TYPES`.
    shape: tuple[int, ...]
    c_shape: Any
    layout: str  # Empty for the default.

    @classmethod
    def of(cls, element: int, shape: Sequence[int], layout: str = "") -> "Type":
        return cls(element, tuple(shape), abi.constant("int64_t", tuple(shape)), layout)

    @property
    def item(self) -> np.dtype[Any]:
        """An element as so many bytes. The plugin never looks into one."""
        return np.dtype((np.void, np.dtype(abi.ELEMENT_TYPES[self.element]).itemsize))

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item.itemsize


class Buffer(NamedTuple):
    type: Type
    memory: Memory

    @property
    def connection(self) -> Connection:
        return self.memory.device.client.connection


deleted: set[int] = set()  # Or donated. The framework still has their handles.


def _new_buffer(type_: Type, memory: Memory) -> Request.Buffer:
    handle = abi.new_handle(Buffer(type_, memory))
    return Request.Buffer(handle=handle, device=memory.device.id, memory_kind=memory.kind)


def require_alive(handles: Sequence[int]) -> None:
    if not deleted.isdisjoint(handles):
        raise Failure(grpc.StatusCode.INVALID_ARGUMENT, "The array has been deleted or donated.")


@entry("Client_BufferFromHostBuffer")
def _put(call: Call) -> None:
    memory = objects[call.memory] if call.memory else objects[call.device].memories["device"]
    if not (call.type < len(abi.ELEMENT_TYPES) and abi.ELEMENT_TYPES[call.type]):
        message = f"podsim does not support arrays of PJRT's element type {call.type}."
        raise Failure(grpc.StatusCode.UNIMPLEMENTED, message)
    type_ = Type.of(call.type, abi.read(call.dims, call.num_dims))
    buffer, connection = _new_buffer(type_, memory), memory.device.client.connection
    is_wanted = not connection.is_estimate or type_.size <= marks.MOST_KNOWN_BYTES
    array = ArrayType(dtype=abi.ELEMENT_TYPES[call.type], shape=type_.shape)
    put = Request.Put(buffer=buffer, type=array, has_data=is_wanted and type_.size > 0)
    connection.tell(Request(put=put))
    if put.has_data:
        given = _view(call.data, type_, abi.read(call.byte_strides, call.num_byte_strides))
        connection.send_data(buffer.handle, given.ravel().view(np.uint8).data)
    call.buffer, call.done_with_host_buffer = buffer.handle, events.new_event()


def _view(first: Any, type_: Type, strides: Sequence[int]) -> np.ndarray[Any, Any]:
    """Of the caller's memory. Strides may be negative or zero, and with none it is row-major."""
    if not strides:
        return np.ndarray(type_.shape, type_.item, ffi.buffer(first, type_.size))
    reaches = [(side - 1) * stride for side, stride in zip(type_.shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    memory = ffi.buffer(first - before, sum(map(abs, reaches)) + type_.item.itemsize)
    return np.ndarray(type_.shape, type_.item, memory, before, tuple(strides))


@entry("Buffer_ToHostBuffer")
def _fetch(call: Call) -> None:
    buffer = objects[call.src]
    if not call.dst:  # It is only asking how much room to make.
        call.dst_size, call.event = buffer.type.size, 0
        return
    require_alive([call.src])
    strides = _strides(buffer.type, call.host_layout)
    reader = _Reader(_view(call.dst, buffer.type, strides)) if buffer.type.size else None
    answer = buffer.connection.ask(Request(fetch=call.src), reader or (lambda piece: None))
    call.event = events.new_event(answer)


def _strides(type_: Type, layout: Any) -> list[int]:
    order = (
        abi.read(layout.tiled.minor_to_major, layout.tiled.minor_to_major_size) if layout else []
    )
    sides = (type_.shape[axis] for axis in order)
    strides = itertools.accumulate(sides, int.__mul__, initial=type_.item.itemsize)
    return [stride for _, stride in sorted(zip(order, strides, strict=False))]


class _Reader:
    """Takes an array's row-major pieces into the caller's memory, whatever its order."""

    def __init__(self, target: np.ndarray[Any, Any]) -> None:
        self._target = target
        self._row_major = target if target.flags.c_contiguous else np.empty_like(target, order="C")
        self._filled = 0

    def __call__(self, piece: bytes) -> None:
        start, self._filled = self._filled, self._filled + len(piece)
        self._row_major.reshape(-1).view(np.uint8).data[start : self._filled] = piece
        if self._filled == self._target.nbytes and self._row_major is not self._target:
            self._target[...] = self._row_major


@entry("Buffer_CopyToMemory")
def _copy(call: Call) -> None:
    require_alive([call.buffer])
    source = objects[call.buffer]
    copy = Request.Copy(
        buffer=_new_buffer(source.type, objects[call.dst_memory]), source=call.buffer
    )
    source.connection.tell(Request(copy=copy))
    call.dst_buffer = copy.buffer.handle


@entry("Buffer_ReadyEvent")
def _ready_event(call: Call) -> None:
    answer = objects[call.buffer].connection.ask(Request(until_ready=call.buffer))
    call.event = events.new_event(answer)


@entry("Buffer_Delete")
def _delete(call: Call) -> None:
    deleted.add(call.buffer)
    objects[call.buffer].connection.dropped_buffers.append(call.buffer)


@entry("Buffer_IsDeleted")
def _is_deleted(call: Call) -> None:
    call.is_deleted = call.buffer in deleted


@entry("Buffer_ElementType")
def _element_type(call: Call) -> None:
    call.type = objects[call.buffer].type.element


@entry("Buffer_Dimensions")
def _shape(call: Call) -> None:
    type_ = objects[call.buffer].type
    call.dims, call.num_dims = type_.c_shape, len(type_.shape)


@entry("Buffer_UnpaddedDimensions")
def _unpadded_shape(call: Call) -> None:
    type_ = objects[call.buffer].type
    call.unpadded_dims, call.num_dims = type_.c_shape, len(type_.shape)


@entry("Buffer_DynamicDimensionIndices")
def _dynamic_axes(call: Call) -> None:
    call.dynamic_dim_indices, call.num_dynamic_dims = ffi.NULL, 0


@entry("Buffer_IsOnCpu")
def _is_on_cpu(call: Call) -> None:
    call.is_on_cpu = False


@entry("Buffer_Device")
def _device(call: Call) -> None:
    call.device = objects[call.buffer].memory.device.handle


@entry("Buffer_Memory")
def _memory(call: Call) -> None:
    call.memory = objects[call.buffer].memory.handle
