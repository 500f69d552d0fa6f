"""Trains any `Job` under a budget: the loop, checkpoints, resuming, and the run's folder."""

from .budget import MemoryOptions, plan_figures, use_pool
from .checkpoint import Checkpoint, Detection, Settings, load_trained
from .job import Job, Step, Test
from .loop import StoppedError, TrainingLoop
from .options import TrainingOptions, total_steps
from .processes import SINGLE_PROCESS, ProcessGroup
from .resuming import check_unchanged, checkpoint_to_resume, mismatch_error, with_new_length
from .runner import run_job
from .summary import mib_text, run_text

__all__ = [
    "SINGLE_PROCESS",
    "Checkpoint",
    "Detection",
    "Job",
    "MemoryOptions",
    "ProcessGroup",
    "Settings",
    "Step",
    "StoppedError",
    "Test",
    "TrainingLoop",
    "TrainingOptions",
    "check_unchanged",
    "checkpoint_to_resume",
    "load_trained",
    "mib_text",
    "mismatch_error",
    "plan_figures",
    "run_job",
    "run_text",
    "total_steps",
    "use_pool",
    "with_new_length",
]
