"""Keeps a fault in one of the controller's duties from ending the pod, and every job with it."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from chip_worker.errors import PodError

_logged: set[tuple[str, type]] = set()


@contextlib.contextmanager
def contained(doing: str, tell: Callable[[str], None] = lambda message: None) -> Iterator[None]:
    """An exception ends only this block. It is logged, and its message is given to `tell`."""
    try:
        yield
    except Exception as error:
        if (kind := (doing, type(error))) not in _logged:  # Some duties recur twice a second.
            _logged.add(kind)
            logging.exception("podsim failed %s.", doing)
        tell(PodError.wrap(error, doing).message)
