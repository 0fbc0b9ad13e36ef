"""The C side of the plugin: structs, handles, and memory that C may keep pointers to."""

import functools
import threading
import tomllib
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import cffi

_DECLARED = tomllib.loads(resources.files(__package__).joinpath("abi.toml").read_text())

SLOTS: dict[str, int] = {name: slot for name, (slot, _) in _DECLARED["entries"].items()}
LAYOUT_SLOTS: dict[str, int] = {name: slot for name, (slot, _) in _DECLARED["layouts"].items()}
STRUCTS: dict[str, str] = _DECLARED["structs"] | {
    f"{name}_Args": fields
    for name, (_, fields) in (_DECLARED["entries"] | _DECLARED["layouts"]).items()
}

# PJRT_Buffer_Type, by NumPy's names. Nothing is of the first, or is a token.
ELEMENT_TYPES = (
    *("", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "bfloat16", "complex64", "complex128", "float8_e5m2"),
    *("float8_e4m3fn", "float8_e4m3b11fnuz", "float8_e5m2fnuz", "float8_e4m3fnuz", "int4", "uint4"),
    *("", "int2", "uint2", "float8_e4m3", "float8_e3m4", "float8_e8m0fnu", "float4_e2m1fn"),
)

_INTEGER, _INTEGERS, _FLOAT = 1, 2, 3  # PJRT_NamedValue_Type.

ffi: Any = cffi.FFI()
ffi.cdef(
    "typedef uintptr_t handle;"
    + "".join(
        f"typedef struct {{ size_t struct_size; void *extension_start; {fields}; }} {name};"
        for name, fields in STRUCTS.items()
    ).replace("; ;", ";")
)

# An entry gets a pointer to its struct, and writes its results there. It may return an error.
Call = Any
Entry = Callable[[Call], int | None]

ENTRIES: dict[str, Entry] = {}

objects: dict[int, Any] = {}  # By handle.

_next_handle = 1
_numbering = threading.Lock()
_zeros: dict[int, Any] = {}


def entry(*names: str) -> Callable[[Entry], Entry]:
    def register(function: Entry) -> Entry:
        ENTRIES.update(dict.fromkeys(names, function))
        return function

    return register


def new_handles(things: Sequence[object]) -> range:
    global _next_handle
    with _numbering:
        handles = range(_next_handle, _next_handle + len(things))
        _next_handle = handles.stop
    objects.update(zip(handles, things, strict=True))
    return handles


def new_handle(thing: object) -> int:
    return new_handles([thing]).start


def new_readable_handle(thing: object) -> int:
    """Newer clients look into errors and memories for a table of functions, and must find none."""
    memory = ffi.new("handle[4]")
    handle = int(ffi.cast("handle", memory))
    objects[handle], _zeros[handle] = thing, memory
    return handle


def free(handle: int) -> Any:
    """Returns what it stood for."""
    _zeros.pop(handle, None)
    return objects.pop(handle, None)


def _take_back(handle: int) -> None:
    free(handle)


_free_from_c = ffi.callback("void(handle)", _take_back)


def lend(data: bytes) -> tuple[Any, int, Any]:
    """A pointer to `data`, which holds until C calls the third with the second."""
    memory = ffi.from_buffer(data)
    return memory, new_handle(memory), _free_from_c


@functools.cache
def constant(element: str, values: tuple[Any, ...] | bytes) -> Any:
    """An array that lives for ever. A script has only so many shapes and names."""
    return ffi.new(f"{element}[]", values)


def give_text(call: Call, field: str, text: str) -> None:
    data = text.encode()
    setattr(call, field, constant("char", data))
    setattr(call, f"{field}_size", len(data))


def give_handles(call: Call, field: str, handles: tuple[int, ...]) -> None:
    setattr(call, field, constant("handle", handles))
    setattr(call, f"num_{field}", len(handles))


def give_named_values(call: Call, field: str, values: Mapping[str, Any]) -> None:
    setattr(call, field, _named_values(tuple(values.items())))
    setattr(call, f"num_{field}", len(values))


@functools.cache
def _named_values(values: tuple[tuple[str, Any], ...]) -> Any:
    structs = ffi.new("NamedValue[]", len(values))
    for struct, (name, value) in zip(structs, values, strict=True):
        struct.struct_size, struct.value_size = ffi.sizeof("NamedValue"), 1
        give_text(struct, "name", name)
        if isinstance(value, tuple):
            struct.type, struct.value_size = _INTEGERS, len(value)
            struct.int64_array_value = constant("int64_t", value)
        elif isinstance(value, float):
            struct.type, struct.float_value = _FLOAT, value
        else:
            struct.type, struct.int64_value = _INTEGER, value
    return structs


def read(pointer: Any, count: int) -> Any:
    """A list, or bytes. C may pass NULL for none."""
    return ffi.unpack(pointer, count) if count else []
