"""The checkpoint format, which the controller writes and clients read. See docs/jobs.md."""

import contextlib
import dataclasses
import io
import json
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes  # noqa: F401  It teaches NumPy the names of the narrow types.
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

VERSION = 1

_LONGEST_HEADER = 100_000_000  # That safetensors allows.

# Other types are stored as their bytes, along one more dimension.
_NATIVE = {
    *("bool", "bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}


class CheckpointError(Exception):
    """The message says what is wrong with the file, to follow its name."""


class NewerFormat(CheckpointError):
    """A later release wrote it, so it may well be whole."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    arrays: dict[str, NDArray[Any]]  # By pytree path.
    key_implementations: dict[str, str]  # Of the arrays that hold PRNG keys.


def save(checkpoint: Checkpoint, file: Path) -> None:
    """Raises OSError if the file cannot be written."""
    metadata = {
        "podsim_format_version": str(VERSION),
        "step": str(checkpoint.step),
        "dtypes": json.dumps({path: x.dtype.name for path, x in checkpoint.arrays.items()}),
        "key_implementations": json.dumps(checkpoint.key_implementations),
        "crc32": _checksum(checkpoint),
    }
    stored = {
        path: np.asarray(x, order="C")  # The library reads its memory as it lies.
        if x.dtype.name in _NATIVE
        else _bytes(x).reshape(*x.shape, x.itemsize)
        for path, x in checkpoint.arrays.items()
    }
    try:
        safetensors.numpy.save_file(stored, file, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


def load(content: bytes) -> Checkpoint:
    require_known_format(io.BytesIO(content))
    try:
        stored = dict(safetensors.deserialize(content))
        metadata = _metadata(io.BytesIO(content))
        if "podsim_format_version" not in metadata:
            raise CheckpointError("is not one that podsim wrote")
        if int(metadata["podsim_format_version"]) < 1:
            raise CheckpointError("is damaged: it names no format")
        arrays = {}
        for path, dtype in json.loads(metadata["dtypes"]).items():
            shape = stored[path]["shape"][: None if dtype in _NATIVE else -1]
            arrays[path] = np.frombuffer(stored[path]["data"], np.uint8).view(dtype).reshape(shape)
        keys = json.loads(metadata["key_implementations"])
        checkpoint = Checkpoint(int(metadata["step"]), arrays, keys)
        if _checksum(checkpoint) != metadata["crc32"]:
            raise CheckpointError("is damaged: its checksum does not match")
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"is damaged: {error}") from None
    return checkpoint


def require_known_format(file: BinaryIO) -> None:
    """Reads only the header, since a newer file's arrays may be of types that are unknown here."""
    with contextlib.suppress(struct.error, AttributeError, KeyError, TypeError, ValueError):
        if (version := int(_metadata(file)["podsim_format_version"])) > VERSION:
            raise NewerFormat(
                f"has format {version}, and this podsim reads up to {VERSION}. Upgrade podsim"
            )


def _metadata(file: BinaryIO) -> Any:
    (size,) = struct.unpack("<Q", file.read(8))
    return json.loads(file.read(min(size, _LONGEST_HEADER))).get("__metadata__", {})


def _checksum(checkpoint: Checkpoint) -> str:
    types = [(path, x.dtype.name, x.shape) for path, x in checkpoint.arrays.items()]
    total = zlib.crc32(
        json.dumps([checkpoint.step, types, checkpoint.key_implementations]).encode()
    )
    for array in checkpoint.arrays.values():
        total = zlib.crc32(_bytes(array).data, total)
    return f"{total:08x}"


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
