"""The one error that travels from chips and the compiler to the user's program."""

import grpc

from pod_proto import program_pb2

Code = grpc.StatusCode

_CODES_BY_NUMBER = {code.value[0]: code for code in Code}


class PodError(Exception):
    """JAX raises it as a JaxRuntimeError that reads `CODE: message`."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"

    def copy(self) -> "PodError":
        """The same error without a traceback, whose frames would keep arrays alive."""
        return PodError(self.code, self.message)

    def to_proto(self) -> program_pb2.Failure:
        return program_pb2.Failure(code=self.code.value[0], message=self.message)

    @classmethod
    def from_proto(cls, failure: program_pb2.Failure) -> "PodError":
        return cls(_CODES_BY_NUMBER[failure.code], failure.message)

    @classmethod
    def wrap(cls, error: BaseException, doing: str) -> "PodError":
        """A copy of `error` if it is one of ours, or else the report of a fault in podsim."""
        if isinstance(error, PodError):
            return error.copy()
        if isinstance(error, MemoryError):
            return cls(Code.RESOURCE_EXHAUSTED, f"The host ran out of RAM {doing}: {error}")
        return cls(Code.INTERNAL, f"podsim failed {doing}: {type(error).__name__}: {error}")


def unsupported(what: str, source: str) -> PodError:
    return PodError(
        Code.UNIMPLEMENTED,
        f"podsim does not support {what}{used_at(source)}. Express it with other ops, or run that "
        'part on the host: in JAX, under jax.default_device(jax.devices("cpu")[0]).',
    )


def used_at(source: str) -> str:
    return f" at {source}" if source else ""
