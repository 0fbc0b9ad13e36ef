"""A runtime's events. Reports and metrics are made from these, and it knows of neither."""

from collections.abc import Mapping, Sequence

from pod_controller.runtime.hbm import Resident
from pod_controller.runtime.kernels import KernelParts
from pod_controller.runtime.shards import Executable, Shard
from pod_controller.runtime.timing import Counts, Timing


class Listener:
    """It ignores every event. Most come with each execution, so a subclass has to be quick."""

    def on_compilation(self, executable: Executable) -> None:
        """A client has compiled a program, which it may never run."""

    def on_array(self, array: Sequence[Shard]) -> None:
        """A client has sent an array from the host, or has joined shards into one."""

    def on_need(self, executable: Executable, hbm_bytes: int) -> None:
        """An execution asks for this much on its fullest device, counting the arrays there."""

    def on_overflow(self, purpose: str, message: str, arrays: Sequence[Resident]) -> None:
        """Something does not fit. A pod refuses it, and an estimate goes on."""

    def on_start(self, executable: Executable, peak_bytes: Mapping[int, int]) -> None:
        """An execution is admitted, and takes each of its devices to this peak of HBM."""

    def on_success(
        self, executable: Executable, timing: Timing, counts: Counts, kernels: KernelParts
    ) -> None:
        """An execution has ended well. The timing may not be settled yet."""

    def on_assumption(self, fingerprint: bytes, text: str) -> None:
        """An estimate lacked a value of this program, which may since have been unloaded."""
