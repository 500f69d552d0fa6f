"""`fit`: all that touches a device or JAX's dispatch."""

from .api import Fitted, fit
from .dispatch import Request, executable_of
from .errors import BudgetError
from .host_array import HostArray
from .nnx import refusing_lost_updates
from .peers import Peers
from .plan import Plan

__all__ = [
    "BudgetError",
    "Fitted",
    "HostArray",
    "Peers",
    "Plan",
    "Request",
    "executable_of",
    "fit",
    "refusing_lost_updates",
]
