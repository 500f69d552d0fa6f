"""A classifier's run on Ray: workers that work out gradients, and servers that apply them."""

from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from .. import _train
from .._memory import Memory
from .._start import Options


@dataclass(frozen=True)
class Crew:
    workers: int
    servers: int | None
    staleness: int | None
    ray_address: str | None


def train(crew: Crew, options: Options, memory: Memory) -> dict[str, Any]:
    if not find_spec("ray"):
        raise ValueError("--workers needs Ray.\nInstall it with pip install 'jax-shoehorn[async]'.")
    from ._job import Served

    with ExitStack() as stack:
        return _train.train(options, memory, lambda *start: Served(crew, stack, *start))
