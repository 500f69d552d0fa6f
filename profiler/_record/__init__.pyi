from .alone import run_alone
from .api import profile
from .limits import Limits
from .new_run import NewRun
from .recorder import is_recording, labelling, note_device, open_recorder, planning
from .sources import is_own_file, own_packages, stack_of
from .steps import LazyRequests, Row, StepFacts, note_fitted

__all__ = [
    "LazyRequests",
    "Limits",
    "NewRun",
    "Row",
    "StepFacts",
    "is_own_file",
    "is_recording",
    "labelling",
    "note_device",
    "note_fitted",
    "open_recorder",
    "own_packages",
    "planning",
    "profile",
    "run_alone",
    "stack_of",
]
