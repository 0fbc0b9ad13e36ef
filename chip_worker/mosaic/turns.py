"""Runs a device's cores in turns: each goes on until it has to wait for another.

Only one runs at a time, and always the same one, so results repeat.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence


class _Abandoned(Exception):
    """Another core has failed."""


class Turns:
    def __init__(self, count: int) -> None:
        self._batons = [threading.Semaphore(0) for _ in range(count)]
        # For each core that is neither running nor finished, whether it could go on.
        self._paused: dict[int, Callable[[], bool]] = dict.fromkeys(range(1, count), lambda: True)
        self._errors: list[BaseException] = []

    def run(self, cores: Sequence[Callable[[], None]]) -> None:
        # A thread starts with this one's floating-point mode, and is given its context.
        threads = [
            threading.Thread(
                target=contextvars.copy_context().run, args=(self._run, at, cores[at]), daemon=True
            )
            for at in range(1, len(cores))
        ]
        for thread in threads:
            thread.start()
        self._run(0, cores[0])
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _run(self, number: int, core: Callable[[], None]) -> None:
        try:
            if number:
                self._await_turn(number)
            core()
        except BaseException as error:
            self._errors.append(error)
        if self._paused:  # Even one that cannot go on has to find that out.
            self._wake(next(iter(self._paused)))

    def give_way(self, number: int, can_go_on: Callable[[], bool]) -> bool:
        """Lets another core run for a while. It is false if none could."""
        ready = [other for other, is_ready in self._paused.items() if is_ready()]
        if not ready:
            return False
        self._paused[number] = can_go_on
        self._wake(ready[0])
        self._await_turn(number)
        return True

    def _wake(self, number: int) -> None:
        del self._paused[number]
        self._batons[number].release()

    def _await_turn(self, number: int) -> None:
        self._batons[number].acquire()
        if self._errors:
            raise _Abandoned
