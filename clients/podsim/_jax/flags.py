"""Writes a script's flags for the TPU's compiler into its programs, since no libtpu reads them."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

from jax.extend.mlir import ir

from pod_proto import marks

# As Abseil reads them: --name=value, --name value, --name and --noname.
_FLAG = re.compile(r"-*(no(?=xla_))?([^\s=]+)(?:(?:=|\s+(?!-|xla_))(\S*))?")


def mark(module: Any, options: Iterable[tuple[str, Any]]) -> None:
    """With LIBTPU_INIT_ARGS as it stands now. A jit's `compiler_options` override that."""
    flags = {}
    for negation, name, text in _FLAG.findall(os.environ.get("LIBTPU_INIT_ARGS", "")):
        flags[name] = text.strip("'\"") or str(not negation).lower()
    flags |= {name: str(x).lower() if isinstance(x, bool) else str(x) for name, x in options}
    module.operation.attributes[marks.FLAGS] = ir.StringAttr.get(json.dumps(flags), module.context)
