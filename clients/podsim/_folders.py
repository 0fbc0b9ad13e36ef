"""Each local pod's private folder, which holds its token and goes when the pod does."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from podsim._errors import PodsimError

TOKEN_VARIABLE = "PODSIM_TOKEN"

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


def create() -> tuple[Path, str]:
    """A new folder that only its owner can enter, and the new token in it."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_parents()[0]))
    token = secrets.token_hex(32)
    (folder / "token").touch(mode=0o600)
    (folder / "token").write_text(token)
    return folder, token


def publish(folder: Path, address: str) -> None:
    (folder / "address").write_text(address)


def find_token(address: str) -> str:
    if token := os.environ.get(TOKEN_VARIABLE):
        return token
    for folder in (folder for parent in _parents() for folder in parent.glob(f"{_PREFIX}*")):
        with contextlib.suppress(OSError):  # Another user's, or one that is starting or ending.
            if folder.stat().st_uid == os.getuid() and (folder / "address").read_text() == address:
                return (folder / "token").read_text()
    raise PodsimError(
        f"You have no pod at {address} on this machine. If another user started it, "
        f"set {TOKEN_VARIABLE} to its token."
    )
