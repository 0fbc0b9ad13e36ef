"""The environment that keeps a local Ray on this machine, to be set before Ray is imported."""

import os
import secrets
import site
import sys
from pathlib import Path

# Chips already outnumber cores, and a thread count must not change the order of a sum.
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}

_EVERYWHERE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", **ONE_THREAD}

_LOCAL = {
    # Otherwise Ray finds its address by probing a public one, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Enough for the controller to answer promptly among busy chips. With Ray's 15, other programs
    # could starve a chip until it was taken for frozen.
    "RAY_worker_niceness": "5",
    "RAY_kill_worker_timeout_milliseconds": "200",  # A frozen chip cannot end gracefully.
    # podsim refuses work that the host has no RAM for. Ray would kill a chip instead.
    "RAY_memory_monitor_refresh_ms": "0",
    "MALLOC_ARENA_MAX": "1",  # Of other heaps, up to 64 MiB each can never be given back.
    # Nothing reads Ray's own reports, which every chip would keep making.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    **_EVERYWHERE,
}


def environment(folder: Path, *, on_cluster: bool) -> dict[str, str]:
    if on_cluster:  # It is the user's, and so are its token and the settings that find it.
        return {**os.environ, **_EVERYWHERE}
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
        **_LOCAL,
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # Or `pip install --user` packages would vanish.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "TMPDIR": str(folder),
    }


def hide_extras() -> None:
    """Ray imports these if it finds them, which takes a third of a second. A pod uses neither."""
    for name in ("aiohttp", "pydantic"):
        sys.modules[name] = None  # type: ignore[assignment]
