"""Every use of jaxlib's Mosaic bindings, and what is assumed of how JAX stores a kernel."""

import base64
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.interpreters.mlir import make_ir_context
from jaxlib.mosaic.python import tpu

from pod_controller.compiler.frontend.sources import user_line

# The last two drop what the TPU's compiler drops, such as the load that comes with every store.
_PASSES = "builtin.module(mosaic-serde{serialize=false},canonicalize,cse,canonicalize)"

_LOOPS = ("scan", "while")


@contextlib.contextmanager
def decoded(config: Mapping[str, Any]) -> Iterator[Any]:
    with make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True  # Until the first pass, ops have a prefix.
        module = ir.Module.parse(base64.b64decode(config["body"]))
        if "debug_locations" in config:
            _restore_locations(module.operation, _read_locations(config["debug_locations"]))
        passmanager.PassManager.parse(_PASSES).run(module.operation)
        yield module


def _read_locations(encoded: str) -> Iterator[Any]:
    """The bindings cannot take a location out of a list, so each is given an op of its own."""
    kept: Any = ir.Module.parse(base64.b64decode(encoded))
    text = kept.operation.get_asm(enable_debug_info=True)
    definitions, _, rest = text.rpartition("module attributes {tpu.locs = [")
    ops = (f'"x.x"() : () -> () loc({name})\n' for name in rest.partition("]")[0].split(", "))
    module = ir.Module.parse(definitions + "".join(ops))
    return iter([op.location for op in _walk(module.operation)[1:]])


def _walk(root: Any) -> list[Any]:
    """Iterating over a block would try to import each op's dialect, at a millisecond an op."""
    found = []

    def visit(operation: Any) -> Any:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def _restore_locations(root: Any, locations: Iterator[Any]) -> None:
    """Newer JAX stores them apart: each op's, and then those of its blocks' parameters and ops."""
    unentered: set[Any] = set()
    for operation in _walk(root):
        if unentered and (block := operation.block) in unentered:
            unentered.remove(block)
            for _ in block.arguments:
                next(locations)
        operation.location = next(locations)
        unentered.update(block for region in operation.regions for block in region.blocks)


def kernel_line(location: Any) -> str:
    """JAX lowers a primitive once, and copies that to each later use with the same types.

    A copy's location is a call of the first use from the real one, and its scope is doubled. An
    unrolled loop wraps one more call round that.
    """
    scopes, calls = [], location
    while isinstance(calls, ir.NameLoc) and not isinstance(calls.child_loc, ir.FileLineColLoc):
        scopes, calls = calls.name_str.split("/"), calls.child_loc
    if scopes and scopes.count(scopes[-1]) > 1:
        for _ in (scope for scope in scopes[:-1] if scope in _LOOPS):
            calls = calls.callee if isinstance(calls, ir.CallSiteLoc) else calls
        calls = calls.caller if isinstance(calls, ir.CallSiteLoc) else calls
    return str(user_line(calls))
