"""Runs a user's script, in a process of its own, against a pod."""

import contextlib
import importlib.machinery
import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

from podsim import _environment, _folders, _plugin
from podsim._controller import Controller, say
from podsim._errors import PodsimError

_PATIENCE_SECONDS = 3


def command(target: str, arguments: list[str], is_module: bool) -> list[str]:
    """Python's arguments."""
    _check_exists(target, is_module)
    return ["-m" if is_module else "--", target, *arguments]


def _check_exists(target: str, is_module: bool) -> None:
    """Finds a mistyped name before the user has waited for a pod."""
    if not is_module:
        if not Path(target).exists():
            raise PodsimError(
                f"There is no script {target!r} in {Path.cwd()}. For a module, use -m."
            )
        return
    top = target.partition(".")[0]
    is_here = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
    if not (top and (is_here or top in sys.modules or importlib.util.find_spec(top))):
        raise PodsimError(f"There is no module {target!r}. For a script's path, leave out -m.")


def run(arguments: list[str], controller: Controller) -> int:
    """Runs `python ARGUMENTS` and returns its exit status, as a shell would give it."""
    listening, telling = os.pipe()  # See `_startup.sitecustomize`.
    environment = _script_environment(controller.address) | {"PODSIM_COMMAND_PIPE": str(listening)}

    if controller.max_steps:
        environment[_plugin.SYNCHRONOUS_VARIABLE] = "1"

    def stop() -> None:
        os.write(telling, b".")

    controller.on_step_limit = stop
    script = subprocess.Popen([sys.executable, *arguments], env=environment, pass_fds=[listening])
    # The pod must outlive the script, which may want to save a checkpoint when it is told to stop.
    signal.signal(signal.SIGTERM, lambda number, _: script.send_signal(number))
    try:
        script.wait()
    except KeyboardInterrupt:
        _interrupt(script)
    return script.returncode if script.returncode >= 0 else 128 - script.returncode


def _interrupt(script: subprocess.Popen[bytes]) -> None:
    try:
        # A terminal sends Ctrl-C to the script as well. Any other sender may have missed it.
        if not _is_in_foreground() and not _ends_within(script, 1):
            script.send_signal(signal.SIGINT)
        if not _ends_within(script, _PATIENCE_SECONDS):
            say("waiting for the script to stop. Press Ctrl-C again to kill it.")
        script.wait()
    except KeyboardInterrupt:
        script.kill()
        script.wait()


def _ends_within(script: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        script.wait(seconds)
    return script.returncode is not None


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _script_environment(address: str) -> dict[str, str]:
    environment = dict(os.environ)
    _environment.prepare(environment)
    environment.pop(_folders.TOKEN_VARIABLE, None)  # It would be some other pod's.
    paths = [str(Path(__file__).parent / "_startup"), environment.get("PYTHONPATH", "")]
    return environment | {
        "JAX_PLATFORMS": _environment.PLATFORMS,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        _plugin.ADDRESS_VARIABLE: address,
    }
