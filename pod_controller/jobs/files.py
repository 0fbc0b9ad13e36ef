"""A job's folder: its last two checkpoints, and its inputs or, once it has ended, its trace."""

import asyncio
import contextlib
import os
import shutil
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

import numpy as np

from chip_worker import dtypes, encoding
from chip_worker.dtypes import Array
from chip_worker.errors import Code, PodError
from chip_worker.hardware import format_bytes
from pod_proto import checkpoints
from pod_proto.checkpoints import Checkpoint
from pod_proto.job_pb2 import JobSpec

_KEPT_CHECKPOINTS = 2
_UNFINISHED = ".unfinished-"  # What a folder's name starts with until all of it is on disk.


def sweep(state_folder: Path) -> None:
    """Removes what a controller was writing when it was killed."""
    for pattern in (f"jobs/{_UNFINISHED}*", f"jobs/*/{_UNFINISHED}*"):
        for folder in list(state_folder.glob(pattern)):
            shutil.rmtree(folder, ignore_errors=True)


class JobFiles:
    def __init__(self, state_folder: Path, job: str) -> None:
        self.folder = state_folder / "jobs" / job
        self._inputs = self.folder / "inputs"

    async def receive(self, spec: JobSpec, module: bytes, pieces: AsyncIterator[bytes]) -> int:
        """Stores the program, the state and the data, and returns their CRC. Raises OSError."""
        size, checksum = _size(spec), zlib.crc32(module)
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        if size + len(module) > (free := shutil.disk_usage(self.folder.parent).free):
            needed = format_bytes(size + len(module))
            raise OSError(f"it takes {needed}, and the disk has {format_bytes(free)} free")
        with _drafting(self.folder) as draft:
            inputs = draft / self._inputs.name
            inputs.mkdir()
            (inputs / "program").write_bytes(module)
            with (inputs / "arrays").open("wb") as file:
                async for piece in pieces:
                    checksum = zlib.crc32(piece, checksum)
                    if file.write(piece) and file.tell() > size:
                        break
                if file.tell() != size:
                    message = f"The job's arrays have {size} bytes, but {file.tell()} were sent."
                    raise PodError(Code.INVALID_ARGUMENT, message)
            await asyncio.to_thread(_sync, *inputs.iterdir(), inputs, draft)
            draft.rename(self.folder)
        _sync(self.folder.parent, self.folder.parent.parent)
        return checksum

    def inputs(self, spec: JobSpec, checksum: int) -> tuple[bytes, list[Array], list[Array]]:
        """The program, and the initial state and the data as mapped arrays. Raises OSError."""
        module, file = (self._inputs / "program").read_bytes(), self._inputs / "arrays"
        content = np.memmap(file, np.uint8, "r") if file.stat().st_size else np.empty(0, np.uint8)
        if zlib.crc32(content.data, zlib.crc32(module)) != checksum:
            raise OSError(f"the checksum of {self._inputs} does not match")
        arrays = []
        for value in (encoding.decode_type(each.type) for each in (*spec.state, *spec.data)):
            arrays.append(dtypes.from_bytes(content[: value.host_bytes], value.dtype, value.shape))
            content = content[value.host_bytes :]
        return module, arrays[: len(spec.state)], arrays[len(spec.state) :]

    def delete_inputs(self) -> None:
        shutil.rmtree(self._inputs, ignore_errors=True)

    def save_trace(self, trace: bytes) -> None:
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir(exist_ok=True)  # A script has had none.
        (self.folder / "trace").write_bytes(zlib.compress(trace, 1))

    def trace(self) -> bytes:
        """It is empty if none was stored."""
        try:
            return zlib.decompress((self.folder / "trace").read_bytes())
        except (OSError, zlib.error):
            return b""

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("step-*.safetensors"))

    def save(self, checkpoint: Checkpoint) -> None:
        """Raises OSError, and then leaves the earlier checkpoints as they were."""
        file = self.folder / f"step-{checkpoint.step:010}.safetensors"
        with _drafting(file) as draft:
            checkpoints.save(checkpoint, draft / "checkpoint")
            _sync(draft / "checkpoint")
            (draft / "checkpoint").rename(file)
        _sync(self.folder)
        for old in self.checkpoints()[:-_KEPT_CHECKPOINTS]:
            old.unlink()

    def newest(self, note: Callable[[str], None]) -> tuple[Checkpoint, bytes] | None:
        """The newest checkpoint that is whole, and its file's content."""
        for file in reversed(self.checkpoints()):
            try:
                content = file.read_bytes()
                return checkpoints.load(content), content
            except checkpoints.CheckpointError as error:
                note(f"The checkpoint {file.name} {error}.")
                with contextlib.suppress(OSError):  # So that it takes no whole one's place.
                    file.rename(file.with_suffix(".damaged"))
            except OSError as error:
                note(f"The checkpoint {file.name} cannot be read: {error.strerror}.")
        return None


def _size(spec: JobSpec) -> int:
    return sum(encoding.decode_type(each.type).host_bytes for each in (*spec.state, *spec.data))


@contextlib.contextmanager
def _drafting(target: Path) -> Iterator[Path]:
    draft = target.with_name(_UNFINISHED + target.stem)
    draft.mkdir(exist_ok=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
