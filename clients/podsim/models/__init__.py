"""A reference transformer, in ordinary JAX that trains and serves on a pod or on the CPU."""

from podsim.models._config import Config
from podsim.models._files import load_config
from podsim.models._serving import Server
from podsim.models._training import Trainer

__all__ = ["Config", "Server", "Trainer", "load_config"]
