"""The hardware that a step is split for, as its TOML file describes it."""

import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .._ir import HARDWARE, Hardware
from .._sizes import parse_size

Description = str | os.PathLike[str] | Mapping[str, Any]

_MOST_DEVICES = 1 << 16
_MOST_FILE_BYTES = 1 << 20
_COUNTS = "nodes", "devices_per_node"
_USUAL_FLOPS_PER_BYTE = 80
_LEAST_RATE, _MOST_RATE = 1e-9, 1e9


@dataclass(frozen=True, kw_only=True)
class Cluster:
    nodes: int
    devices_per_node: int
    device_memory: int
    device_tflops: float
    intra_node_gb_per_s: float
    """The bandwidth between two devices of a node."""
    inter_node_gb_per_s: float
    """The bandwidth from a node to the others, which its devices share."""
    host_gb_per_s: float | None = None
    device_gb_per_s: float | None = None
    """The bandwidth of a device's own memory."""

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def hardware(self) -> Hardware:
        flops = 1e12 * self.device_tflops
        in_proportion = flops / _USUAL_FLOPS_PER_BYTE
        return replace(
            HARDWARE["gpu"],
            flops_per_second=flops,
            # The user's figure is for the step's own types.
            narrow_speedup=1,
            bytes_per_second=1e9 * self.device_gb_per_s if self.device_gb_per_s else in_proportion,
            copy_bytes_per_second=1e9 * (self.host_gb_per_s or 0),
        )


def read_cluster(description: Description) -> Cluster:
    if isinstance(description, Mapping):
        return _checked(description, "The cluster")
    path = Path(description)
    if path.stat().st_size > _MOST_FILE_BYTES:
        raise ValueError(f"{path} is over 1 MiB, so it is no cluster's description.")
    try:
        return _checked(tomllib.loads(path.read_text("utf-8-sig", "replace")), str(path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not TOML in UTF-8: {error}.\n"
            'Write one key on each line, such as nodes = 2 and device_memory = "16GiB".'
        ) from None


def _checked(given: Mapping[str, Any], source: str) -> Cluster:
    keys = [field.name for field in fields(Cluster)]
    faults = [_unknown(key, keys) for key in given if key not in keys]
    needed = (field.name for field in fields(Cluster) if field.default is MISSING)
    faults += [f"lacks the key {key}" for key in needed if key not in given]
    if faults:
        raise ValueError(f"{source} {', and '.join(faults)}.\nThe keys are {', '.join(keys)}.")
    cluster = Cluster(**{key: _value(key, value, source) for key, value in given.items()})
    if cluster.devices > _MOST_DEVICES:
        raise ValueError(
            f"{source} has {cluster.devices:,} devices, and the limit is {_MOST_DEVICES:,}."
        )
    return cluster


def _unknown(key: str, keys: list[str]) -> str:
    likely = "".join(f" (is it {match}?)" for match in get_close_matches(str(key), keys, 1))
    return f"has the unknown key {key!r}{likely}"


def _value(key: str, value: Any, source: str) -> Any:
    if key == "device_memory":
        try:
            return parse_size(value, key)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source}: {error}") from None
    if key in _COUNTS:
        kinds, least, most, wanted = (int,), 1, math.inf, "a whole number from 1 up"
    else:
        kinds, least, most, wanted = (int, float), _LEAST_RATE, _MOST_RATE, "a number above 0"  # type: ignore[assignment]
    if isinstance(value, bool) or not isinstance(value, kinds) or not least <= value <= most:
        raise ValueError(f"{source} has {key} = {value!r}.\nGive {wanted}.")
    return value
