"""Writes a script's flags for the TPU's compiler into its programs, since no libtpu reads them."""

import json
from collections.abc import Iterable
from typing import Any

from jax.extend.mlir import ir

from pod_proto import marks
from podsim import _environment


def mark(module: Any, options: Iterable[tuple[str, Any]]) -> None:
    """With LIBTPU_INIT_ARGS as it stands now. A jit's `compiler_options` override that."""
    flags = _environment.compiler_flags()
    flags |= {name: str(x).lower() if isinstance(x, bool) else str(x) for name, x in options}
    module.operation.attributes[marks.FLAGS] = ir.StringAttr.get(json.dumps(flags), module.context)
