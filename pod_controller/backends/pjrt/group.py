"""The processes that use a slice together, and what they are told when one keeps the rest waiting.

A TPU would hang, or halt with an error that names no host and no line.
"""

import asyncio
import collections
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterable, Sequence

from chip_worker.errors import Code, PodError, used_at
from chip_worker.ir import encoding
from pod_controller.backends.pjrt import launches
from pod_controller.backends.pjrt.launches import Launch
from pod_controller.backends.pjrt.programs import Programs
from pod_controller.backends.pjrt.queues import Queues
from pod_controller.runtime.session import Session
from pod_controller.runtime.shards import Outcome
from pod_proto.pjrt_pb2 import Reply, Request

_TICK_SECONDS = 0.25
_LATE_SECONDS = 5
_LATE_START_SECONDS = 30  # Processes that a host starts take turns at importing their framework.
_STRAGGLER_SECONDS = 2  # An error that names every process is worth so short a wait.
_MOST_NAMED = 8

_FINISHED = "reached the end of its script"


@dataclasses.dataclass(eq=False)
class Member:
    hello: Request.Hello
    tell: Callable[[Reply], None]
    line: str = ""  # Where it was when it last launched, or was asked.


class Group:
    def __init__(self, hello: Request.Hello, session: Session) -> None:
        """`hello` and `session` are those of the first process to come."""
        self.name = secrets.token_hex(16)
        self.run = hello.run
        self.count = hello.count
        self.members: dict[int, Member] = {}
        self.formed = Outcome()
        self.queues = Queues()
        self.programs = Programs(session.runtime)
        self._hosts = hello.hosts
        self._deadline_seconds = hello.deadline_seconds
        self._runtime, self._warn = session.runtime, session.warn
        self._owners: dict[int, int] = {}  # By device.
        self._departures: dict[int, str] = {}
        self._connected: set[int] = set()
        self._late_seen: set[tuple[int, str]] = set()
        self._watcher = asyncio.create_task(self._watch())

    def join(self, member: Member) -> None:
        index = member.hello.index
        self.members[index] = member
        self._connected.add(index)
        self._owners |= dict.fromkeys(member.hello.devices, index)
        if len(self.members) == self.count and not self.formed.done():
            self.formed.set_result(None)

    def note_goodbye(self, index: int, goodbye: Request.Goodbye) -> None:
        if goodbye.failure:
            self._lose(index, f"failed with {goodbye.failure}")
        elif not goodbye.is_withdrawn:
            self._departures.setdefault(index, _FINISHED)
        elif self._departures.get(index) == _FINISHED:
            del self._departures[index]

    def note_exit(self, host: int, how: str) -> None:
        for index in range(self.count):
            if index * self._hosts // self.count == host:
                self._lose(index, how)

    def disconnect(self, index: int) -> bool:
        """Returns whether that was the last process."""
        self._lose(index, "exited")
        self._connected.discard(index)
        self.queues.clear(self.members[index].hello.devices)
        if not self._connected:
            self._watcher.cancel()
            self._runtime.engine.cancel(self.queues)
        return not self._connected

    def _lose(self, index: int, how: str) -> None:
        if index in self._departures:
            return
        if (member := self.members.get(index)) and how.startswith("exited") and member.line:
            how += f" after it was last seen at {member.line}"
        self._departures[index] = how
        if self._is_out_of_steps():
            return
        loss = f"{self._names([index])} has {how}"
        for other in self._connected - {index}:
            self.members[other].tell(Reply(loss=loss))
        if index == 0 and 1 < self.count == self._hosts and how.startswith("exited"):
            self._warn(f"{loss}.")  # JAX's coordinator has gone too, so the rest abort unheard.

    def _is_out_of_steps(self) -> bool:
        """Then all processes are about to be stopped."""
        return self._runtime.steps is not None and self._runtime.steps.is_reached

    async def _watch(self) -> None:
        since: dict[Launch | None, float] = {}  # None stands for the wait for the first hellos.
        while not (self.queues.failure or self._is_out_of_steps()):
            since = self._look(since)
            await asyncio.sleep(_TICK_SECONDS)

    def _look(self, earlier: dict[Launch | None, float]) -> dict[Launch | None, float]:
        """Returns when each of the present waits began."""
        waits = self.queues.waiting_launches() if self.formed.done() else [None]
        since = {wait: earlier.get(wait, time.monotonic()) for wait in waits}
        for wait, start in since.items():
            if error := self._examine(wait, time.monotonic() - start):
                self._fail(error)
                break
        return since

    def _fail(self, error: PodError) -> None:
        self._warn(error.message)  # A script that reads no result would never hear of it.
        if not self.formed.done():
            self.formed.set_result(error)
        self.queues.abandon(error)

    def _examine(self, launch: Launch | None, seconds: float) -> PodError | None:
        if launch:
            heads = {device: self.queues.head(device) for device in launch.needed_devices}
            there = [x for x in dict.fromkeys(heads.values()) if isinstance(x, Launch)]
            missing = {self._owners[device] for device, head in heads.items() if not head}
            is_ripe = not missing or seconds >= _STRAGGLER_SECONDS
            if is_ripe and (error := self._disagreement(launch, there)):
                return error
            if seconds >= _STRAGGLER_SECONDS and (circle := self.queues.circle_through(launch)):
                return PodError(
                    Code.FAILED_PRECONDITION,
                    f"The {self._nouns} wait for each other in a circle: {self._launched(circle)}. "
                    "Those that share a program have to launch it in the same order.",
                )
            wait = self._launched([x for x in there if launch.may_join(x)])
        else:
            missing = set(range(self.count)) - self.members.keys()
            wait = f"{self._names(self.members)} began to use the TPU"
        if gone := sorted(missing & self._departures.keys()):
            return PodError(
                Code.ABORTED,
                f"{_capitalized(wait)}, which needs {self._names(gone[:1])} too, and that has "
                f"{self._departures[gone[0]]}. Every {self._noun} has to take part.",
            )
        if seconds >= _TICK_SECONDS:  # The answer is there for the next look.
            for index in missing & self._connected:
                self.members[index].tell(Reply(asks_line=True))
        patience = _LATE_SECONDS if launch or self.count == self._hosts else _LATE_START_SECONDS
        if not missing or seconds < min(patience, self._deadline_seconds):
            return None
        return self._lateness(missing, wait, launch.line if launch else "", seconds)

    def _lateness(self, missing: set[int], wait: str, line: str, seconds: float) -> PodError | None:
        is_over = seconds >= self._deadline_seconds
        news = {(index, line) for index in missing} - self._late_seen
        if not (news or is_over):
            return None
        self._late_seen |= news
        late = ", ".join(map(self._whereabouts, sorted(missing)[:_MOST_NAMED]))
        message = f"{wait} {seconds:.0f} s ago, and the wait is for {late}."
        if is_over:
            advice = "If that is as it should be, raise --host-deadline."
            return PodError(Code.DEADLINE_EXCEEDED, f"{_capitalized(message)} {advice}")
        self._warn(f"{message} It ends after {self._deadline_seconds:g} s (--host-deadline).")
        return None

    def _whereabouts(self, index: int) -> str:
        name, member = self._names([index]), self.members.get(index)
        return f"{name} (last seen at {member.line})" if member and member.line else name

    def _disagreement(self, launch: Launch, there: Sequence[Launch]) -> PodError | None:
        """Launches that wait for each other's devices, and cannot run together."""
        rivals = [x for x in there if launch.devices[0] in x.needed_devices]
        advice = f"Every {self._noun} has to launch the same programs in the same order."
        if not all(map(launch.may_join, rivals)):
            return PodError(
                Code.FAILED_PRECONDITION,
                f"The {self._nouns} launched different programs: {self._launched(rivals)}."
                f"{_difference(rivals)} {advice}",
            )
        if sum(len(x.devices) for x in rivals) == len(launch.needed_devices):
            compiling = launches.program_of(rivals).compiling
            if compiling.done() and isinstance(error := compiling.result(), PodError):
                return PodError(
                    error.code, f"{_capitalized(self._launched(rivals))}. {error.message}"
                )
        return None

    def _launched(self, some: Sequence[Launch]) -> str:
        """As in "hosts 0 and 1 launched jit_step at train.py:7; host 2 launched ..."."""
        alike = collections.defaultdict(list)
        for launch in some:
            program = launch.program
            text = f"launched {program.executable.compiled.name}{used_at(launch.line)}"
            identity = b"" if program.request.is_replicated else program.identity
            alike[text, identity].append(self._owners[launch.devices[0]])
        return "; ".join(f"{self._names(who)} {text}" for (text, _), who in alike.items())

    @property
    def _noun(self) -> str:
        return "host" if self.count == self._hosts else "process"

    @property
    def _nouns(self) -> str:
        return "hosts" if self.count == self._hosts else "processes"

    def _names(self, indices: Iterable[int]) -> str:
        numbers = [str(index) for index in sorted(set(indices))]
        if len(numbers) > _MOST_NAMED:
            numbers[_MOST_NAMED:] = [f"{len(numbers) - _MOST_NAMED} more"]
        *most, last = numbers
        return f"{self._nouns} {', '.join(most)} and {last}" if most else f"{self._noun} {last}"


def _difference(rivals: Sequence[Launch]) -> str:
    """Programs of one name differ in ways that their lines do not show."""
    programs = [launch.program.executable.compiled for launch in rivals]
    if len({each.name for each in programs}) > 1:
        return ""
    with contextlib.suppress(ValueError):  # They have different numbers of arguments.
        for ports in zip(*(each.parameters for each in programs), strict=True):
            types = dict.fromkeys(str(encoding.decode_type(port.whole)) for port in ports)
            if len(types) > 1:
                return f" Their {ports[0].name} is {' or '.join(types)}."
    return " They may differ in a sharding, or in a constant that depends on the host."


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]
