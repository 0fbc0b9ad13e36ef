"""The controller's handle on the compiler process, which it replaces as needed."""

import asyncio
import contextlib
import os
import signal
import struct
import sys
import time
from pathlib import Path

from chip_worker.errors import Code, PodError
from pod_controller.compiler.cache import Cache
from pod_proto.compiler_pb2 import Compiled, CompileReply, CompileRequest

LENGTH = struct.Struct("<q")

# One process can partition only so many programs: see `frontend.partition`.
MOST_PROGRAMS = 512

_DEADLINE_SECONDS = 600


class Compiler:
    def __init__(self, log: Path, cache: Cache | None = None, *, is_ieee: bool) -> None:
        self._log = log
        self._cache = cache
        self._starting: asyncio.Task[None] | None = None
        self._is_ieee = is_ieee
        self._turn = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._programs = 0
        self.compilations = 0
        self.wall_seconds = 0.0
        self.recompilations = 0  # Its callers count these, since only they can tell.

    def start(self) -> None:
        """Nothing waits for that but a program that the cache lacks."""

        async def start_process() -> None:
            async with self._turn:
                with contextlib.suppress(PodError):  # That program tries again, and is told why.
                    await self._replace()

        self._starting = asyncio.create_task(start_process())

    async def compile(self, request: CompileRequest) -> Compiled:
        request.is_ieee = self._is_ieee
        # A client that leaves must not leave its reply in the pipe for the next one to read.
        compiling = self._through(self._cache, request) if self._cache else self._compile(request)
        return await asyncio.shield(compiling)

    async def _through(self, cache: Cache, request: CompileRequest) -> Compiled:
        entry = cache.entry_for(request)
        if compiled := cache.read(entry):
            self.compilations += 1
            return compiled
        compiled = await self._compile(request)
        if self._cache:  # A new process may have ended its use.
            cache.write(entry, compiled)
        return compiled

    async def _compile(self, request: CompileRequest) -> Compiled:
        async with self._turn:
            is_gone = self._process is None or self._process.returncode is not None
            if is_gone or self._programs + len(request.variants) >= MOST_PROGRAMS:
                await self._replace()
            started = time.monotonic()
            reply = await self._ask(request)
            self.compilations += 1
            self.wall_seconds += time.monotonic() - started
        if reply.HasField("failure"):
            raise PodError.from_proto(reply.failure)
        return reply.compiled

    async def _replace(self) -> None:
        await self._stop()
        # The user's JAX and XLA settings are meant for a TPU, and some would abort this process.
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
        with self._log.open("wb") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "pod_controller.compiler.worker"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env=environment | {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"},
                limit=1 << 20,
            )
        self._programs = 0
        await self._ask(CompileRequest())  # It is answered once JAX has loaded.
        if self._cache and self._cache.is_outdated():
            self._cache = None

    async def _ask(self, request: CompileRequest) -> CompileReply:
        assert self._process and self._process.stdin and self._process.stdout
        self._programs += 1 + len(request.variants)
        data = request.SerializeToString()
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                self._process.stdin.write(LENGTH.pack(len(data)) + data)
                await self._process.stdin.drain()
                (size,) = LENGTH.unpack(await self._process.stdout.readexactly(LENGTH.size))
                return CompileReply.FromString(await self._process.stdout.readexactly(size))
        except TimeoutError:
            await self._stop()
            raise PodError(
                Code.DEADLINE_EXCEEDED,
                f"The partitioner did not finish in {_DEADLINE_SECONDS} s and was stopped. "
                "Repeated layers compile much faster under jax.lax.scan.",
            ) from None
        except (asyncio.IncompleteReadError, ConnectionError):
            raise await self._crash() from None

    async def _crash(self) -> PodError:
        assert self._process
        status = await self._process.wait()
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        lines = self._log.read_text(errors="replace").splitlines()
        last_words = [line for line in lines if "Check failed" in line] or lines[-3:]
        return PodError(
            Code.INTERNAL,
            f"The partitioner crashed ({cause}) on this program. The pod is still usable, and the "
            "next program gets a new partitioner. If this one crashes it again, try other "
            "shardings or another JAX version." + "".join(f"\n{line}" for line in last_words),
        )

    async def _stop(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
