"""Runs the Python functions that a program on the pod calls, such as `jax.debug.print`."""

import atexit
import contextlib
import queue
import sys
import threading
import weakref

import grpc
import jax
import numpy as np

from pod_proto import channels
from pod_proto.program_pb2 import Callback
from podsim._connection.client import Client
from podsim._errors import PodsimError
from podsim._jax import patches


class _Lease:
    """It lives for as long as JAX has a program that calls a function."""


class Callbacks:
    def __init__(self, client: Client, name: str) -> None:
        self.name = name  # It ties the stream to JAX's session.
        self._client = client
        self._answers: queue.SimpleQueue[Callback | None] = queue.SimpleQueue()
        self._listener: threading.Thread | None = None
        self._functions: dict[int, patches.HostFunction] = {}

    def adopt(self, number: int, function: patches.HostFunction) -> object:
        """A run can outlive what this returns, so only the pod can say when to let go."""
        self._start()
        self._functions[number], lease = function, _Lease()
        weakref.finalize(lease, self._answers.put, Callback(function=number, is_unused=True))
        return lease

    def _start(self) -> None:
        if not self._listener:
            self._listener = threading.Thread(target=self._listen, name="callbacks", daemon=True)
            self._listener.start()
            atexit.register(self.stop)

    def stop(self) -> None:
        """Unless an error is on its way out, what has been dispatched gets to print first."""
        if not self._listener:
            return
        atexit.unregister(self.stop)
        if not sys.exception():
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # JAX has logged it.
                jax.effects_barrier()
        self._answers.put(None)
        self._listener.join()
        self._listener = None
        self._functions.clear()

    def _listen(self) -> None:
        self._answers.put(Callback(client=self.name))
        answers = iter(self._answers.get, None)
        with contextlib.suppress(PodsimError):  # The pod has gone, which JAX reports itself.
            for call in self._client.stream(self._client.stub.ServeCallbacks, answers):
                if call.is_unused:
                    del self._functions[call.function]
                    continue
                # Devices' calls may wait for each other, as in Pallas's TPU interpreter.
                threading.Thread(target=self._answer, args=(call,), daemon=True).start()

    def _answer(self, call: Callback) -> None:
        answer = Callback(id=call.id)
        try:
            arguments = [
                np.frombuffer(x.data, x.type.dtype).reshape(x.type.shape) for x in call.arrays
            ]
            for result in map(np.asarray, self._functions[call.function](*arguments)):
                kind = {"dtype": result.dtype.name, "shape": result.shape}
                answer.arrays.add(type=kind, data=result.tobytes())
        except BaseException as error:
            answer.failure.code = grpc.StatusCode.UNKNOWN.value[0]
            answer.failure.message = channels.fit_error(f"{type(error).__name__}: {error}")
        self._answers.put(answer)
