"""Starts an asynchronous run, after checking that Ray is installed."""

from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from ..._classification import train_classifier
from ..._training import MemoryOptions, TrainingOptions
from .options import WorkerOptions


def train_asynchronously(
    workers: WorkerOptions, options: TrainingOptions, memory: MemoryOptions
) -> dict[str, Any]:
    if not find_spec("ray"):
        raise ValueError("--workers needs Ray.\nInstall it with pip install 'jax-shoehorn[async]'.")
    from .job import ParameterServerJob

    with ExitStack() as stack:
        return train_classifier(
            options, memory, lambda *start: ParameterServerJob(workers, stack, *start)
        )
