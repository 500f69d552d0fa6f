"""The options of `shoehorn train --workers`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerOptions:
    workers: int
    servers: int | None
    staleness: int | None
    ray_address: str | None
