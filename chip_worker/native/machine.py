"""LLVM: from a module to machine code for this processor, and from that to a function."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from llvmlite import binding as llvm

_lock = threading.Lock()  # A chip has a thread for each device.


def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )


@functools.cache
def _engine() -> Any:
    llvm.check_jit_execution()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())


def compile_module(text: str) -> bytes:
    """With no fast math, so LLVM neither reorders operations nor fuses a multiply with an add."""
    with _lock, _target() as target, llvm.parse_assembly(text) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_interleaving = False  # They only slow compiling.
        passes = llvm.create_pass_builder(target, tuning)
        passes.getModulePassManager().run(module, passes)
        return bytes(target.emit_object(module))


def load(code: bytes, name: str) -> Callable[..., int]:
    with _lock:
        engine = _engine()
        if not engine.get_function_address(name):
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
        address = engine.get_function_address(name)
    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.py_object)(address)
