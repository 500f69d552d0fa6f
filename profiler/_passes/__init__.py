"""The compiler's passes. Each is a pure function, and none touches a device.

Start with `pipeline.py`, which runs them in order, and `planner.py`, which searches over their
choices.
"""

from .attention import fuse_attention
from .emit import emit_jaxpr
from .estimate import estimate_costs
from .fuse import fusion_groups
from .packing import packed_need
from .planner import POLICIES, Planner, Policy, check_policy
from .retune import LEANER_ALGORITHMS, ops_to_compile
from .segments import rows_of
from .simplify import select_among_branches
from .workspace import Kernel, Kernels, kernel_key

__all__ = [
    "LEANER_ALGORITHMS",
    "POLICIES",
    "Kernel",
    "Kernels",
    "Planner",
    "Policy",
    "check_policy",
    "emit_jaxpr",
    "estimate_costs",
    "fuse_attention",
    "fusion_groups",
    "kernel_key",
    "ops_to_compile",
    "packed_need",
    "rows_of",
    "select_among_branches",
]
