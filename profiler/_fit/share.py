"""A budget that is a share, over all the shapes and static arguments of one fitted function."""

from dataclasses import replace

from .._sizes import Share
from .peers import Peers

SHORT_CALL_FIRST = (
    "A share is of the largest need so far. If larger batches follow this one, first call "
    ".plan with their shapes, or give the budget in bytes."
)


class RisingShare:
    """Never gives fewer bytes than it has given before.

    A short batch has all of the state and few of the activations, so a share of its own need may
    not even hold its arguments.
    """

    def __init__(self, share: Share) -> None:
        self._first = share
        # Processes must plan again together, so what some of them ran alone doesn't count for all.
        self._shares: dict[tuple[int, ...], Share] = {}

    def now(self, peers: Peers) -> Share:
        return self._shares.get(peers.processes, self._first)

    def give(self, peers: Peers, size: int) -> bool:
        """Records the size that the peers agreed on from `now`. Returns whether it has risen."""
        before = self.now(peers).least
        self._shares[peers.processes] = replace(self._first, least=size)
        return 0 < before < size
