"""Where the caches on disk are."""

import os
from pathlib import Path


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "funczoo"
    return Path(os.environ.get("FUNCZOO_CACHE") or default).expanduser()
