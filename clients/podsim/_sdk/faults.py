"""`pod.faults`."""

from typing import Any

from pod_proto.pod_pb2 import Fault
from podsim._connection.client import Client
from podsim._errors import PodsimError


class PodFaults:
    """Each fault happens now or, with `at_step`, once: as a job starts that step or a later one."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def kill_chip(self, chip: int, *, at_step: int | None = None) -> None:
        """Kills the chip's process. The pod replaces it."""
        self._inject(kind=Fault.KILL_CHIP, chips=[chip], at_step=at_step)

    def freeze_chip(self, chip: int, *, at_step: int | None = None) -> None:
        """Stops the chip's process. The pod notices within seconds, and replaces it."""
        self._inject(kind=Fault.FREEZE_CHIP, chips=[chip], at_step=at_step)

    def kill_cube(self, cube: int, *, at_step: int | None = None) -> None:
        """Kills every chip of the cube in that place. A spare takes over, if the pod has one."""
        self._inject(kind=Fault.KILL_CUBE, cube=cube, at_step=at_step)

    def cut_link(self, a: int, b: int, *, at_step: int | None = None) -> None:
        """Takes the link between two neighbouring chips out of use, until `repair`."""
        self._inject(kind=Fault.CUT_LINK, chips=[a, b], at_step=at_step)

    def slow_link(self, a: int, b: int, factor: float, *, at_step: int | None = None) -> None:
        """Makes the link `factor` times slower in modelled time, until `repair`."""
        self._inject(kind=Fault.SLOW_LINK, chips=[a, b], factor=factor, at_step=at_step)

    def repair(self, *, at_step: int | None = None) -> None:
        """Restores every link and cube. Without `at_step`, it also drops the faults that wait."""
        self._inject(kind=Fault.REPAIR, at_step=at_step)

    def _inject(self, **fields: Any) -> None:
        try:
            fault = Fault(**fields)
        except (TypeError, ValueError):
            given = {name: x for name, x in fields.items() if name != "kind" and x is not None}
            raise PodsimError(
                f"Chips, cubes and steps are whole numbers, and a factor a number. Got {given}."
            ) from None
        self._client.call(self._client.stub.InjectFault, fault)
