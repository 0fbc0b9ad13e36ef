"""How a framework sees a device, through either protocol."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pod_proto.pod_pb2 import DeviceMemory

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


class Description(NamedTuple):
    id: int
    process: int
    attributes: Mapping[str, Any]

    @property
    def short_text(self) -> str:
        core = self.attributes["core_on_chip"]
        return f"TPU_{self.id}(process={self.process},({self._coords},{core}))"

    @property
    def long_text(self) -> str:
        return (
            f"TpuDevice(id={self.id}, process_index={self.process}, coords=({self._coords}), "
            f"core_on_chip={self.attributes['core_on_chip']})"
        )

    @property
    def _coords(self) -> str:
        return ",".join(map(str, self.attributes["coords"]))


def memory_stats(memory: DeviceMemory) -> dict[str, int]:
    """Under XLA's names."""
    return {
        "num_allocs": memory.allocations,
        "bytes_in_use": memory.used_bytes,
        "peak_bytes_in_use": memory.peak_bytes,
        "largest_alloc_size": memory.largest_allocation_bytes,
        "bytes_limit": memory.limit_bytes,
        "bytes_reserved": 0,
        "peak_bytes_reserved": 0,
        "bytes_reservable_limit": memory.limit_bytes,
        "largest_free_block_bytes": memory.limit_bytes - memory.used_bytes,
    }
