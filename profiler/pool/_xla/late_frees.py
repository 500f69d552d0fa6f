"""On the CPU, a call whose arguments aren't ready runs on another of XLA's threads, which frees
its working memory only a moment after its results are ready."""

import time
from collections.abc import Callable

_TIMEOUT_SECONDS, _SHORT_TIMEOUT_SECONDS, _POLL_SECONDS = 0.2, 0.02, 2e-5


def wait_until(is_freed: Callable[[], bool], *, short_timeout: bool = False) -> bool:
    """Polls until `is_freed`. Returns False if that timed out."""
    deadline = time.monotonic() + (_SHORT_TIMEOUT_SECONDS if short_timeout else _TIMEOUT_SECONDS)
    while not is_freed() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_freed()
