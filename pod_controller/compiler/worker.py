"""The compiler's process. XLA aborts on a failed check, and must not take the controller along.

Requests come on stdin and replies leave on stdout, each after its length.
"""

import gc
import os
import sys

from chip_worker.errors import PodError
from chip_worker.hardware import Slice
from chip_worker.ir import layouts
from chip_worker.ops import arithmetic
from pod_controller.compiler import pipeline
from pod_controller.compiler.frontend import reader
from pod_controller.compiler.process import LENGTH
from pod_proto.compiler_pb2 import Compiled, CompileReply, CompileRequest


def compile_program(request: CompileRequest) -> Compiled:
    slice_ = Slice.from_json(request.slice)
    with layouts.tiling_of(slice_):
        compiled, imported = reader.read_program(request)
        # What a pass folds is what a chip gives.
        with arithmetic.computing(is_ieee=compiled.is_ieee):
            pipeline.complete(compiled, imported, slice_)
    return compiled


def _answer(request: CompileRequest) -> CompileReply:
    if not request.module:
        return CompileReply()  # The controller is asking whether this process is up.
    try:
        return CompileReply(compiled=compile_program(request))
    except Exception as error:
        return CompileReply(failure=PodError.wrap(error, "while compiling").to_proto())


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # So that a stray print corrupts nothing.
    # Passes make millions of small objects and few cycles, and JAX's own objects never go.
    gc.freeze()
    gc.set_threshold(100_000)
    while header := sys.stdin.buffer.read(LENGTH.size):
        request = CompileRequest.FromString(sys.stdin.buffer.read(*LENGTH.unpack(header)))
        data = _answer(request).SerializeToString()
        replies.write(LENGTH.pack(len(data)))
        replies.write(data)
        replies.flush()


if __name__ == "__main__":
    main()
