"""The settings of XLA's own GPU allocator that would be lost when the pool replaces it."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

import jax

_OPTIONS = "jax_pjrt_client_create_options"
# "0.5" is a cap. "0.5-0.8" and "0.5+" start at a half, and may grow to 0.8 and to all.
_RANGE_DASH = re.compile(r"(?<=[\d. ])-")


def check_gpu_settings() -> None:
    """Raises for the settings that the pool can't honour."""
    if os.environ.get("TF_FORCE_UNIFIED_MEMORY", "").lower() in ("1", "true"):
        raise ValueError(
            "TF_FORCE_UNIFIED_MEMORY is set, and the pool has no unified memory: its arrays can't "
            "spill from the GPU to the host by themselves.\n"
            "Unset it. To use the host's memory, give the step to fit, which offloads to it."
        )
    if (allocator := _client_options().get("allocator", "cuda_async")) != "cuda_async":
        raise ValueError(
            f"{_OPTIONS} asks for the allocator {allocator!r}, which the pool can't go under.\n"
            "Take that option out."
        )


def memory_fraction() -> float | None:
    """The share of each GPU's total memory that the program has capped itself at, if any.

    The pool goes under XLA's `cuda_async`, for which this is only the most that it keeps for reuse.
    """
    options = _client_options()
    # In XLA's order of precedence. JAX itself refuses the two variables together.
    settings = {
        f"memory_fraction_policy in {_OPTIONS}": options.get("memory_fraction_policy", ""),
        f"memory_fraction in {_OPTIONS}": options.get("memory_fraction", ""),
        "XLA_CLIENT_MEM_FRACTION": os.environ.get("XLA_CLIENT_MEM_FRACTION", ""),
        "XLA_PYTHON_CLIENT_MEM_FRACTION": os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", ""),
    }
    for name, value in settings.items():
        if value != "":
            fraction = _parse_fraction(name, str(value).strip())
            return fraction if fraction < 1 else None
    return None


def _parse_fraction(name: str, text: str) -> float:
    try:
        fraction = 1.0 if text.endswith("+") else float(_RANGE_DASH.split(text)[-1])
    except ValueError:
        fraction = math.nan
    if not fraction > 0:
        raise ValueError(
            f"{name} is {text!r}, which is no share of a GPU's memory.\n"
            "Give a number above 0, such as 0.5, or unset it."
        )
    return fraction


def _client_options() -> Mapping[str, Any]:
    options = getattr(jax.config, _OPTIONS) or {}
    if isinstance(options, str):
        return dict(option.partition(":")[::2] for option in options.split(";"))
    return options
