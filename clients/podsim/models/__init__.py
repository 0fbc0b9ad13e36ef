"""A reference transformer, in ordinary JAX that trains on a pod or on any other backend."""

from podsim.models._config import Config, load_config
from podsim.models._training import Trainer

__all__ = ["Config", "Trainer", "load_config"]
