"""What a kind of training must provide for `run_job` to run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from .._models import State
from .budget import MemoryOptions
from .checkpoint import Checkpoint

Step = Callable[..., tuple[Any, Any]]
Test = Callable[[Checkpoint], dict[str, Any]]
"""Tests a checkpoint, and returns the fields to add to the summary."""


class Job(ABC):
    """A model with its data, and the way that its steps are run."""

    abstract_state: State
    step_plan: Callable[[], Any] | None = None
    """Gives the training step's plan. `plan` sets it, unless `summary_fields` has its totals."""

    @abstractmethod
    def initial_state(self) -> State: ...

    @abstractmethod
    def plan(self, memory: MemoryOptions) -> tuple[Step, Test | None]:
        """Plans the training step and the test within one budget, which becomes the pool's limit.

        Of several processes, only the first has a test.
        """

    @abstractmethod
    def batches(self, steps: range) -> Iterable[tuple[Any, ...]]:
        """The steps' batches. Each depends only on the settings and its step's number."""

    def place(self, state: State, memory: MemoryOptions) -> Any:
        """Turns a state in NumPy into what the step takes."""
        return memory.place(state)

    def gather(self, placed: Any) -> State | None:
        """The inverse of `place`, for a checkpoint. It is None in a process that writes none."""
        return placed

    def summary_fields(self, peak_bytes: int | None) -> dict[str, Any]:
        """What the job adds to the summary after training, given the measured peak."""
        return {}
