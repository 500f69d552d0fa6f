"""`fit` as one program: all that touches a device or JAX's dispatch."""

from .api import fit
from .errors import BudgetError
from .nnx import refuse_opaque_objects, refusing_lost_updates

__all__ = ["BudgetError", "fit", "refuse_opaque_objects", "refusing_lost_updates"]
