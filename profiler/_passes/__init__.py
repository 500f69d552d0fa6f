"""The compiler's passes. Each is a pure function, and none touches a device."""

from .emit import emit
from .fuse import group_into_nodes
from .order import order_for_memory
from .overlap import overlap_copies
from .pipeline import POLICIES, Planner, Policy, check_policy
from .prune import keep_what_fits, last_chances_to_recompute
from .remat import Heuristic, evict_to_fit
from .respell import OTHER_PICKS, ops_to_compile
from .simplify import open_branches, select_among_branches
from .workspace import Algorithms, convolution_key, find_algorithms

__all__ = [
    "OTHER_PICKS",
    "POLICIES",
    "Algorithms",
    "Heuristic",
    "Planner",
    "Policy",
    "check_policy",
    "convolution_key",
    "emit",
    "evict_to_fit",
    "find_algorithms",
    "group_into_nodes",
    "keep_what_fits",
    "last_chances_to_recompute",
    "open_branches",
    "ops_to_compile",
    "order_for_memory",
    "overlap_copies",
    "select_among_branches",
]
