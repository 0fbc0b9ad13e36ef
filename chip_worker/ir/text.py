"""Programs as text, for people and for tests. `parse` reads what `to_text` writes.

    (%0: bfloat16[8,128] borrowed, %1: float32[]) {
      %2: float32[8,128]{0,1}@vmem = convert(%0) # train.py:7
      return %2
    }

A type has a layout, from minor to major, and a memory space only where they are not the default.
Attributes follow an op's operands, as JSON or as an array: `groups=int64[1,2][0, 1]`. Its regions
follow on the next lines.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from chip_worker.ir import dtypes, layouts
from chip_worker.ir.program import PALLAS_CALL, Block, Op, Space, Value

_TYPE = re.compile(r"(\w+)\[([\d,]*)\](?:\{([\d,]*)\})?(?:@(\w+))?")
_DEFINITION = re.compile(rf"(%\w+): ({_TYPE.pattern})( borrowed)?")
_OPENING = re.compile(r"\((.*)\) \{")
_CALL = re.compile(r"(.*?) ?= (\w+)\(([^)]*)\)(.*)")
_ATTRIBUTE = re.compile(r" (\w+)=(\w+\[[\d,]*\])?")


def to_text(main: Block, most_elements: int | None = None) -> str:
    """Arrays of more than `most_elements` are left out, and then the text does not parse."""
    numbers: dict[Value, int] = defaultdict(itertools.count().__next__)

    def names(values: Iterable[Value]) -> str:
        return ", ".join(f"%{numbers[value]}" for value in values)

    def definition(value: Value) -> str:
        return f"%{numbers[value]}: {_type_text(value)}"

    def lines(block: Block, indent: str) -> Iterator[str]:
        parameters = list(map(definition, block.parameters))
        for at in block.borrowed:
            parameters[at] += " borrowed"
        yield f"{indent}({', '.join(parameters)}) {{"
        for op in block.ops:
            words = [f"{', '.join(map(definition, op.results))} = {op.name}({names(op.operands)})"]
            for name in sorted(op.attributes):
                words.append(f"{name}={_attribute_text(op[name], most_elements)}")
            if op.source:
                words.append(f"# {op.source}")
            yield f"{indent}  {' '.join(words)}"
            for region in op.regions:
                yield from lines(region, indent + "    ")
        yield f"{indent}  return {names(block.results)}".rstrip()
        yield f"{indent}}}"

    return "\n".join(lines(main, ""))


def _type_text(value: Value) -> str:
    text = str(value)
    if value.layout != layouts.default_layout(value.dtype, value.shape):
        text += f"{{{','.join(map(str, value.layout))}}}"
    if value.space is not Space.HBM:
        text += f"@{value.space.value}"
    return text


def _attribute_text(attribute: Any, most_elements: int | None) -> str:
    if isinstance(attribute, str | tuple):
        return json.dumps(attribute, default=int)
    if not isinstance(attribute, np.ndarray):
        return str(int(attribute))
    kind = Value(attribute.dtype, attribute.shape)
    if most_elements is not None and attribute.size > most_elements:
        return f"{kind}[...]"
    elements = dtypes.widen(attribute).ravel()
    if elements.dtype.kind == "c":  # JSON has no complex numbers, so each is two reals.
        elements = elements.view(elements.real.dtype)
    return f"{kind}{json.dumps(elements.tolist())}"


def parse(text: str) -> Block:
    """Values may have any names. Raises ValueError, which names the line."""
    parser = _Parser(text)
    try:
        block = parser.block({})
        if parser.peek():
            parser.take()
            raise ValueError("the program has ended")
    except (KeyError, ValueError) as error:
        problem = f"{error} is not known" if isinstance(error, KeyError) else error
        raise ValueError(f"Line {parser.number} of the program: {problem}.") from None
    return block


class _Parser:
    def __init__(self, text: str) -> None:
        self.number = 0  # Of the line that was taken last.
        self._is_in_kernel = False  # There a region may read what is defined around it.
        numbered = enumerate(map(str.strip, text.split("\n")), start=1)
        self._lines = [(number, line) for number, line in numbered if line][::-1]

    def peek(self) -> str:
        return self._lines[-1][1] if self._lines else ""

    def take(self) -> str:
        if not self._lines:
            raise ValueError("a block is still open")
        self.number, line = self._lines.pop()
        return line

    def block(self, outside: Mapping[str, Value]) -> Block:
        values = dict(outside)
        header = self._match(_OPENING, "(parameters) {")[1]
        parameters = _define(header, values)
        borrowed = tuple(at for at, found in enumerate(_DEFINITION.findall(header)) if found[-1])
        ops = []
        while not self.peek().startswith("return"):
            ops.append(self._op(values))
        results = _look_up(self.take().removeprefix("return"), values)
        self._match(re.compile("}"), "}")
        return Block(parameters, tuple(ops), results, borrowed)

    def _op(self, values: dict[str, Value]) -> Op:
        defined, name, read, rest = self._match(_CALL, "results = name(operands)").groups()
        operands, results = _look_up(read, values), _define(defined, values)
        attributes, source = _read_attributes(rest)
        regions, was_in_kernel = [], self._is_in_kernel
        self._is_in_kernel |= name == PALLAS_CALL
        while _OPENING.fullmatch(self.peek()):
            regions.append(self.block(values if self._is_in_kernel else {}))
        self._is_in_kernel = was_in_kernel
        return Op(name, operands, results, attributes, tuple(regions), source)

    def _match(self, pattern: re.Pattern[str], form: str) -> re.Match[str]:
        found = pattern.fullmatch(self.take())
        if not found:
            raise ValueError(f"it is not of the form `{form}`")
        return found


def _define(text: str, values: dict[str, Value]) -> tuple[Value, ...]:
    if rest := _DEFINITION.sub("", text).strip(", "):
        raise ValueError(f"`{rest}` is not of the form `%name: dtype[shape]`")
    defined = []
    for name, kind, *_ in _DEFINITION.findall(text):
        if name in values:
            raise ValueError(f"{name} is defined twice")
        values[name] = _read_type(kind)
        defined.append(values[name])
    return tuple(defined)


def _look_up(text: str, values: dict[str, Value]) -> tuple[Value, ...]:
    return tuple(values[name] for name in text.replace(",", " ").split())


def _read_type(text: str) -> Value:
    ((dtype, *lists, space),) = _TYPE.findall(text)
    shape, layout = (tuple(json.loads(f"[{each}]")) for each in lists)
    return Value(dtypes.BY_NAME[dtype].dtype, shape, layout, Space(space or "hbm"))


def _read_attributes(text: str) -> tuple[dict[str, Any], str]:
    """Also returns the source, which follows them."""
    attributes = {}
    at = 0
    while found := _ATTRIBUTE.match(text, at):
        name, kind = found.groups()
        attribute, at = json.JSONDecoder().raw_decode(text, found.end())
        if kind:
            attribute = _read_array(attribute, _read_type(kind))
        attributes[name] = tuple(attribute) if isinstance(attribute, list) else attribute
    if text[at:] and not text.startswith(" # ", at):
        raise ValueError(f"`{text[at:].strip()}` is not of the form `name=value`")
    return attributes, text[at:].removeprefix(" # ")


def _read_array(elements: list[Any], kind: Value) -> dtypes.Array:
    if kind.dtype.kind == "c":
        return np.array(elements, np.finfo(kind.dtype).dtype).view(kind.dtype).reshape(kind.shape)
    wide = np.array(elements, dtypes.compute_dtype(kind.dtype))
    return dtypes.narrow(wide, kind.dtype).reshape(kind.shape)
