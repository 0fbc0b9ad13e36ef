"""Recognizes a script's training steps, so that an estimate can stop after a few."""

import collections
from collections.abc import Callable, Sequence

from pod_controller.runtime.shards import Executable, Shard


class OutOfSteps(Exception):
    """The request gets no answer, because the script is about to be stopped."""


class StepLimit:
    """A step is an execution of a program that has a matmul and is fed its own earlier output.

    The output may pass through other programs, as when gradients are applied by a second one. That
    a program is a step shows only at its second execution, and its first then counts too. An eager
    op is never one: layers of one width are the same op, each fed the output of the one before.
    """

    def __init__(self, most: int, on_reached: Callable[[], None]) -> None:
        self.is_reached = False
        self._most = most
        self._on_reached = on_reached
        self._repeats: collections.Counter[tuple[bytes, int]] = collections.Counter()

    def admit(
        self, executable: Executable, arguments: Sequence[Sequence[Shard]]
    ) -> frozenset[bytes]:
        """Returns the programs with matmuls that this execution's results descend from."""
        ancestry = frozenset().union(*(argument[0].ancestry for argument in arguments))
        if executable.fingerprint in ancestry:
            step = executable.fingerprint, executable.devices[0]  # Replicas may each run it alone.
            self._repeats[step] += 1
            if self._repeats[step] >= self._most:
                self.is_reached = True
                self._on_reached()
                raise OutOfSteps
        compiled = executable.compiled
        may_be_step = any(part.flops for part in compiled.parts) and not compiled.is_eager
        return ancestry | {executable.fingerprint} if may_be_step else ancestry
