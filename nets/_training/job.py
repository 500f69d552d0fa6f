"""What a kind of training must provide for `run_job` to run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from .._models import State
from .budget import MemoryOptions
from .checkpoint import Checkpoint

Step = Callable[..., tuple[Any, Any]]
Test = Callable[[Checkpoint], dict[str, Any]]
"""Gives what it adds to the summary."""


class Job(ABC):
    """A model with its data, and the way that its steps are run."""

    abstract_state: State
    step_plan: Callable[[], Any] | None = None
    """Set by `plan`, unless `notes` has the step's figures."""

    @abstractmethod
    def initial_state(self) -> State: ...

    @abstractmethod
    def plan(self, memory: MemoryOptions) -> tuple[Step, Test | None]:
        """Within one budget, which becomes the pool's limit. Only one process has a test."""

    @abstractmethod
    def batches(self, steps: range) -> Iterable[tuple[Any, ...]]:
        """A step's batch depends on the settings and the step's number alone."""

    def place(self, state: State, memory: MemoryOptions) -> Any:
        """From NumPy, as its step takes it."""
        return memory.place(state)

    def gather(self, placed: Any) -> State | None:
        """For a checkpoint, in the process that writes them."""
        return placed

    def notes(self, peak_bytes: int | None) -> dict[str, Any]:
        """What it adds to the summary once it has trained, with this peak."""
        return {}
