"""Finds a model's `config.json`, or the preset that stands for one."""

import json
import os
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from chip_worker.hardware import brief, read_configuration
from podsim._errors import PodsimError
from podsim.models._config import Config
from podsim.models._families import config_of

_LARGEST_FILE = 4 << 20

PRESETS = tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text())
_ALIASES = PRESETS.pop("aliases")


def load_config(model: str | os.PathLike[str]) -> Config:
    """A preset such as `llama3-70b`, or a Hugging Face `config.json` or its folder.

    Raises:
        PodsimError: There is no such model, or the reference transformer cannot express it.
    """
    name = str(model).lower().replace("llama3.1", "llama3")
    if (name := _ALIASES.get(name, name)) in PRESETS:
        return config_of(PRESETS[name], name)
    file = Path(model)
    try:
        file = file / "config.json" if file.is_dir() else file
        # It tells UTF-16 and byte-order marks by itself.
        fields = json.loads(read_configuration(file, _LARGEST_FILE), object_pairs_hook=_unrepeated)
    except OSError as error:
        raise PodsimError(
            f"Cannot read {file}: {error.strerror}. A model is a config.json or its folder, and "
            f"not its weights, or else one of {', '.join(PRESETS)}."
        ) from None
    except ValueError as error:
        raise PodsimError(f"{file} is not valid JSON: {error}.") from None
    except RecursionError:
        raise PodsimError(
            f"{file} is nested hundreds of levels deep. Give a Hugging Face config.json."
        ) from None
    if not isinstance(fields, dict):
        raise PodsimError(f"{file} must hold a JSON object, as a Hugging Face config.json does.")
    return config_of(fields, str(file))


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last of two values, though a user may have added the first."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f"{brief(key)} is both {brief(fields[key])} and {brief(value)}")
    return fields
