"""`fit`: all that touches a device or JAX's dispatch.

A call goes from `api` through `dispatch` to `verify`, which plans and compiles.
"""

from .api import Fitted, executable_of, fit
from .errors import BudgetError
from .every_jit import fit_every_jit, fit_whole_process
from .host_array import HostArray
from .nnx import refusing_lost_updates
from .peers import Peers
from .plan import Plan
from .policy import policy_on
from .request import Constraint, Request

__all__ = [
    "BudgetError",
    "Constraint",
    "Fitted",
    "HostArray",
    "Peers",
    "Plan",
    "Request",
    "executable_of",
    "fit",
    "fit_every_jit",
    "fit_whole_process",
    "policy_on",
    "refusing_lost_updates",
]
