"""Reads dataclasses from JSON that another release may have written.

A field that this release lacks is ignored. One that the JSON lacks takes its default, or else the
empty value of its type: 0, "", [] or None.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

Record = TypeVar("Record")

_MOST = 1e40


def read(kind: type[Record], stored: Mapping[str, Any]) -> Record:
    values = {}
    for name, (hint, has_default) in _fields(typing.cast(type, kind)).items():
        if name in stored:
            values[name] = _convert(hint, stored[name])
        elif not has_default:
            values[name] = _empty(hint)
    return kind(**values)


def check(hint: Any, value: Any, path: str = "it") -> None:
    """Raises ValueError unless what a user gave has the types that `read` takes for granted."""
    if isinstance(hint, types.UnionType):
        return None if value is None else check(typing.get_args(hint)[0], value, path)
    is_record = isinstance(hint, type) and dataclasses.is_dataclass(hint)
    wanted = dict if is_record else typing.get_origin(hint) or hint
    if wanted in (int, float):
        if not (isinstance(value, int | float) and 0 <= value < _MOST):
            raise ValueError(f"{path} is not a number from 0 to {_MOST:g}")
    elif not isinstance(value, wanted):
        raise ValueError(f"{path} is not a {wanted.__name__}")
    for name, (inner, _) in _fields(hint).items() if is_record else ():
        if name in value:
            check(inner, value[name], name if path == "it" else f"{path}.{name}")
    for at, each in enumerate(value if wanted is list else ()):
        check(typing.get_args(hint)[0], each, f"{path}[{at}]")
    return None


@functools.cache
def _fields(kind: type) -> dict[str, tuple[Any, bool]]:
    hints, missing = typing.get_type_hints(kind), dataclasses.MISSING
    return {
        x.name: (hints[x.name], x.default is not missing or x.default_factory is not missing)
        for x in dataclasses.fields(kind)
    }


def _convert(hint: Any, value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    if isinstance(hint, types.UnionType):  # X | None.
        return _convert(typing.get_args(hint)[0], value)
    if typing.get_origin(hint) is list:
        (item,) = typing.get_args(hint)
        return [_convert(item, each) for each in value]
    if isinstance(value, dict) and isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return read(hint, value)
    return value


def _empty(hint: Any) -> Any:
    if isinstance(hint, types.UnionType):
        return None
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return read(hint, {})
    return hint()
