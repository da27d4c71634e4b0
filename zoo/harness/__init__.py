"""A back end for lm-evaluation-harness. See docs/evaluation.md."""

import importlib.util as _util

if _util.find_spec("lm_eval") is None:
    raise ImportError("zoo.harness needs lm-evaluation-harness. Run: pip install lm-eval")

from zoo.harness._backend import LM

__all__ = ["LM"]
