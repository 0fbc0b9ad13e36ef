"""The environment that keeps a local Ray on this machine, to be set before Ray is imported."""

import os
import secrets
import site
from pathlib import Path

_SETTINGS = {
    # Otherwise Ray finds its address by probing a public one, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",
    # podsim refuses work that the host has no RAM for. Ray would kill a chip instead.
    "RAY_memory_monitor_refresh_ms": "0",
    # Chips already outnumber cores, and a thread count must not change the order of a sum.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}


def environment(folder: Path) -> dict[str, str]:
    # Ray asks cloud metadata servers about the machine unless it finds this file in HOME. A private
    # HOME also keeps Ray's own files out of the user's.
    home = folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("RAY_") and not name.lower().endswith("_proxy")
    }
    return {
        **inherited,
        **_SETTINGS,
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # Or `pip install --user` packages would vanish.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "TMPDIR": str(folder),
    }
