"""Importing this lets Inductor compile the kernels on which Triton 3.6's pass that removes layout conversions fails.

It fails on some sums whose results are both stored and used again, as in a norm's second order. Such a kernel is
compiled again without that pass, and then moves more through shared memory. Each of Inductor's kernels imports this.
"""

import threading
import warnings
from typing import Any

from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton._C.libtriton import passes

_RETRYING: set[int] = set()  # by thread, since others compile our own kernels meanwhile
_compile, _add_pass = CachingAutotuner._precompile_config, passes.ttgpuir.add_remove_layout_conversions


def _compile_or_retry(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
    try:
        return _compile(kernel, *args, **kwargs)
    except RuntimeError as error:
        if "PassManager::run failed" not in str(error):
            raise
    _RETRYING.add(threading.get_ident())
    try:
        compiled = _compile(kernel, *args, **kwargs)
    finally:
        _RETRYING.remove(threading.get_ident())
    warnings.warn("Triton's error above does no harm: that kernel was compiled again, in a slower form.", stacklevel=1)
    return compiled


CachingAutotuner._precompile_config = _compile_or_retry  # type: ignore[method-assign, assignment]
passes.ttgpuir.add_remove_layout_conversions = lambda manager: threading.get_ident() in _RETRYING or _add_pass(manager)
