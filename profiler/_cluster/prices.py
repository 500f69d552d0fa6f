"""The time and the memory of a run of layers as one stage. It prices many runs at once."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._passes import Policy
from .description import Cluster
from .tables import Floats, Tables

Ints = NDArray[np.int64]

# What a message takes however short it is.
_INTRA_NODE_SECONDS, _INTER_NODE_SECONDS = 1e-5, 3e-5
# A stage's share of the budget. The rest is for holes, and workspaces that only XLA knows.
_USABLE = 0.97
# In a longer stage, `fit` recomputes whole segments, and each only once.
_MOST_LAYERS_REDONE_OFTEN = 200


class Shape(NamedTuple):
    replicas: int
    microbatches: int
    """The number that each replica runs in a step."""
    replicas_in_node: int
    """A node holds the same stages of this many replicas."""

    @property
    def parts(self) -> int:
        return self.replicas * self.microbatches

    def stages_in_node(self, cluster: Cluster) -> int:
        return cluster.devices_per_node // self.replicas_in_node

    def nodes_of_stage(self) -> int:
        return -(-self.replicas // self.replicas_in_node)

    def most_stages(self, cluster: Cluster) -> int:
        return cluster.nodes // self.nodes_of_stage() * self.stages_in_node(cluster)

    def device(self, cluster: Cluster, replica: int, depth: int) -> int:
        """The device's number in the cluster. The last stage has the depth 1."""
        row, place = divmod(depth - 1, self.stages_in_node(cluster))
        column, seat = divmod(replica, self.replicas_in_node)
        node = row * self.nodes_of_stage() + column
        return node * cluster.devices_per_node + place * self.replicas_in_node + seat


@dataclass(frozen=True)
class MemoryOptions:
    """What a stage may do to fit."""

    budget: int
    policy: Policy
    offload_state: bool


class Price(NamedTuple):
    """What a stage costs: seconds for one microbatch, and bytes on its device."""

    computing: Any
    sending: Any
    fitting: Any
    """For recomputing, offloading and streaming. Infinite if the stage doesn't fit."""
    ending: Any
    """Once a step: adding up the replicas' gradients, and the update."""
    peak: Any
    least: Any
    """The least memory in which it would run with the same `repeats` and `streams`."""
    repeats: Any
    """Whether its backward task runs the forward pass again, in place of keeping its values."""
    streams: Any
    offloaded: Any
    recomputed: Any
    """The share of its saved values that the backward task makes yet again."""

    @property
    def seconds(self) -> Any:
        return self.computing + self.sending + self.fitting


class RunningSums:
    """The tables for one size of microbatch, as running sums."""

    def __init__(self, tables: Tables, examples: int) -> None:
        def summed(amounts: Floats) -> Floats:
            return np.concatenate([[0], amounts.cumsum()])

        def most_by_layer(amounts: Floats) -> Floats:
            most = np.zeros(len(tables))
            np.maximum.at(most, tables.group_layers, amounts)
            return most

        self.sent_on, self.sent_back = tables.sent_on.at(examples), tables.sent_back.at(examples)
        self.sent_once, self.total_bytes = tables.sent_once, tables.totals.sum()
        running = tables.forward_seconds, tables.backward_seconds, tables.saved, tables.fed
        fixed = tables.update_seconds, tables.state, tables.parameters, tables.totals, tables.waits
        amounts = *(table.at(examples) for table in running), *fixed, self.sent_on[1:]
        self.sums = np.stack(list(map(summed, amounts)))
        self.computing: Floats = self.sums[0] + self.sums[1]
        """The seconds of all layers before each cut."""
        working = (most_by_layer(t.at(examples)) for t in (tables.working, tables.least_working))
        # A sparse table for range maxima: level k has the maximum of 2**k layers in a row.
        levels = [np.stack([*working, tables.largest_total, tables.state])]
        for level in range(len(tables).bit_length() - 1):
            levels.append(np.maximum(levels[-1], np.roll(levels[-1], -(1 << level), 1)))
        self._levels = np.stack(levels, 1)

    def most(self, first: Ints, stop: Ints) -> Floats:
        level = np.log2(stop - first).astype(np.int64)
        return np.maximum(
            self._levels[:, level, first], self._levels[:, level, stop - (1 << level)]
        )


class StageCosts:
    def __init__(
        self, running: RunningSums, cluster: Cluster, shape: Shape, options: MemoryOptions
    ) -> None:
        self.running, self.shape, self._cluster, self._options = running, shape, cluster, options
        self._hardware, self._layers = cluster.hardware, len(running.sent_on) - 1
        self._budget = _USABLE * options.budget
        self._intra, self._inter = (
            1e9 * cluster.intra_node_gb_per_s,
            1e9 * cluster.inter_node_gb_per_s,
        )

    def price(self, first: Ints, stop: Ints, depth: int) -> Price:
        """Prices the layers from `first` to before `stop`, with the fastest plan that fits."""
        choices = [
            self._price_with(first, stop, depth, repeats=repeats, streams=streams)
            for streams in (False, True)[: 1 + self._options.offload_state]
            for repeats in (False, True)[: 1 + (depth > 1 and self._may_recompute)]
        ]
        best = choices[0]
        for option in choices[1:]:
            own, known = (self.shape.microbatches * p.fitting + p.ending for p in (option, best))
            is_better = (own < known) | (np.isinf(known) & (option.least < best.least))
            best = Price(*(np.where(is_better, *pair) for pair in zip(option, best, strict=True)))
        return best

    def least_ending(self, stages: int) -> float:
        return float(self._reducing(self.running.total_bytes / stages))

    @property
    def _may_recompute(self) -> bool:
        return self._options.policy in ("auto", "recompute")

    def _price_with(
        self, first: Ints, stop: Ints, depth: int, *, repeats: bool, streams: bool
    ) -> Price:
        running, shape, hardware = self.running, self.shape, self._hardware
        sums = running.sums[:, stop] - running.sums[:, first]
        forward, backward, saved, fed, update, state, parameters, totals, waits, crossing = sums
        working, least_working, largest_total, largest_state = running.most(first, stop)
        in_flight, is_whole = min(shape.microbatches, depth), repeats or depth == 1

        once = running.sent_once[first] + running.sent_once[stop]
        # With one part, each gradient goes into its update as soon as it is made.
        held = (
            (largest_state if streams else state)
            + once
            + totals * ((waits > 0) | (shape.parts > 1))
        )
        at_end = held + largest_total * (shape.replicas > 1)
        held = held + in_flight * running.sent_on[first] + fed + running.sent_back[stop]
        held = held + (0 if is_whole else (in_flight - 1) * saved)
        peak = least = np.maximum(held + saved + working, at_end)
        fitting = offloaded = recomputed = np.zeros_like(peak)
        if is_whole and self._options.policy != "none":
            lean = held + least_working
            checkpoints, passes = _recomputing(saved, crossing, stop - first, self._budget - lean)
            lacking = np.clip(held + saved + working - self._budget, 0, saved)
            fitting, offloaded, recomputed = self._evicting(lacking, saved, forward, passes)
            lean = lean if self._may_offload else lean + checkpoints
            least = np.minimum(least, np.maximum(lean, at_end))
            peak = np.clip(self._budget, least, peak)
        if repeats:
            fitting = fitting + forward
        if streams:
            fitting = fitting + (1 + repeats) * (hardware.overlapped(forward, parameters) - forward)
            fitting = fitting + hardware.overlapped(backward, parameters) - backward
            update = hardware.overlapped(update, state)

        adding = 3 * totals / hardware.bytes_per_second * (shape.microbatches > 1)
        return Price(
            computing=forward + backward + adding + hardware.launch_seconds * min(depth, 2),
            sending=self._sending(first, depth) + self._sending(stop, depth - 1),
            fitting=np.where(least <= self._budget, fitting, math.inf),
            ending=update + self._reducing(totals) + once / self._link(depth - (depth > 1))[0],
            peak=peak,
            least=least / _USABLE,
            repeats=np.full(peak.shape, repeats),
            streams=np.full(peak.shape, streams),
            offloaded=offloaded,
            recomputed=recomputed,
        )

    @property
    def _may_offload(self) -> bool:
        return self._options.policy in ("auto", "offload")

    def _evicting(
        self, lacking: Floats, saved: Floats, forward: Floats, passes: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The time, the bytes that are offloaded, and the share that is recomputed."""
        saved, hardware = np.maximum(saved, 1), self._hardware
        each_byte = forward * passes / saved
        if not self._may_offload:
            return each_byte * lacking, np.zeros_like(lacking), lacking / saved
        rate = hardware.copy_bytes_per_second / hardware.copy_margin
        unhidden = np.maximum(0, lacking - rate * forward)
        recomputed = np.where(self._may_recompute & (each_byte < 2 / rate), unhidden, 0)
        offloaded = lacking - recomputed
        copying = 2 * (hardware.overlapped(forward, hardware.copy_margin * offloaded) - forward)
        return copying + each_byte * recomputed, offloaded, recomputed / saved

    def _link(self, depth: int) -> tuple[float, float]:
        """The rate and the latency between the stage at that depth and the one before it."""
        if depth % self.shape.stages_in_node(self._cluster) or self._cluster.nodes == 1:
            return self._intra, _INTRA_NODE_SECONDS
        return self._inter / self.shape.replicas_in_node, _INTER_NODE_SECONDS

    def _sending(self, cut: Ints, depth: int) -> Floats:
        rate, latency = self._link(depth)
        seconds = (self.running.sent_on[cut] + self.running.sent_back[cut]) / rate + 2 * latency
        return np.where((cut > 0) & (cut < self._layers), seconds, 0)

    def _reducing(self, size: Floats) -> Floats:
        """A ring within each node, and one across the nodes, whose link all their stages share."""
        near, far = self.shape.replicas_in_node, self.shape.nodes_of_stage()
        sharers = self.shape.stages_in_node(self._cluster)
        each_byte = (1 - 1 / near) / self._intra + (1 - 1 / far) * sharers / self._inter
        latency = math.log2(near) * _INTRA_NODE_SECONDS + math.log2(far) * _INTER_NODE_SECONDS
        return 2 * (size * each_byte + latency)


def _recomputing(
    saved: Floats, crossing: Floats, layers: Ints, free_bytes: Floats
) -> tuple[Floats, Floats]:
    """The least memory for checkpoints, and how often a value is recomputed in `free_bytes`.

    Once is enough with a checkpoint every √n layers (Chen et al., arXiv 1604.06174).
    """
    checkpoint = crossing / layers
    for_once = 2 * np.sqrt(saved * checkpoint)
    least = np.where(layers > _MOST_LAYERS_REDONE_OFTEN, for_once, 2 * checkpoint)
    return least, np.maximum(1, for_once / np.maximum(free_bytes, 1))
