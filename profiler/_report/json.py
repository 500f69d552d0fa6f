"""Turns whatever a user notes into JSON values."""

import dataclasses
import json
import math
import numbers
from collections import deque
from collections.abc import Mapping, Set, ValuesView
from typing import Any

import numpy as np

_DEEPEST = 64


def to_json(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """Never raises. What JSON has no form for becomes text, and a number that isn't finite null."""
    # Nearly all values are these, in lists of up to millions.
    if type(value) in (int, float) and abs(value) < 2**63:
        return value
    if id(value) in parents or len(parents) > _DEEPEST:
        return "..."
    try:
        return _convert(value, (*parents, id(value)))
    # This runs the value's own code. A JAX array that was donated raises, for one.
    except Exception:
        return _text(value)


def free_key(key: str, taken: Mapping[str, Any]) -> str:
    while key in taken:
        key += "_"
    return key


def _convert(value: Any, parents: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Integral):
        # Raises for more digits than `json` would write.
        return int(str(int(value)))
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, numbers.Complex):
        return _text(value)
    if isinstance(value, type):
        is_dtype = issubclass(value, np.generic) or hasattr(value, "dtype")
        return np.dtype(value).name if is_dtype else _text(value)
    if hasattr(value, "tolist"):
        return to_json(value.tolist(), parents)
    if isinstance(value, list | tuple | deque | ValuesView):
        return [to_json(item, parents) for item in value]
    if isinstance(value, Set):
        items = [to_json(item, parents) for item in value]
        return sorted(items, key=lambda item: (0, item) if type(item) is int else (1, str(item)))
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, Mapping):
        return _text(value)
    converted: dict[str, Any] = {}
    for key, item in value.items():
        name = to_json(key, parents)
        name = name if isinstance(name, str) else json.dumps(name)
        converted[free_key(name, converted)] = to_json(item, parents)
    return converted


def _text(value: Any) -> str:
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__} that can't be read>"
