"""Retry a request that the Hub refuses as one too many (429), as when all the ranks of a job start at once."""

import random
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

T = TypeVar("T")

_PATIENCE = 360  # seconds in all; the Hub counts requests in windows of five minutes
_MOST_RETRIES = 8


def retried(request: Callable[[], T]) -> T:
    waited = 0.0
    for attempt in range(_MOST_RETRIES):
        try:
            return request()
        except Exception as error:  # the classes depend on the HTTP library behind the client's version
            if (response := _refusal(error)) is None:
                raise
            seconds = _asked_for(response.headers, default=2**attempt)
            if (waited := waited + seconds) > _PATIENCE:
                raise
        print(f"The Hub has had too many requests. Trying again in {seconds:.0f} s.", file=sys.stderr)
        time.sleep(seconds * random.SystemRandom().uniform(1, 1.2))  # so that the ranks do not return together
    return request()


def is_rate_limit(error: BaseException) -> bool:
    return _refusal(error) is not None


def _refusal(error: BaseException | None) -> Any:
    """The response with 429 behind an error, or None."""
    while error is not None:
        if getattr(response := getattr(error, "response", None), "status_code", None) == 429:
            return response
        error = error.__cause__
    return None


def _asked_for(headers: Any, default: float) -> float:
    """In seconds. Retry-After has those or a date, and the Hub's own RateLimit has them after "t="."""
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    reset = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else default
