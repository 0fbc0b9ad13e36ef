"""Writes a loop in LLVM's IR, one element at a time. LLVM makes vectors of it.

The function takes one tuple of NumPy's own array objects, since ctypes is slow at each argument: a
table, the inputs and the outputs. The table has a 1, and then each loop's count and every array's
stride. It returns whether it met a NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from chip_worker.native.recipes import Variant

# Where an array object has the address of its elements. `PyArray_DATA` compiles to the same.
DATA_OFFSET = object.__basicsize__
ITEMS_OFFSET = tuple.__basicsize__  # Likewise for `PyTuple_GET_ITEM`.

_BYTE, _HALF, _WORD, _LONG = map(ir.IntType, (8, 16, 32, 64))
_FLOAT, _POINTER = ir.FloatType(), ir.PointerType()
_INFINITY = 0x7F800000
_STORED = {"bool": _BYTE, "bfloat16": _HALF, "float32": _FLOAT, "int32": _WORD, "uint32": _WORD}


class _Builder(ir.IRBuilder):  # type: ignore[misc]
    """LLVM does not know that subnormals may count as zeros. So it must not see that the table's 1
    is a 1, or it would drop a flush, and turn a select into a maximum, which does flush.
    """

    def begin(self, table: Any) -> None:
        self.table = table
        self.one = self.sitofp(self.entry(0), _FLOAT)
        self.false = self.icmp_signed("==", self.entry(0), _LONG(0))
        self.largest = self.variable(_WORD(0))

    def variable(self, initial: Any) -> Any:
        with self.goto_entry_block():
            place = self.alloca(initial.type)
        self.store(initial, place)
        return place

    def offset(self, address: Any, size: Any) -> Any:
        return self.gep(address, [size], source_etype=_BYTE)

    def entry(self, at: int) -> Any:
        return self.load(self.offset(self.table, _LONG(8 * at)), typ=_LONG)

    def watch(self, x: Any) -> None:
        """A NaN has the largest bits. LLVM makes vectors of a maximum, but not of flags."""
        size, earlier = self.and_(self.bits(x), _WORD(0x7FFFFFFF)), self.load(self.largest)
        self.store(self.select(self.icmp_unsigned(">", size, earlier), size, earlier), self.largest)

    def bits(self, x: Any) -> Any:
        return self.bitcast(x, _WORD)

    def intrinsic(self, name: str, x: Any) -> Any:
        return self.call(self.module.declare_intrinsic(f"llvm.{name}", [_FLOAT]), [x])


def _flush(b: _Builder, x: Any) -> Any:
    return b.fmul(x, b.one)


def _round(b: _Builder, x: Any) -> Any:
    """To bf16: just under half a step is added, and the rest of it if the last bit kept is odd."""
    b.watch(x)
    odd = b.and_(b.lshr(b.bits(x), _WORD(16)), _WORD(1))
    total = b.add(b.add(b.bits(x), _WORD(0x7FFF)), odd)
    return b.bitcast(b.and_(total, _WORD(-0x10000)), _FLOAT)


def _extremum(order: str, signs: str, b: _Builder, x: Any, y: Any) -> Any:
    """Zeros tie, and then their bits decide the sign."""
    b.watch(x)
    b.watch(y)
    x, y = _flush(b, x), _flush(b, y)
    tied = b.bitcast(getattr(b, signs)(b.bits(x), b.bits(y)), _FLOAT)
    return b.select(b.fcmp_ordered("==", x, y), tied, b.select(b.fcmp_ordered(order, x, y), x, y))


def _compare(method: str, order: str, b: _Builder, x: Any, y: Any) -> Any:
    is_unordered = (method, order) == ("fcmp_ordered", "!=")
    return getattr(b, "fcmp_unordered" if is_unordered else method)(order, x, y)


_ORDERS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_COMPARING = {"f": "fcmp_ordered", "i": "icmp_signed", "ub": "icmp_unsigned"}

# By an instruction's name, and the kinds of operand that the rule is for.
_RULES: dict[tuple[str, str], Callable[..., Any]] = {
    ("abs", "f"): lambda b, x: _flush(b, b.intrinsic("fabs", x)),
    ("add", "f"): _Builder.fadd,
    ("add", "iu"): _Builder.add,
    ("and", "biu"): _Builder.and_,
    ("divide", "f"): _Builder.fdiv,
    ("flush", "f"): _flush,
    ("maximum", "f"): functools.partial(_extremum, ">", "and_"),
    ("minimum", "f"): functools.partial(_extremum, "<", "or_"),
    ("multiply", "f"): _Builder.fmul,
    ("multiply", "iu"): _Builder.mul,
    ("negate", "f"): lambda b, x: _flush(b, b.fneg(x)),
    ("not", "biu"): _Builder.not_,
    ("or", "biu"): _Builder.or_,
    ("round", "f"): _round,
    ("rsqrt", "f"): lambda b, x: b.fdiv(b.one, b.intrinsic("sqrt", x)),
    ("select", "biuf"): lambda b, chosen, x, y: b.select(b.xor(chosen, b.false), x, y),
    ("sqrt", "f"): lambda b, x: b.intrinsic("sqrt", x),
    ("subtract", "f"): _Builder.fsub,
    ("subtract", "iu"): _Builder.sub,
    ("to_float", "bu"): lambda b, x: b.uitofp(x, _FLOAT),
    ("to_float", "i"): lambda b, x: b.sitofp(x, _FLOAT),
    ("xor", "biu"): _Builder.xor,
    **{
        (name, kinds): functools.partial(_compare, method, order)
        for name, order in _ORDERS.items()
        for kinds, method in _COMPARING.items()
    },
}
RULES = {(name, kind): rule for (name, kinds), rule in _RULES.items() for kind in kinds}


def _load(b: _Builder, address: Any, dtype: str) -> Any:
    x = b.load(address, typ=_STORED[dtype], align=1)
    if dtype == "bfloat16":
        return b.bitcast(b.shl(b.zext(x, _WORD), _WORD(16)), _FLOAT)
    return b.icmp_unsigned("!=", x, _BYTE(0)) if dtype == "bool" else x


def _store(b: _Builder, x: Any, address: Any, dtype: str) -> None:
    """A bf16 has been rounded."""
    if dtype == "float32":
        b.watch(x)
    elif dtype == "bfloat16":
        x = b.trunc(b.lshr(b.bits(x), _WORD(16)), _HALF)
    elif dtype == "bool":
        x = b.zext(x, _BYTE)
    b.store(x, address, align=1)


def _element(b: _Builder, variant: Variant, addresses: Sequence[Any]) -> None:
    recipe = variant.recipe
    places = [(at, dtype) for at, (dtype, _) in zip(addresses, variant.arrays, strict=True)]
    values = [_load(b, *place) for place in places[: recipe.inputs]]
    for name, operands, kind in recipe.instructions:
        values.append(RULES[name, kind](b, *(values[at] for at in operands)))
    for at, place in zip(recipe.outputs, places[recipe.inputs :], strict=True):
        _store(b, values[at], *place)


def _loops(b: _Builder, variant: Variant, level: int, addresses: Sequence[Any]) -> None:
    if level == variant.depth:
        _element(b, variant, addresses)
        return
    first = 1 + level * (1 + len(addresses))
    count, *strides = (b.entry(first + at) for at in range(1 + len(addresses)))
    for at, (dtype, spacing) in enumerate(variant.arrays):
        if level == variant.depth - 1 and spacing != "strided":
            width = getattr(_STORED[dtype], "width", 32) // 8
            strides[at] = _LONG(width if spacing == "dense" else 0)
    counter, body, after = b.variable(_LONG(0)), b.append_basic_block(), b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    index = b.load(counter)
    pairs = zip(addresses, strides, strict=True)
    _loops(b, variant, level + 1, [b.offset(start, b.mul(index, step)) for start, step in pairs])
    b.store(following := b.add(index, _LONG(1)), counter)
    b.cbranch(b.icmp_unsigned("<", following, count), body, after)
    b.position_at_end(after)


def module(variant: Variant, name: str) -> str:
    whole = ir.Module()
    signature = ir.FunctionType(_WORD, [_POINTER] * (1 + len(variant.arrays)))
    nest = ir.Function(whole, signature, "nest")
    nest.linkage = "internal"
    for address in nest.args:
        address.add_attribute("noalias")
    b = _Builder(nest.append_basic_block())
    b.begin(nest.args[0])
    _loops(b, variant, 0, nest.args[1:])
    b.ret(b.zext(b.icmp_unsigned(">", b.load(b.largest), _WORD(_INFINITY)), _WORD))

    entry = ir.Function(whole, ir.FunctionType(_WORD, [_POINTER]), name)
    b = _Builder(entry.append_basic_block())
    places = (ITEMS_OFFSET + at * tuple.__itemsize__ for at in range(len(nest.args)))
    arrays = [b.load(b.offset(entry.args[0], _LONG(place)), typ=_POINTER) for place in places]
    addresses = [b.load(b.offset(x, _LONG(DATA_OFFSET)), typ=_POINTER) for x in arrays]
    b.ret(b.call(nest, addresses))
    return str(whole)
