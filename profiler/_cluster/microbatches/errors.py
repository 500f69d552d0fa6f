"""The refusal of a step whose microbatches wouldn't give one device's results."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..._ir import Op, Value

USE_A_MESH = "Or shard its arguments over a mesh, and give it to fit."


class UnsplittableError(ValueError):
    loop: Op | None = None
    """The outermost loop or branch that holds the cause, which may go once that is inlined."""
    output: Value | None = None
    """That loop's output, if the cause is a sum that it returns."""

    @classmethod
    def because(cls, reason: str, mend: str) -> "UnsplittableError":
        return cls(f"This step can't be split: {reason}.\n{mend}")


@contextmanager
def inside(loop: Op) -> Iterator[None]:
    try:
        yield
    except UnsplittableError as error:
        error.loop, error.output = loop, None
        raise
