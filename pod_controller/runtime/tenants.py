"""Who may open a session on the pod, and the sessions that are open, of every protocol."""

import contextlib
import hmac
from collections.abc import Callable, Iterator
from typing import NamedTuple

from chip_worker.errors import Code, PodError
from pod_controller.runtime.callbacks import Callbacks
from pod_controller.runtime.runtime import Runtime
from pod_controller.runtime.session import Session
from pod_proto import channels


class _Tenant(NamedTuple):
    """A script that has its turn, or else all clients that take none."""

    runtime: Runtime
    warn: Callable[[str], None]


class _Opening(NamedTuple):
    job: str
    client: str
    on_close: Callable[[], None]


class Tenants:
    def __init__(self, runtime: Runtime, token: str, warn: Callable[[str], None]) -> None:
        """`runtime` and `warn` are for the clients that name no job."""
        self.sessions_opened = 0
        self._token = token
        self._by_job = {"": _Tenant(runtime, warn)}
        self._sessions: dict[Session, _Opening] = {}
        self._callbacks: dict[str, Callbacks] = {}  # By the name that the client gave.

    @contextlib.contextmanager
    def admitting(self, job: str, runtime: Runtime, warn: Callable[[str], None]) -> Iterator[None]:
        """Sessions that name `job` are served within this block, and closed after it."""
        self._by_job[job] = _Tenant(runtime, warn)
        try:
            yield
        finally:
            del self._by_job[job]
            for session, opening in list(self._sessions.items()):
                if opening.job == job:
                    self.close(session)

    def check(self, token: bytes) -> None:
        if not hmac.compare_digest(token, self._token.encode()):
            raise PodError(Code.UNAUTHENTICATED, channels.WRONG_TOKEN)

    def runtime_of(self, job: str) -> Runtime:
        if job not in self._by_job:
            raise PodError(Code.FAILED_PRECONDITION, f"The turn of job {job} on this pod is over.")
        return self._by_job[job].runtime

    def open(self, token: bytes, job: str, client: str, on_close: Callable[[], None]) -> Session:
        """`on_close` is called once, whether the caller closes the session or its job ends."""
        self.check(token)
        session = Session(self.runtime_of(job), self._by_job[job].warn)
        self._sessions[session] = _Opening(job, client, on_close)
        self._callbacks[client] = session.callbacks
        self.sessions_opened += 1
        return session

    def close(self, session: Session) -> None:
        if opening := self._sessions.pop(session, None):
            self._callbacks.pop(opening.client, None)
            session.close()
            opening.on_close()

    def callbacks(self, client: str) -> Callbacks:
        if client not in self._callbacks:
            raise PodError(Code.NOT_FOUND, "This client has no live session.")
        return self._callbacks[client]
