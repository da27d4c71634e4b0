"""Which versions of torch have been tested, and which of them get each patch. CONTRIBUTING.md says how to add one."""

import warnings

import torch

TESTED = (2, 11), (2, 13), (2, 14)
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# Each patch of torch's own code, and the first version that does without it. None: the newest that was tested still
# needs it, and so later ones get it too. tests/test_torch_canaries.py shows when that stops being so.
PATCHES: dict[str, tuple[int, int] | None] = {
    "keep casts": (2, 13),
    "torch's own search": (2, 13),
    "keep loop order": (2, 14),
    "no cumsum shortcut": (2, 14),
    "keep layout conversions": (2, 14),
    "unpack 16-bit additions": None,
    "check the code cache": None,
    "unary operators under Dynamo": None,
}


def needs(patch: str) -> bool:
    return (mended := PATCHES[patch]) is None or mended > VERSION


def warn_if_untested() -> None:
    if VERSION not in TESTED:
        tested = ", ".join(f"{major}.{minor}" for major, minor in TESTED)
        warnings.warn(
            f"funczoo relies on private parts of torch, and has been tested with {tested}, but not with "
            f"{torch.__version__}. Install one of those, or check compiled results with jit(check=True) or --check.",
            stacklevel=2,
        )
