"""Reads JAX's names for operations, such as `transpose(jvp(Net))/Dense_0/dot_general`."""

import re
from functools import lru_cache

from .format import Role

_TRANSFORMED = re.compile(r"\b(?:jit|jvp|transpose|vmap)\(([^()]*)\)")
_PLUMBING = re.compile(
    r"|while|body|cond|branch_\d+_fun|closed_call|eval_jaxpr|checkpoint|rematted_computation"
    r"|custom_[jv][vj]p_call|shoehorn_(fit|kept|dropped|recomputed|offloaded|prefetched)"
)


@lru_cache(4096)
def plain_scope(name_stack: str) -> str:
    """The user's named scopes, modules and inner jitted functions."""
    count = 1
    while count:
        name_stack, count = _TRANSFORMED.subn(r"\1", name_stack)
    return "/".join(part for part in name_stack.split("/") if not _PLUMBING.fullmatch(part))


def role_of(name_stack: str) -> Role:
    if "transpose(" in name_stack:
        return "activation" if "rematted_computation" in name_stack else "gradient"
    return "activation" if "jvp(" in name_stack else "other"
