class PodsimError(RuntimeError):
    """A pod could not be started or reached."""

    __module__ = "podsim"
