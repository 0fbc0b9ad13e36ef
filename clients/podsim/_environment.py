"""The environment variables that JAX needs to use a pod, and those that a script is given."""

import dataclasses
import json
import os
import re
from collections.abc import MutableMapping

PLATFORMS = "tpu,cpu"  # With the CPU, so that jax.devices("cpu") works as on a TPU's host.

ADDRESS_VARIABLE = "PODSIM_ADDRESS"
ESTIMATING_VARIABLE = "PODSIM_ESTIMATING"
HOST_VARIABLE = "PODSIM_HOST"
JOB_VARIABLE = "PODSIM_JOB"
SLICE_VARIABLE = "PODSIM_SLICE"
SYNCHRONOUS_VARIABLE = "PODSIM_SYNCHRONOUS"

HOST_DEADLINE_SECONDS = 1800.0

# As Abseil reads them: --name=value, --name value, --name and --noname.
_FLAG = re.compile(r"-*(no(?=xla_))?([^\s=]+)(?:(?:=|\s+(?!-|xla_))(\S*))?")


@dataclasses.dataclass(frozen=True)
class Host:
    """Which of a run's hosts a script stands for."""

    run: str
    index: int = 0
    count: int = 1
    deadline_seconds: float = HOST_DEADLINE_SECONDS
    port: int = 0  # For the framework's own coordinator.
    is_one_of_several: bool = False  # The user gave --processes, if only 1.

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def read(cls) -> "Host":
        return cls(**json.loads(os.environ.get(HOST_VARIABLE, '{"run": ""}')))


def compiler_flags() -> dict[str, str]:
    """LIBTPU_INIT_ARGS as it stands now."""
    found = _FLAG.findall(os.environ.get("LIBTPU_INIT_ARGS", ""))
    return {name: text.strip("'\"") or str(not no).lower() for no, name, text in found}


def job_at(address: str) -> str:
    """The job that this process is the script of, if it is one on the pod at `address`."""
    port = os.environ.get(ADDRESS_VARIABLE, "").rpartition(":")[2]
    return os.environ.get(JOB_VARIABLE, "") if port == address.rpartition(":")[2] else ""


def prepare(address: str, environment: MutableMapping[str, str] = os.environ) -> None:
    environment.pop("JAX_FORCE_TPU_INIT", None)
    environment["TPU_SKIP_MDS_QUERY"] = "1"  # JAX would ask a cloud metadata server.
    environment["IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"] = "true"  # The other choice is ALTS.
    # Or the client starts a thread for each shard in flight.
    environment.setdefault("IFRT_PROXY_GRPC_MAX_ONGOING_HOST_BUFFER_STORES", "16")
    environment.setdefault("IFRT_PROXY_GRPC_MAX_ONGOING_HOST_BUFFER_LOOKUPS", "16")
    # At JAX's default level, the client logs warnings whenever it connects and disconnects.
    if environment.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":
        environment["TF_CPP_MIN_LOG_LEVEL"] = "2"
    # gRPC would send even loopback traffic to an HTTP proxy.
    unproxied = environment.get("no_grpc_proxy") or environment.get("no_proxy", "")
    if (host := address.rpartition(":")[0].strip("[]")) not in unproxied.split(","):
        environment["no_grpc_proxy"] = f"{unproxied},{host}".lstrip(",")
