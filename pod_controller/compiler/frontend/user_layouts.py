"""The layouts that a user's `Format`s give a program's parameters and results."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir

from chip_worker.ir.program import Block, Op, Value
from pod_controller.compiler import formats, rewriting
from pod_controller.compiler.frontend import modules
from pod_proto.compiler_pb2 import Port

_KEY = "mhlo.layout_mode"
_COMPILERS_CHOICE = ("auto", "default")

# XLA's text for each, by its place among the parameters and then the results.
Asked = dict[int, str]


def take(module: Any, artifact: bytes) -> tuple[Asked, bytes]:
    """Those asked for, and `artifact`, which is `module` serialized, without them.

    The partitioner runs in the CPU's compiler, which knows no tiles. This changes `module`.
    """
    if _KEY.encode() not in artifact:
        return {}, artifact
    main: Any = ir.SymbolTable(module.operation)["main"]
    asked = {}
    for key, first in (("arg_attrs", 0), ("res_attrs", len(main.type.inputs))):
        if key in main.attributes:
            ports = [{mark.name: mark.attr for mark in marks} for marks in main.attributes[key]]
            for at, marks in enumerate(ports, first):
                if _KEY in marks and (text := marks.pop(_KEY).value) not in _COMPILERS_CHOICE:
                    asked[at] = text
            main.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(marks) for marks in ports])
    return asked, modules.serialized(module)


def apply(main: Block, ports: Sequence[Port], asked: Asked) -> Block:
    """Gives each port its layout, and `main` the same. A value that needs a second is copied."""
    laid_out: dict[Value, Value] = {}
    ends, copies = [], []
    pairs = zip(ports, main.parameters + main.results, strict=True)
    for at, (port, value) in enumerate(pairs):
        if at in asked:
            port.layout.CopyFrom(formats.parse(asked[at], value, _describe(port)))
        else:
            port.layout.CopyFrom(formats.tiled(value))
        layout = formats.shard_of(port).layout
        wanted = Value(value.dtype, value.shape, layout, value.space)
        first = laid_out.setdefault(value, value if layout == value.layout else wanted)
        if first.layout == layout:
            ends.append(first)
        else:
            copies.append(Op("copy", (first,), (wanted,), source=port.source))
            ends.append(wanted)
    main = rewriting.substitute(main, {old: new for old, new in laid_out.items() if new is not old})
    results = tuple(ends[len(main.parameters) :])
    return Block(main.parameters, (*main.ops, *copies), results, main.borrowed)


def other_tiles(ports: Sequence[Port], asked: Asked) -> Iterator[str]:
    """An assumption for each layout with tiles of the user's own, which a `Value` cannot have."""
    for at in asked:
        shard = formats.shard_of(ports[at])
        usual = formats.tiled(shard)
        if ports[at].layout.tiles != usual.tiles and not formats.is_linear(ports[at]):
            yield (
                f"A {shard} has the layout {asked[at]}. Its size and its cost are taken to be "
                f"those of {formats.to_text(usual)}."
            )


def _describe(port: Port) -> str:
    return f"the argument `{port.name}`" if port.name else f"the result of {port.source}"
