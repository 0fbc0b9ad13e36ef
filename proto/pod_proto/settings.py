"""What a client asks of the controller that it starts. It is a file in the pod's folder."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Self

import platformdirs

from pod_proto import channels

TRANSPORTS = ("auto", "grpc")

# "ieee" keeps subnormals, converts NaN to the integer 0, and runs what a TPU refuses.
ARITHMETICS = ("tpu", "ieee")
ARITHMETIC_VARIABLE = "PODSIM_ARITHMETIC"
IEEE_ADVICE = f"To run it on podsim all the same, start the pod with {ARITHMETIC_VARIABLE}=ieee."

CACHE_VARIABLE = "PODSIM_CACHE_DIR"

# The longest that a job's checkpoint may take when the job is cancelled or its pod is ended.
SAVE_SECONDS = 600

# In a pod's folder, if its controller speaks TLS.
CERTIFICATE_FILE = "certificate.pem"

_FILE = "settings.json"
_DETACHED = "detached"
_READY = "ready"


def _chosen_arithmetic() -> str:
    return os.environ.get(ARITHMETIC_VARIABLE) or "tpu"


def usual_cache_folder() -> str | None:
    """An empty variable turns the cache off."""
    folder = os.environ.get(CACHE_VARIABLE, platformdirs.user_cache_dir("podsim") + "/programs")
    return str(Path(folder).expanduser().absolute()) if folder else None


@dataclasses.dataclass(frozen=True)
class Settings:
    slice: str  # See Slice.to_json.
    estimating: bool = False  # Then the controller has no chips.
    for_script: bool = False  # `podsim run` started it, and ends it with the script.
    max_steps: int | None = None
    spare_cubes: int = 0
    ray_address: str | None = None
    transport: str = "auto"  # One of TRANSPORTS.
    arithmetic: str = dataclasses.field(default_factory=_chosen_arithmetic)  # One of ARITHMETICS.
    state_folder: str | None = None  # An absolute path.
    cache_folder: str | None = dataclasses.field(default_factory=usual_cache_folder)
    numbers_state_folders: bool = False  # If FOLDER is in use, it takes FOLDER.2, and so on.
    host: str = channels.LOOPBACK
    uses_tls: bool = True  # Beyond loopback.
    port: int = 0
    # None is the usual port if that is free. Otherwise, and for 0, it is any.
    metrics_port: int | None = 0
    tpu_info_port: int | None = 0

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(dataclasses.asdict(self)))

    @staticmethod
    def detach(folder: Path) -> None:
        """Lets the pod outlive the process that started it."""
        (folder / _DETACHED).touch()

    @staticmethod
    def is_detached(folder: Path) -> bool:
        return (folder / _DETACHED).exists()

    @staticmethod
    def mark_ready(folder: Path) -> None:
        """From now on, the pod may have work to save before it ends."""
        (folder / _READY).touch()

    @staticmethod
    def is_ready(folder: Path) -> bool:
        return (folder / _READY).exists()

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Another release may have started the pod."""
        stored = json.loads((folder / _FILE).read_text())
        return cls(**{x.name: stored[x.name] for x in dataclasses.fields(cls) if x.name in stored})
