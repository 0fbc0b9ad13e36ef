"""Each local pod's private folder, which holds its token and goes when the pod does, and the state
folder that outlasts it.
"""

import contextlib
import json
import os
import secrets
import ssl
import tempfile
from pathlib import Path

import platformdirs
import psutil

from chip_worker.hardware import Slice, read_configuration
from pod_proto import channels, security
from pod_proto.settings import CERTIFICATE_FILE, Settings
from podsim._errors import PodsimError

TOKEN_VARIABLE = "PODSIM_TOKEN"
CERTIFICATE_VARIABLE = "PODSIM_CERTIFICATE"

_NO_CERTIFICATE = "none"
_LARGEST_CERTIFICATE = 1 << 20

_PREFIX = "podsim-"

# Ray puts Unix sockets deep inside, and their paths have a limit of about 100 bytes.
_LONGEST_PARENT = 21


def _parents() -> list[Path]:
    usual = tempfile.gettempdir()
    return (
        [Path(usual), Path("/tmp")]
        if len(os.fsencode(usual)) <= _LONGEST_PARENT
        else [Path("/tmp")]
    )


def usual_state_folder(slice_: Slice) -> Path:
    """It is named by the shape, since one slice has several names: v5e-8 is v5e-2x4."""
    parts = [slice_.chip.generation, "x".join(map(str, slice_.topology))]
    if slice_.is_twisted:
        parts.append("twisted")
    elif all(slice_.wraparound):  # Otherwise the shape decides which axes are rings.
        parts.append("wrap")
    if slice_.num_slices > 1:
        parts.append(f"{slice_.num_slices}slices")
    return platformdirs.user_state_path("podsim").absolute() / "-".join(parts)


def create() -> tuple[Path, str]:
    """A new folder that only its owner can enter, and the new token in it."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_parents()[0]))
    token = secrets.token_hex(32)
    (folder / "token").touch(mode=0o600)
    (folder / "token").write_text(token)
    return folder, token


def publish(folder: Path, address: str, process: int) -> None:
    """Lets the user's other processes find the pod."""
    (folder / "process").write_text(str(process))
    (folder / "address").write_text(address)


def running_pods() -> dict[str, Path]:
    """This user's, by address."""
    found = {}
    for folder in (folder for parent in _parents() for folder in parent.glob(f"{_PREFIX}*")):
        # It may be another user's, be starting or ending, or be left from before a power cut.
        with contextlib.suppress(OSError):
            if folder.stat().st_uid == os.getuid() and leader(folder):
                found[(folder / "address").read_text()] = folder
    return found


def leader(folder: Path) -> psutil.Process | None:
    """The process that ends last of a pod's, unless it has, and its number may be another's."""
    with contextlib.suppress(OSError, ValueError, IndexError, psutil.Error):
        process = psutil.Process(int((folder / "process").read_text().split()[0]))
        *_, module, its_folder, _owner = process.cmdline()
        if module == "pod_controller" and folder.samefile(its_folder):
            return process
    return None


def settings_of(folder: Path) -> Settings | None:
    """None if the pod has just ended."""
    with contextlib.suppress(FileNotFoundError):
        return Settings.read(folder)
    return None


def folder_of(address: str) -> Path | None:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise PodsimError(f"An address is HOST:PORT, as in 127.0.0.1:8470, and not {address!r}.")
    pods = running_pods()
    return pods.get(address) or pods.get(channels.reachable_address(host.strip("[]"), int(port)))


def only_pod(*, to_end: bool = False) -> str:
    """A pod that `podsim run` started is not one `to_end`."""
    found = {address: settings_of(folder) for address, folder in running_pods().items()}
    with_chips = {address: x for address, x in found.items() if x and not x.estimating}
    pods = [address for address, x in with_chips.items() if not (to_end and x.for_script)]
    if len(pods) == 1:
        return pods[0]
    if pods:
        raise PodsimError(
            f"You have {len(pods)} pods running. Give one address (a command takes it as "
            f"--address): {', '.join(pods)}."
        )
    if with_chips:
        raise PodsimError(
            f"You have no pod to end. `podsim run` started what is at {', '.join(with_chips)}, "
            "and ends it with its script."
        )
    raise PodsimError("You have no pod running on this machine. Start one with `podsim up`.")


def find_token(address: str) -> str:
    folder = folder_of(address)
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    with contextlib.suppress(OSError):
        if folder:
            return (folder / "token").read_text()
    raise PodsimError(
        f"You have no pod at {address} on this machine. If it is on another, or another user "
        f"started it, set {TOKEN_VARIABLE} to its token."
    )


def find_certificate(address: str) -> bytes:
    """The pod's, or nothing if it speaks no TLS. A token never leaves in clear unasked."""
    folder, named = folder_of(address), os.environ.get(CERTIFICATE_VARIABLE, "").strip()
    if folder and not (folder / CERTIFICATE_FILE).exists():
        return b""
    if named == _NO_CERTIFICATE:
        return b""
    if named:
        return _read_certificate(Path(named))
    if folder:
        return _read_certificate(folder / CERTIFICATE_FILE)
    if security.is_loopback(address.rpartition(":")[0]):
        return b""
    raise PodsimError(
        f"The pod at {address} is on another machine, so set {CERTIFICATE_VARIABLE} to a copy of "
        f"the {CERTIFICATE_FILE} that `podsim up` names. If it was started with --no-tls, set "
        f"that to {_NO_CERTIFICATE}."
    )


def _read_certificate(file: Path) -> bytes:
    try:
        data = read_configuration(file.expanduser(), _LARGEST_CERTIFICATE)
        text = data.decode(json.detect_encoding(data))  # A Windows editor may have saved it.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (OSError, ValueError, TypeError) as error:
        raise PodsimError(
            f"{CERTIFICATE_VARIABLE} must name a pod's {CERTIFICATE_FILE}, and {file} is none: "
            f"{getattr(error, 'strerror', None) or error}."
        ) from None
    return text.encode()
