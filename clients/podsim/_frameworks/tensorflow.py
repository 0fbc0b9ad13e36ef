"""Makes a JAX function of one that TensorFlow compiles with XLA, by way of its HLO."""

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.extend import mlir as conversions
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from podsim._errors import PodsimError

_OP_NAME = re.compile(r':"\("([^"]+)"')  # As in "MatMul:"("dense/matmul").


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False, frozen=True)
class _AsGiven:
    """An argument of which a `tf.function` makes no tensor: a Python scalar, or a variable."""

    value: Any


def is_function(function: object) -> bool:
    return hasattr(function, "experimental_get_compiler_ir")


def for_estimate(function: Any, arguments: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """A jitted function and its arguments. It updates in place the variables that it assigns to."""
    kept = int | float | str | importlib.import_module("tensorflow").Variable
    marked = jax.tree.map(lambda x: _AsGiven(x) if isinstance(x, kept) else x, list(arguments))
    arguments = _to_numpy(marked)
    compiled = _compile(function, arguments)
    captured = dict(enumerate(map(_narrowed, compiled.captured)))
    flat = [*map(_narrowed, jax.tree.leaves(arguments)), *captured.values()]
    assigned = {}
    for result in jax.eval_shape(compiled.call, flat)[compiled.structure.num_leaves :]:
        at = next(at for at, each in captured.items() if each == _narrowed(result))
        assigned[at] = captured.pop(at)

    def call(variables: dict[int, Any], constants: dict[int, Any], *arguments: Any) -> list[Any]:
        return compiled.call(jax.tree.leaves([arguments, variables | constants]))

    call.__name__ = function.__name__
    return jax.jit(call, donate_argnums=0, keep_unused=True), (assigned, captured, *arguments)


def _narrowed(leaf: Any) -> jax.ShapeDtypeStruct:
    typed = _typed(leaf)
    dtype = getattr(typed.dtype, "as_numpy_dtype", typed.dtype)
    return jax.ShapeDtypeStruct(tuple(typed.shape), jax.dtypes.canonicalize_dtype(dtype))


def _typed(leaf: Any) -> Any:
    return leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)


def widths(step: Any) -> contextlib.AbstractContextManager[Any]:
    """TensorFlow's 64-bit arrays stay so, where JAX would narrow them between steps."""
    return jax.enable_x64(True) if is_function(step) else contextlib.nullcontext()


def for_job(step: Any, state: Any, data: Any) -> tuple[Callable[[Any, Any], Any], Any, Any]:
    """All three as JAX takes them, within `widths`. A step of JAX's own stays as it is."""
    if not is_function(step):
        return step, state, data
    constant = importlib.import_module("tensorflow").constant
    state = jax.tree.map(lambda x: constant(x) if type(x) in (int, float) else x, state)
    state, data = _to_numpy((state, data))

    def call(*arguments: Any) -> Any:
        compiled = _compile(step, arguments)
        captured = [x.numpy() for x in compiled.captured]
        results = compiled.call([*jax.tree.leaves(arguments), *captured])
        if len(results) > compiled.structure.num_leaves:
            raise PodsimError(
                f"{step.__name__} assigns to a tf.Variable, and a job keeps only its state. Pass "
                "the weights in the state, and return the new ones."
            )
        return jax.tree.unflatten(compiled.structure, results)

    call.__name__ = step.__name__
    return call, state, data


def _to_numpy(tree: Any) -> Any:
    """With arrays for TensorFlow's tensors and variables, and JAX's like for a `TensorSpec`."""
    tf = importlib.import_module("tensorflow")

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, tf.TensorSpec):
            return leaf.numpy() if tf.is_tensor(leaf) else leaf
        if not leaf.shape.is_fully_defined():
            raise PodsimError(f"A TPU compiles for one shape, so give all of that of {leaf}.")
        return jax.ShapeDtypeStruct(tuple(leaf.shape), leaf.dtype.as_numpy_dtype)

    return jax.tree.map(convert, tree)


def _unflatten(structure: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _AsGiven) else x,
        jax.tree.unflatten(structure, leaves),
        is_leaf=lambda x: isinstance(x, _AsGiven),
    )


class _Compiled(NamedTuple):
    module: bytes  # StableHLO. It takes the arguments and then what the function has captured.
    captured: list[Any]
    structure: Any  # Of its own results. The variables that it assigns to follow those.

    def call(self, arguments: Sequence[Any]) -> list[Any]:
        return list(_call.bind(*arguments, module=self.module))


def _compile(function: Any, arguments: Sequence[Any]) -> _Compiled:
    tf = importlib.import_module("tensorflow")

    leaves, given = jax.tree.flatten(list(arguments))
    specs = [tf.TensorSpec(x.shape, tf.as_dtype(x.dtype)) for x in map(_typed, leaves)]
    returned: list[Any] = []

    untouched = tf.autograph.experimental.do_not_convert
    unflatten, flatten = untouched(_unflatten), untouched(_flatten)

    def flat(*leaves: Any) -> Any:
        """TensorFlow compiles only for flat specs. A call of `function` would hide its lines."""
        return flatten(function.python_function(*unflatten(given, leaves)), returned)

    jitted = tf.function(flat, jit_compile=True)
    concrete = jitted.get_concrete_function(*specs)
    try:
        hlo = jitted.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        raise PodsimError(
            f"TensorFlow could not compile {function.__name__} with XLA, which needs shapes that "
            f"do not depend on values, and has no strings. {error}"
        ) from None
    variables = {id(variable.handle): variable for variable in concrete.variables}
    captured = [variables.get(id(tensor), tensor) for tensor in concrete.captured_inputs]
    module = _with_users_lines(conversions.hlo_to_stablehlo(hlo), concrete.graph)
    return _Compiled(module, captured, returned[-1])


def _with_users_lines(module: bytes, graph: Any) -> bytes:
    """The HLO only names each op of the graph. A gradient's gets its forward op's line."""
    frames = {op.name: _users_frame(op.traceback) for op in graph.get_operations()}

    def locate(op: Any) -> Any:
        name = found[1] if (found := _OP_NAME.search(str(op.location))) else ""
        forward = name.removeprefix("gradient_tape/").rpartition("/")[0]
        if frame := frames.get(forward) or frames.get(name):
            line = ir.Location.name(frame.name, ir.Location.file(frame.filename, frame.lineno, 0))
            op.location = ir.Location.name(op.name.partition(".")[2], line)  # As JAX writes one.
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        parsed: Any = ir.Module.parse(module)
        parsed.operation.walk(_drop_copy)
        parsed.operation.walk(locate)
        return bytes(parsed.operation.get_asm(binary=True, enable_debug_info=True))


def _users_frame(stack: Any) -> Any:
    """The innermost that is in no installed package."""
    frames = (frame for frame in reversed(list(stack or ())) if frame.filename != __file__)
    return next((frame for frame in frames if "-packages" not in frame.filename), None)


def _flatten(tree: Any, structures: list[Any]) -> list[Any]:
    structures.append(jax.tree.structure(tree))
    return jax.tree.leaves(tree)


def _main(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def _result_types(*arguments: Any, module: bytes) -> list[Any]:
    with mlir.make_ir_context():
        kind = _main(ir.Module.parse(module)).type
        if [tuple(x.shape) for x in kind.inputs] != [x.shape for x in arguments]:
            raise PodsimError(
                "TensorFlow has made a constant of a tensor that the function uses, as it does of "
                "one that gives a shape. Make that a Python number."
            )
        dtypes = {mlir.dtype_to_ir_type(np.dtype(x)): x for x in _ELEMENT_TYPES}
        return [
            jax.core.ShapedArray(x.shape, jax.dtypes.canonicalize_dtype(dtypes[x.element_type]))
            for x in kind.results
        ]


def _lower(context: Any, *arguments: Any, module: bytes) -> list[Any]:
    """It may compute in 64 bits where JAX, outside it, has 32."""
    parsed: Any = ir.Module.parse(module)
    kind, outer = _main(parsed).type, context.module_context
    name = mlir.merge_mlir_modules(outer.module, "tensorflow", parsed, outer.symbol_table)
    given = [stablehlo.convert(*pair) for pair in zip(kind.inputs, arguments, strict=True)]
    results = func.CallOp(kind.results, ir.FlatSymbolRefAttr.get(name), given).results
    return [
        stablehlo.convert(ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)), result)
        for x, result in zip(context.avals_out, results, strict=True)
    ]


def _drop_copy(op: Any) -> Any:
    """Of a variable that is updated. A portable module can hold none."""
    if op.name == "mhlo.copy":
        op.results[0].replace_all_uses_with(op.operands[0])
        op.erase()
    return ir.WalkResult.ADVANCE


_ELEMENT_TYPES = (
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)

_call = core.Primitive("tensorflow")
_call.multiple_results = True
_call.def_abstract_eval(_result_types)
mlir.register_lowering(_call, _lower)
