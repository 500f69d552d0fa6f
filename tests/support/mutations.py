"""Damages JSON at a random place, in ways that still parse and in ways that don't."""

import copy
import json

DAMAGE = [
    *("null", "true", "-1", "0", "0.5", "4294967296", "1e308", "1e999", "-1e999", "NaN"),
    *("9" * 30, "9" * 400, "9" * 5000, '""', '"text"', '"\\ud800\\u001b"', '"step"', '"stage"'),
    *("[]", "[[]]", '["text"]', "[null]", "{}", '{"row": 99999}', "", "]"),
    *("[" * depth + "]" * depth for depth in (400, 100_000)),
]
_MARK = "the damaged place"


def mutated(value, rng, within=None):
    """Its text, with one of its values replaced or gone. `within` is the key to start from."""
    parent = value = copy.deepcopy(value)
    key = within or _any_key(parent, rng)
    while parent[key] and isinstance(parent[key], list | dict) and rng.random() < 0.75:
        parent = parent[key]
        key = _any_key(parent, rng)
    if rng.random() < 0.1:
        del parent[key]
    else:
        parent[key] = _MARK
    return json.dumps(value).replace(f'"{_MARK}"', rng.choice(DAMAGE))


def _any_key(container, rng):
    return rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
