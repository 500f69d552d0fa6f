"""Checks that JSON from a file has the form that its reader relies on."""

import sys
from typing import Any


def matches(value: Any, schema: Any) -> bool:
    """A schema is written like the values that match it.

    `[schema]` is a list of any length, a tuple is a list of those fields, and a dict is an object
    with at least those keys. A set gives alternatives, a range integers, a type its instances, and
    a function those that it is true of. Anything else stands for itself.
    """
    if isinstance(schema, range):
        return type(value) is int and value in schema
    if isinstance(schema, type):
        return isinstance(value, schema)
    if isinstance(schema, list):
        return isinstance(value, list) and all(matches(item, schema[0]) for item in value)
    if isinstance(schema, tuple):
        is_as_long = isinstance(value, list) and len(value) == len(schema)
        return is_as_long and all(map(matches, value, schema))
    if isinstance(schema, dict):
        has_keys = isinstance(value, dict) and value.keys() >= schema.keys()
        return has_keys and all(matches(value[key], part) for key, part in schema.items())
    if isinstance(schema, set):
        return any(matches(value, alternative) for alternative in schema)
    return schema(value) if callable(schema) else value == schema


def is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def is_amount(value: Any) -> bool:
    """A size, a count or a time."""
    return isinstance(value, int | float) and 0 <= value < 2**63
