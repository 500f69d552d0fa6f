"""The pool under XLA: `install`, and each device's arenas."""

from .late_frees import wait_until
from .pool import (
    arena_of,
    arenas,
    check_pool_is_possible,
    host_arena_of,
    install,
    install_even_if_late,
    install_when_jax_starts,
    install_where_supported,
    is_installed,
    one_step_at_a_time,
    spill_folder,
)

__all__ = [
    "arena_of",
    "arenas",
    "check_pool_is_possible",
    "host_arena_of",
    "install",
    "install_even_if_late",
    "install_when_jax_starts",
    "install_where_supported",
    "is_installed",
    "one_step_at_a_time",
    "spill_folder",
    "wait_until",
]
