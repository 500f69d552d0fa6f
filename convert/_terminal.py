"""What the commands say on standard error while they work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_QUIET_SECONDS = 0.5


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr, flush=True)


@contextmanager
def progress(
    total: int | None, unit: str = " images", done: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a progress bar.

    The bar appears after half a second, so that short work doesn't pay for importing tqdm.
    """
    due, bar = time.monotonic() + _QUIET_SECONDS, None

    def advance(count: int) -> None:
        nonlocal done, bar
        done += count
        if bar is not None:
            bar.update(count)
        elif time.monotonic() > due and sys.stderr.isatty():
            from tqdm import tqdm

            bar = shown.enter_context(
                tqdm(total=total, initial=done, unit=unit, unit_scale=True, leave=False)
            )

    with ExitStack() as shown:
        yield advance
