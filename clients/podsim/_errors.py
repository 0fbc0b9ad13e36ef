class PodsimError(RuntimeError):
    """A pod could not be started or reached, it refused a request, or a job did not succeed."""

    __module__ = "podsim"


class Unreachable(PodsimError):
    """The pod did not answer."""
