"""Random programs whose results are exact, however they are split and their sums are ordered.

A program is a chain of steps. Each takes the last one's result and fresh arrays of its own, all of
small whole numbers in a random type and under a random sharding, which need not be even.
"""

import dataclasses
import math
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from helpers import make_mesh, run_on

MESHES = [(2,), (3,), (4,), (8,), (2, 2), (2, 3), (3, 2), (2, 4), (4, 2), (2, 2, 2)]
SIDES = [1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16]

# Sums of small whole numbers are exact in these, or wrap alike in any order.
SUMMED = ["float32", "float32", "int32", "uint32", "int16", "int8", "uint8"]
ORDERED = [*SUMMED, "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
MOVED = [*ORDERED, "bool", "int4", "uint4", "complex64", "float8_e4m3fnuz", "float4_e2m1fn"]

_MOST_ELEMENTS = 2048


class Draw(random.Random):
    def array(self, shape, dtype, low=0, high=4):
        numbers = np.random.default_rng(self.getrandbits(32)).integers(low, high + 1, shape)
        return np.asarray(numbers).astype(jnp.dtype(dtype))

    def shape(self, rank):
        return tuple(self.choices(SIDES, k=rank))

    def axes(self, shape, least=1):
        return sorted(self.sample(range(len(shape)), self.randint(least, len(shape))))

    def start(self, side):
        """Often outside the axis, and sometimes far outside."""
        return self.choice([self.randint(-2, side + 2)] * 6 + [side + 70, -side - 70])

    def spec(self, shape, mesh, is_even=False):
        splits = [[] for _ in shape]
        for name in self.sample(list(mesh), len(mesh)):
            if shape and self.random() < 0.75:
                at = self.randrange(len(shape))
                parts = math.prod(mesh[each] for each in [*splits[at], name])
                if not is_even or shape[at] % parts == 0:
                    splits[at].append(name)
        return jax.P(*(tuple(names) or None for names in splits))


@dataclasses.dataclass
class Case:
    """`function` takes an array of `dtype`, and then `others`."""

    function: Callable
    dtype: str
    others: tuple = ()
    detail: object = ""
    is_differentiable: bool = True  # With whole numbers for a gradient.

    def __str__(self):
        return f"{self.function.__qualname__.partition('.')[0]} {self.detail}"


def _with_side(shape, axis, side):
    return (*shape[:axis], side, *shape[axis + 1 :])


def elementwise(draw, shape):
    dtype, name = draw.choice(ORDERED), draw.choice(["add", "subtract", "maximum", "minimum"])
    other = draw.array([draw.choice([1, side, side]) for side in shape], dtype)
    return Case(
        lambda x, y: getattr(jnp, name)(x, y), dtype, (other,), name, name in ("add", "subtract")
    )


def rearrange(draw, shape):
    axis, order = draw.randrange(len(shape)), draw.sample(range(len(shape)), len(shape))
    amount, stride = draw.randrange(shape[axis]), draw.randint(1, 3)
    edges = [(draw.randint(1 - side, 3), draw.randint(0, 3), draw.randint(0, 1)) for side in shape]
    functions = {
        "transpose": lambda x: x.transpose(order),
        "reshape": lambda x: x.reshape([shape[at] for at in order]),
        "flatten": lambda x: x.reshape(-1, shape[axis]),
        "reverse": lambda x: jnp.flip(x, axis),
        "roll": lambda x: jnp.roll(x, amount, axis),
        "slice": lambda x: lax.slice_in_dim(x, amount, None, stride, axis),
        "concatenate": lambda x: jnp.concatenate([x, jnp.flip(x)], axis),
        "pad": lambda x: lax.pad(x, np.ones((), x.dtype), edges),
    }
    name = draw.choice(list(functions))
    return Case(functions[name], draw.choice(MOVED), (), (name, axis, order, amount, stride, edges))


def reduction(draw, shape):
    axes = draw.axes(shape)
    functions = {
        "sum": lambda x: x.sum(axes, x.dtype),
        "max": lambda x: x.max(axes),
        "min": lambda x: x.min(axes),
        "argmax": lambda x: x.argmax(axes[0]),
        "cumsum": lambda x: lax.cumsum(x, axes[0], reverse=len(axes) > 1),
        "cummax": lambda x: lax.cummax(x, axes[0], reverse=len(axes) > 1),
        "sort": lambda x: jnp.sort(x, axes[0]),
        "argsort": lambda x: jnp.argsort(x, axes[0]),
        "top_k": lambda x: lax.top_k(x, -(-shape[-1] // 3))[1],
    }
    name = draw.choice(list(functions))
    is_sum = name.endswith("sum")
    dtype = draw.choice(SUMMED if is_sum else ORDERED)
    return Case(functions[name], dtype, (), (name, axes), is_sum)


def window(draw, shape):
    sizes = [draw.randint(1, min(side, 4)) for side in shape]
    strides = [draw.randint(1, 2) for _ in shape]
    padding = [(draw.randrange(size), draw.randrange(size)) for size in sizes]
    initial, combine = draw.choice([(0.0, lax.add), (-np.inf, lax.max)])

    def slide(x):
        return lax.reduce_window(x, initial, combine, sizes, strides, padding)

    return Case(slide, "float32", (), (initial, sizes, strides, padding))


def matmul(draw, shape):
    dtype = draw.choice(["float32", "bfloat16", "int8", "int32", "float8_e4m3fn"])
    axes = draw.sample(draw.axes(shape), 1) if draw.random() < 0.5 else draw.axes(shape)
    count = draw.randrange(len(axes))
    other = draw.array([*(shape[axis] for axis in axes), draw.choice(SIDES)], dtype)
    numbers = (axes[count:], range(count, len(axes))), (axes[:count], range(count))
    wide = "int32" if "int" in dtype else "float32"
    return Case(
        lambda x, y: lax.dot_general(x, y, numbers, preferred_element_type=wide),
        dtype,
        (other,),
        numbers,
    )


def _indices(draw, shape, is_unique=False):
    """Arrays that index some of the axes, and the function that makes an index of them."""
    axes = draw.axes(shape)[: draw.randint(1, 2)]
    batch = draw.shape(draw.randint(1, 2))
    arrays = [draw.array(batch, "int32", -1, shape[axis]) for axis in axes]
    if is_unique:
        count = math.prod(batch)
        rows = draw.sample(range(max(count, shape[axes[0]] + 1)), count)
        arrays[0] = np.array(rows, np.int32).reshape(batch)
    spans = [draw.choice([slice(None)] * 3 + [slice(draw.randrange(side), None)]) for side in shape]

    def index(arrays):
        chosen = dict(zip(axes, arrays, strict=True))
        return tuple(chosen.get(axis, span) for axis, span in enumerate(spans))

    return arrays, index


def gather(draw, shape):
    (arrays, index), mode = _indices(draw, shape), draw.choice(["clip", "fill"])

    def pick(x, *arrays):
        return x.at[index(arrays)].get(mode=mode, fill_value=1)

    return Case(pick, draw.choice(MOVED), tuple(arrays), (mode, index("ij"[: len(arrays)])))


def scatter(draw, shape):
    name = draw.choice(["add", "add", "subtract", "multiply", "max", "min", "set", "apply"])
    arrays, index = _indices(draw, shape, is_unique=name == "set")
    types = {"set": MOVED, "max": ORDERED, "min": ORDERED, "multiply": ["int32", "int8"]}
    dtype = draw.choice(types.get(name, SUMMED))
    picked = np.empty(shape)[index([np.zeros_like(each) for each in arrays])]

    def put(x, updates, *arrays):
        change = (lambda old: old + 1) if name == "apply" else updates
        return getattr(x.at[index(arrays)], name)(change, mode="drop")

    others = (draw.array(picked.shape, dtype), *arrays)
    return Case(put, dtype, others, (name, index("ij"[: len(arrays)])), name in ("add", "set"))


def along_axis(draw, shape):
    """A gather or scatter with batching dimensions."""
    axis, name = draw.randrange(len(shape)), draw.choice(["take", "add", "max"])
    dtype, sides = draw.choice(SUMMED), _with_side(shape, axis, draw.choice(SIDES))

    def row(x, indices, updates):
        if name == "take":
            return x.at[indices].get(mode="clip")
        return getattr(x.at[indices], name)(updates, mode="drop")

    def rows(*arrays):
        function = row
        for _ in shape[1:]:
            function = jax.vmap(function)
        return function(*(jnp.moveaxis(x, axis, -1) for x in arrays))

    others = draw.array(sides, "int32", -1, shape[axis]), draw.array(sides, dtype)
    return Case(rows, dtype, others, (name, axis), name != "max")


def dynamic_window(draw, shape):
    sizes = [draw.choice([1, side, side, draw.randint(1, side)]) for side in shape]
    starts = [draw.start(side) for side in shape]
    is_constant = [draw.random() < 0.4 for _ in shape]
    dtype, is_update = draw.choice(MOVED), draw.random() < 0.7

    def move(x, piece, given):
        corner = [jnp.int32(x) if is_constant[at] else given[at] for at, x in enumerate(starts)]
        if is_update:
            return lax.dynamic_update_slice(x, piece, corner, allow_negative_indices=False)
        return lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)

    others = draw.array(sizes, dtype), np.array(starts, np.int32)
    return Case(move, dtype, others, (is_update, sizes, starts, is_constant))


def convolution(draw, shape):
    batch, features, length = (*shape, 1, 1)[:3]
    kind = draw.choice(["feature_group_count"] * 3 + ["batch_group_count"])
    side = features if kind == "feature_group_count" else batch
    groups = draw.choice([count for count in range(1, side + 1) if side % count == 0])
    depth = features // groups if kind == "feature_group_count" else features
    width = draw.randint(1, 3)
    kernel = draw.array((groups * draw.randint(1, 4), depth, width), "float32")
    options = {
        kind: groups,
        "window_strides": (draw.randint(1, 2),),
        "padding": [draw.choice([((width - 1) // 2, width // 2), draw.choices(range(4), k=2)])],
        draw.choice(["lhs_dilation", "rhs_dilation"]): (draw.randint(1, 2),),
    }
    ((low, high),), reach = options["padding"], (width - 1) * options.get("rhs_dilation", (1,))[0]
    if low > reach and low + high - 2 * reach in (0, 1):
        # Its gradient may pad by (-n, n), which one CPU device gets wrong in JAX 0.10.2.
        options["padding"] = [(low, high + 2)]

    def convolve(x, kernel):
        return lax.conv_general_dilated(x.reshape(batch, features, length), kernel, **options)

    return Case(convolve, "float32", (kernel,), options)


def partial_sums(draw, shape):
    """Sums that are only added together, which the compiler may send as one."""
    axes, dtype = draw.axes(shape), draw.choice(SUMMED)
    return Case(lambda x, y: x.sum(axes) + y.sum(axes), dtype, (draw.array(shape, dtype),), axes)


def scan(draw, shape):
    dtype, is_reversed = draw.choice(SUMMED), draw.random() < 0.5

    def stack(x, first):
        def body(total, row):
            return total + row, total - row.sum(dtype=row.dtype)

        return lax.scan(body, first, x, reverse=is_reversed)[1]

    return Case(stack, dtype, (draw.array(shape[1:], dtype),), is_reversed)


def loop(draw, shape):
    """It writes a row in each iteration, and may run past the last."""
    axis, dtype, count = draw.randrange(len(shape)), draw.choice(SUMMED), draw.randint(0, 6)
    step, is_constant = draw.randint(1, 3), draw.random() < 0.5

    def fill(x, row, given):
        def body(at, x):
            return lax.dynamic_update_slice_in_dim(
                x, row * jnp.asarray(at).astype(x.dtype), at * step, axis
            )

        return lax.fori_loop(0, count if is_constant else given, body, x)

    others = draw.array(_with_side(shape, axis, 1), dtype), np.int32(count)
    return Case(fill, dtype, others, (axis, count, step, is_constant), is_constant)


def branch(draw, shape):
    inner = draw.choice([gather, scatter, dynamic_window, reduction, matmul])(draw, shape)

    def choose(x, *others):
        def flipped(x, *others):
            return inner.function(jnp.flip(x), *others)

        return lax.cond(_whole(x).sum() % 2 == 0, inner.function, flipped, x, *others)

    return dataclasses.replace(inner, function=choose, detail=inner)


def gradient(draw, shape, forward=None):
    inner = draw.choice(forward or _FORWARD)(draw, shape)
    if not inner.is_differentiable or "int" in inner.dtype:
        return gradient(draw, shape, forward)
    others = [x.real.astype("f4") if x.dtype == inner.dtype else x for x in inner.others]
    result = jax.eval_shape(inner.function, np.empty(shape, "f4"), *others)
    chosen = draw.choice([0, *(at + 1 for at, x in enumerate(others) if x.dtype == "f4")])

    def backward(x, cotangent, *others):
        return jax.vjp(inner.function, x, *others)[1](cotangent)[chosen]

    arrays = (draw.array(result.shape, "float32"), *others)
    return Case(backward, "float32", arrays, f"{chosen} of {inner}")


_FORWARD = [
    *(elementwise, rearrange, rearrange, reduction, reduction, window, matmul, partial_sums),
    *(gather, scatter, scatter, along_axis, dynamic_window, convolution, convolution),
    *(scan, loop, branch),
]
KINDS = _FORWARD + [gradient] * 6


def _whole(x):
    return (x.real if x.dtype == jnp.complex64 else x).astype(jnp.int32)


@dataclasses.dataclass
class Step:
    case: Case
    shape: tuple
    specs: list  # For each operand and then the result. None leaves it to the compiler.

    def __call__(self, x, others, constrain):
        x = (_whole(x) % 5).ravel()[: math.prod(self.shape)].reshape(self.shape)
        operands = map(constrain, (x.astype(self.case.dtype), *others), self.specs)
        return constrain(self.case.function(*operands), self.specs[-1])

    def __str__(self):
        case = self.case
        types = [f"{case.dtype}{self.shape}", *(f"{x.dtype}{x.shape}" for x in case.others)]
        return f"{case} of {types} split as {self.specs}"


class Program:
    def __init__(self, seed, length=4, kinds=KINDS):
        draw = self._draw = Draw(seed)
        self.mesh = dict(zip("abc", draw.choice(MESHES), strict=False))
        self.first = x = draw.array(draw.shape(draw.randint(1, 3)), "int32")
        self.steps = []
        while len(self.steps) < length:
            shape = x.shape if 1 <= x.ndim <= 3 else (*x.shape[:2], math.prod(x.shape[2:]))
            case = draw.choice(kinds)(draw, shape)
            operands = [jax.ShapeDtypeStruct(shape, case.dtype), *case.others]
            result = jax.eval_shape(case.function, *operands)
            if 0 < result.size <= _MOST_ELEMENTS:
                is_even, share = draw.random() < 0.4, draw.choice([0.3, 0.7, 1])
                specs = [draw.spec(each.shape, self.mesh, is_even) for each in (*operands, result)]
                specs = [spec if draw.random() < share else None for spec in specs]
                self.steps.append(Step(case, shape, specs))
                x = result

    def _run(self, x, others, constrain=lambda x, spec: x):
        results = []
        for step, arrays in zip(self.steps, others, strict=True):
            results.append(x := step(x, arrays, constrain))
        return results

    def first_difference(self, platform="tpu"):
        """The first step whose result on a mesh is not that of one CPU device, or None."""
        mesh = make_mesh(platform, **self.mesh)

        def constrain(x, spec):
            if spec is None:
                return x
            return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))

        def place(x):
            spec = self._draw.spec(x.shape, self.mesh, is_even=True)
            return jax.device_put(x, jax.NamedSharding(mesh, spec))

        arguments = self.first, [step.case.others for step in self.steps]
        sharded = jax.jit(lambda *arguments: self._run(*arguments, constrain))
        results = jax.device_get(sharded(*jax.tree.map(place, arguments)))
        expected = run_on("cpu", self._run, *arguments)
        for step, ours, theirs in zip(self.steps, results, expected, strict=True):
            if ours.dtype != theirs.dtype or not np.array_equal(ours, theirs):
                return f"on the mesh {self.mesh}, {step}"
        return None
