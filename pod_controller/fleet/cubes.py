"""Which cube the optical switches have put in each place of a pod, and which are spare or broken.

Chips keep their numbers when a spare takes over, since those say where in the torus a chip is. A
socket is what holds a chip's process: the pod's chips come first, and then each spare cube's.
"""

from chip_worker.hardware import Slice


class Cubes:
    def __init__(self, slice_: Slice, spares: int) -> None:
        self.places = slice_.cubes  # The chips of each.
        self.at = list(range(len(self.places)))  # The cube in each place.
        self.spare = list(range(len(self.places), len(self.places) + spares))
        self.broken: list[int] = []
        self.replaced_places: list[list[int]] = []  # Where the broken ones were.
        self.rewirings = 0
        size = slice_.chip.cube_side**3
        self.socket_count = slice_.chips + spares * size
        firsts = range(slice_.chips, self.socket_count, size or 1)
        self.sockets = [*self.places, *(list(range(first, first + size)) for first in firsts)]
        self._socket_of = list(range(slice_.chips))

    def socket_of(self, chip: int) -> int:
        return self._socket_of[chip]

    def take_spare(self, place: int) -> int | None:
        """The cube that is there is broken. Returns the one that takes over, if one is left."""
        if not self.spare:
            return None
        self.broken.append(self.at[place])
        self.replaced_places.append(self.places[place])
        self.at[place] = cube = self.spare.pop(0)
        self.rewirings += 1
        for chip, socket in zip(self.places[place], self.sockets[cube], strict=True):
            self._socket_of[chip] = socket
        return cube
