"""Clearing up after a pod. tests/end_to_end/test_safety.py has the whole of it."""

import signal
import subprocess

from pod_controller.server import lifetime


def test_what_a_search_finds_after_the_deadline_is_still_killed(monkeypatch, tmp_path):
    with subprocess.Popen(["sleep", "5"]) as early, subprocess.Popen(["sleep", "5"]) as late:
        searches = iter([[early.pid], [early.pid, late.pid], [late.pid]])
        monkeypatch.setattr(lifetime, "_DEADLINE_SECONDS", -1)
        monkeypatch.setattr(lifetime, "_others_in_session", lambda: next(searches))
        lifetime.clear_up(tmp_path)
        assert early.wait() == late.wait() == -signal.SIGKILL
