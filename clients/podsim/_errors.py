class PodsimError(RuntimeError):
    """A pod could not be started or reached, or a program could not be estimated."""

    __module__ = "podsim"
