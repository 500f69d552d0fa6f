"""What becomes of a policy where nothing can be offloaded."""

import jax

from .._passes import Policy
from ..pool._bindings import can_offload, check_offloading


def check_can_offload(
    policy: Policy, offload_state: bool, device: jax.Device | None = None
) -> None:
    """Raises if these options need offloading, and it isn't available."""
    if offload_state:
        check_offloading("offload_state", device)
    if policy == "offload":
        check_offloading("The policy offload", device)


def policy_on(device: jax.Device, policy: Policy, offload_state: bool) -> Policy:
    """The policy that the device can follow. The plan cache is keyed by it, and so never gives a
    plan that the device can't run."""
    if can_offload(device):
        return policy
    check_can_offload(policy, offload_state, device)
    return "recompute" if policy == "auto" else policy
