"""Importing this fails clearly if a file of the user's takes the place of `layers`."""

import importlib.util
import os

_spec = importlib.util.find_spec("layers")
_folders = list((_spec and _spec.submodule_search_locations) or ())
if _spec and not any(os.path.isdir(os.path.join(folder, "_masks")) for folder in _folders):
    raise ImportError(
        f"{_folders[0] if _folders else _spec.origin} hides funczoo's package `layers`, since Python finds it first. "
        "Rename it, or move it into a package of your own."
    )
