"""What each device still has to do, in the order of its process's requests.

A launch holds up its devices until the other processes have made it too. So HBM is counted in the
same order whichever process is the quicker.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

from chip_worker.errors import PodError
from pod_controller.backends.pjrt import launches
from pod_controller.backends.pjrt.launches import Launch


@dataclasses.dataclass(eq=False)
class Work:
    """Anything but a launch."""

    devices: Sequence[int]
    perform: Callable[[], None]


class Queues:
    def __init__(self) -> None:
        self.failure: PodError | None = None  # Then nothing that needs another process will run.
        self._queues: dict[int, collections.deque[Work | Launch]]
        self._queues = collections.defaultdict(collections.deque)

    def add(self, item: Work | Launch) -> None:
        for device in item.devices:
            self._queues[device].append(item)
        self._advance(item.devices[:1])

    def head(self, device: int) -> Work | Launch | None:
        queue = self._queues[device]
        return queue[0] if queue else None

    def waiting_launches(self) -> list[Launch]:
        """Those with nothing before them."""
        heads = dict.fromkeys(map(self.head, sorted(self._queues)))
        return [item for item in heads if isinstance(item, Launch) and self._is_next(item)]

    def circle_through(self, first: Launch) -> list[Launch]:
        """Launches of which each needs a device that the next holds up, if they lead back to it."""
        paths = collections.deque([[first]])
        seen = {first}
        while paths:
            *_, last = path = paths.popleft()
            for head in dict.fromkeys(map(self.head, last.needed_devices)):
                if not isinstance(head, Launch) or head.needed_devices == last.needed_devices:
                    continue
                if head is first:
                    return path
                if head not in seen:
                    seen.add(head)
                    paths.append([*path, head])
        return []

    def abandon(self, error: PodError) -> None:
        self.failure = self.failure or error
        self._advance(list(self._queues))

    def clear(self, devices: Iterable[int]) -> None:
        """Those of a process that has gone."""
        for device in devices:
            self._queues[device].clear()

    def _advance(self, devices: Iterable[int]) -> None:
        unchecked = dict.fromkeys(devices)
        while unchecked:
            item = self.head(unchecked.popitem()[0])
            if item and self._is_next(item):
                unchecked |= dict.fromkeys(self._start(item))

    def _start(self, item: Work | Launch) -> list[int]:
        """Returns the devices that have moved on, if it could start."""
        if isinstance(item, Work):
            item.perform()
            return self._remove([item])
        if self.failure and len(item.devices) < len(item.needed_devices):
            item.fail(self.failure)
            return self._remove([item])
        if not (joined := self._joined(item)):
            return []
        if not (compiling := launches.program_of(joined).compiling).done():
            compiling.add_done_callback(lambda _: self._advance(item.devices[:1]))
            return []
        if isinstance(compiling.result(), PodError):
            return []  # The group says whose collectives differ, and abandons them all.
        launches.run(self, joined)
        return self._remove(joined)

    def _joined(self, launch: Launch) -> list[Launch]:
        heads = dict.fromkeys(map(self.head, launch.needed_devices))
        joined = [x for x in heads if isinstance(x, Launch) and launch.may_join(x)]
        return joined if len(joined) == len(heads) and all(map(self._is_next, joined)) else []

    def _is_next(self, item: Work | Launch) -> bool:
        return all(self.head(device) is item for device in item.devices)

    def _remove(self, items: Sequence[Work | Launch]) -> list[int]:
        devices = [device for item in items for device in item.devices]
        for device in devices:
            self._queues[device].popleft()
        return devices
