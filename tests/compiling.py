"""Compiling Triton's kernels for a GPU that is not there, in a process that has no interpreter."""

import os
import subprocess
import sys

PRELUDE = """
import types, torch, triton

target = triton.backends.compiler.GPUTarget("cuda", {capability}, 32)
triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
))
run = triton.JITFunction.run

def compile_only(*args, warmup, **options):
    kernel = run(*args, warmup=True, **options)
    print({shown})

triton.JITFunction.run = compile_only
"""


def launched(code, capability=90, shown="kernel.metadata.shared"):
    """The expression `shown`, as text, for each kernel that the code would launch."""
    command = [sys.executable, "-c", PRELUDE.format(capability=capability, shown=shown) + code]
    return subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True, timeout=300).split()
