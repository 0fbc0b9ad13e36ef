"""The pytest plugin: `pytest --podsim-slice v5e-8` runs a project's tests on one pod.

pytest imports this in every project, so it imports nothing more until it has been given a slice.
Nor does it import JAX, for which a project's own files may still have settings.
"""

import functools
import os
import sys
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from podsim._sdk.pod import Pod

_POD = pytest.StashKey["Pod"]()
_VARIABLES = ("JAX_PLATFORMS", "PODSIM_ADDRESS", "PODSIM_SLICE")  # Those that name the pod.


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("podsim")
    add = group.addoption
    add("--podsim-slice", metavar="SLICE", help="run JAX on one emulated pod, such as v5e-8")
    add("--podsim-num-slices", metavar="N", type=int, default=1, help="of the pod")
    add("--podsim-chip", metavar="FILE", help="a TOML file of figures for its chips")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """So early, since a conftest.py may ask for JAX's devices as it is imported."""
    options = early_config.known_args_namespace
    if options.podsim_slice and not (options.help or options.version):
        early_config.add_cleanup(functools.partial(_restore, {x: os.getenv(x) for x in _VARIABLES}))
        pod = _start(options.podsim_slice, options.podsim_num_slices, options.podsim_chip)
        early_config.stash[_POD] = pod
        early_config.add_cleanup(lambda: _end(pod))
        if "podsim._jax.attachment" in sys.modules:  # JAX looks for its plugins only once.
            pod.attach()
        _choose(pod)


def _start(name: str, num_slices: int, chip: str | None) -> "Pod":
    """pytest-xdist's workers inherit the variables, and so share the pod."""
    from chip_worker.hardware import HardwareError, parse_slice
    from podsim import _environment
    from podsim._errors import PodsimError
    from podsim._sdk.pod import connect, launch

    try:
        wanted = parse_slice(name, num_slices, chip).to_json()
        if os.environ.get(_environment.SLICE_VARIABLE) == wanted:
            return connect(os.environ.get(_environment.ADDRESS_VARIABLE))
        pod = launch(name, num_slices=num_slices, chip=chip)
    except (HardwareError, PodsimError) as error:
        raise pytest.UsageError(f"--podsim-slice: {error}") from None
    os.environ[_environment.SLICE_VARIABLE] = wanted
    return pod


def _end(pod: "Pod") -> None:
    if "podsim._jax.attachment" in sys.modules:
        pod.attach()  # So that closing lets go of JAX's programs. Each would log an error at exit.
    pod.close()


def _restore(variables: dict[str, str | None]) -> None:
    """For a process that goes on after `pytest.main`."""
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", variables["JAX_PLATFORMS"])


def _choose(pod: "Pod") -> None:
    from podsim import _environment

    _environment.prepare(pod.address)
    os.environ[_environment.ADDRESS_VARIABLE] = pod.address
    os.environ["JAX_PLATFORMS"] = _environment.PLATFORMS
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", _environment.PLATFORMS)


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Many a conftest.py chooses JAX's CPU devices. The option counts for more."""
    if pod := collector.config.stash.get(_POD, None):
        _choose(pod)


def pytest_collection_finish(session: pytest.Session) -> None:
    if pod := session.config.stash.get(_POD, None):
        _choose(pod)
        if (jax := sys.modules.get("jax")) and jax.default_backend() != "tpu":
            pod.attach()


def pytest_report_header(config: pytest.Config) -> list[str]:
    pod = config.stash.get(_POD, None)
    return [f"podsim: {config.option.podsim_slice} at {pod.address}"] if pod else []


@pytest.fixture(scope="session")
def podsim_pod(pytestconfig: pytest.Config) -> "Pod":
    """The shared pod, for its jobs and faults. Without --podsim-slice, the test is skipped."""
    if _POD not in pytestconfig.stash:
        pytest.skip("needs a pod: give pytest --podsim-slice v5e-8")
    return pytestconfig.stash[_POD]
