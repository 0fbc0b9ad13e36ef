"""The host's RAM. Emulated HBM is far larger, and the kernel's answer to overuse is to kill."""

from chip_worker.errors import Code, PodError
from chip_worker.free_ram import available_bytes
from chip_worker.hardware import Slice, format_bytes

# Idle sizes, rounded up from what benchmarks/startup.py reports.
CHIP_BYTES = 64 << 20
_BASE_BYTES = 600 << 20


def shortage(purpose: str, size: int, available: int, advice: str, host: str = "host") -> PodError:
    return PodError(
        Code.RESOURCE_EXHAUSTED,
        f"The {host} has too little RAM to emulate {purpose}: that takes about "
        f"{format_bytes(size)} and {format_bytes(available)} is available. This is a limit of this "
        f"machine, not of the TPU. {advice}",
    )


def require_room_for_chips(slice_: Slice, count: int) -> None:
    """`count` includes any spares."""
    size, available = _BASE_BYTES + count * CHIP_BYTES, available_bytes()
    if size > available:
        most = max(0, available - _BASE_BYTES) // CHIP_BYTES
        advice = f"Use a slice of at most {most} chips, or a machine with more memory."
        raise shortage(f"{slice_.name} ({count} chips)", size, available, advice)


class Ram:
    """Counts what work under way has been promised and may not have touched yet."""

    # Asking the system takes a third of a millisecond, so small requests add up to this first.
    _WORTH_ASKING = 8 << 20

    def __init__(self, name: str = "host") -> None:
        self.promised = 0
        self.reported: int | None = None  # What another node last said that it had.
        self._name = name
        self._unchecked = 0

    def is_worth_asking(self, size: int) -> bool:
        return self._unchecked + size >= self._WORTH_ASKING

    def has_room(self, size: int) -> bool:
        if not self.is_worth_asking(size):
            self._unchecked += size
            return True
        fits = size <= self._left()
        self._unchecked = 0 if fits else self._unchecked
        return fits

    def refusal(self, size: int, purpose: str) -> PodError:
        advice = "Use smaller arrays, fewer replicas of them, or a machine with more memory."
        return shortage(purpose, size, max(0, self._left()), advice, self._name)

    def _left(self) -> int:
        return (available_bytes() if self.reported is None else self.reported) - self.promised
