"""Starts Ray, and an actor on it for each chip."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.server import ChipServer

_SMALLEST_OBJECT_STORE = 75 << 20  # Tensors travel over gRPC, so the store stays empty.
_START_SECONDS_PER_CHIP = 60


_actors: list[Any] = []  # Ray ends an actor when its last handle goes.


async def start_chips(
    pod: Slice, folder: Path, token: str, report: Callable[[int], None]
) -> list[str]:
    """Returns the chips' addresses, and reports how many are up as they come.

    Call it on the main thread: Ray's processes die with the thread that made them.
    """
    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=0,
        num_gpus=0,
        # Ray looks for real TPUs, and asks the cloud about them, unless it is told of none.
        resources={"chip": pod.chips, "TPU": 0},
        object_store_memory=_SMALLEST_OBJECT_STORE,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=str(folder / "ray"),
    )
    actor: Any = ray.remote(num_cpus=0, resources={"chip": 1})(ChipServer)
    _actors[:] = [actor.remote(pod.to_json(), chip, token) for chip in range(pod.chips)]
    answers = [asyncio.ensure_future(chip.address.remote()) for chip in _actors]
    pending = set(answers)
    while pending:
        report(len(answers) - len(pending))
        done, pending = await asyncio.wait(
            pending, timeout=_START_SECONDS_PER_CHIP, return_when=asyncio.FIRST_COMPLETED
        )
        for answer in done or pending:
            if not done or answer.exception():
                why = answer.exception() if done else f"{_START_SECONDS_PER_CHIP} s passed"
                chip = pod.describe_chip(answers.index(answer))
                raise PodError(Code.UNAVAILABLE, f"Could not start {chip}: {why}")
    return [answer.result() for answer in answers]
