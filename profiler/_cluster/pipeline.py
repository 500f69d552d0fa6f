"""A split's program on real devices: which device has which stage, and their compiled tasks."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from itertools import groupby
from operator import attrgetter

import jax

from .._fit import Peers
from .collectives import is_local
from .description import Cluster
from .fitted_stage import FittedStage, Footprint, TooSmallError
from .layers import find_layers
from .prices import MemoryOptions
from .program import Program
from .search import Candidate
from .tasks import make_tasks
from .trace import TrainingStep


class Pipeline:
    """All processes build it together. If the cluster isn't present, every stage is compiled for
    one local device, which gives its memory but can't be run."""

    def __init__(
        self, step: TrainingStep, candidate: Candidate, cluster: Cluster, options: MemoryOptions
    ) -> None:
        shape, prices = candidate.shape, candidate.prices
        self.step, self.shape = step, shape
        layers = find_layers(step.for_parts(shape.parts))
        if len(layers) != candidate.cuts[-1]:
            raise ValueError(
                "This step has other layers for other batch sizes, so it can't be split.\n"
                "Keep the size of the batch out of its control flow."
            )
        repeats = [price.repeats for price in prices]
        tasks = make_tasks(layers, candidate.cuts, repeats, shape.replicas, shape.microbatches)
        self.program = program = Program(tasks, shape.replicas, shape.microbatches)

        present = devices_of(cluster)
        self.devices = present and [
            [
                present[shape.device(cluster, replica, len(prices) - stage)]
                for stage in program.stages
            ]
            for replica in range(shape.replicas)
        ]
        """For each replica, the device of each stage."""
        self._rows = self.devices or [jax.local_devices()[:1] * len(prices)]
        self.own = [
            (replica, stage)
            for replica, row in enumerate(self._rows)
            for stage, device in enumerate(row)
            if is_local(device)
        ]
        """This process's replicas and stages."""
        self.fitted = cache(self._fit)
        self._options, self._streams = options, [price.streams for price in prices]
        lacks, own = [], []
        for stage, replica in {stage: replica for replica, stage in self.own}.items():
            try:
                own.append((stage, asdict(self.fitted(replica, stage).footprint)))
            except TooSmallError as error:
                lacks.append((error.needed, stage))
        told = Peers(range(jax.process_count())).gather((lacks, own))
        if lacks := [tuple(lack) for theirs, _ in told for lack in theirs]:
            raise TooSmallError(*reversed(max(lacks)))
        found = [(stage, Footprint(**fields)) for _, theirs in told for stage, fields in theirs]
        by_stage = dict(sorted(found, key=lambda pair: pair[1].peak_bytes))
        self.footprints = [by_stage[stage] for stage in program.stages]

    @property
    def local_replicas(self) -> list[int]:
        return sorted({replica for replica, _ in self.own})

    def _fit(self, replica: int, stage: int) -> FittedStage:
        device, streams = self._rows[replica][stage], self._streams[stage]
        return FittedStage(self.program, stage, device, self._options, streams)


def devices_of(cluster: Cluster) -> Sequence[jax.Device]:
    """Takes an equal number of devices from each process. Empty if JAX has too few."""
    each = -(-cluster.devices // jax.process_count())
    process = attrgetter("process_index")
    by_process = groupby(sorted(jax.devices(), key=process), process)
    devices = [device for _, own in by_process for device in list(own)[:each]]
    return devices[: cluster.devices] if len(devices) >= cluster.devices else []
