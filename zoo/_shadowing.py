"""Importing this fails clearly if a file of the user's takes the place of `parallel` or `layers`."""

import importlib.util
import os

# `parallel` has this check for `layers`, but cannot be asked about itself.
_spec = importlib.util.find_spec("parallel")
_folders = list((_spec and _spec.submodule_search_locations) or ())
if _spec and not any(os.path.isdir(os.path.join(folder, "_sharding")) for folder in _folders):
    raise ImportError(
        f"{_folders[0] if _folders else _spec.origin} hides funczoo's package `parallel`, since Python finds it first. "
        "Rename it, or move it into a package of your own."
    )

import parallel  # noqa: E402, F401
