"""The options under which XLA keeps to a schedule."""

import os
import re
from typing import Any

import jax

from .._ir import Candidate, Hardware
from .device import Devices

# The autotuner pads each of its buffers with 16 MiB of guards. They can be thin, but must stay:
# without them, a launch that is refused one block never frees those that it already got.
_THIN_GUARDS = {"xla_gpu_redzone_padding_bytes": 32 << 10}
# cuBLAS takes 32 MiB for any product.
_WITHOUT_CUBLAS = {"xla_gpu_cublas_fallback": False}
UNTUNED = {"xla_gpu_autotune_level": 0}

_PASSES, _GRAPHS = "xla_disable_hlo_passes", "xla_gpu_enable_command_buffer"
_WITH_CONVOLUTIONS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION"


def compiler_options(devices: Devices, hardware: Hardware, users: dict[str, Any]) -> dict[str, Any]:
    """Ours and the `users` options. The user's win, and the disabled passes are merged."""
    # A recomputed bfloat16 value must round as the first one did.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    # XLA would rematerialise too, by its own idea of the device's size.
    disabled = ["rematerialization"]
    if devices.is_cuda:
        options |= _THIN_GUARDS
        if not hardware.product_workspace_bytes:
            options |= _WITHOUT_CUBLAS
        if not devices.mesh:
            # It spends memory to hide collectives, and there are none.
            options["xla_gpu_enable_latency_hiding_scheduler"] = False
    elif devices.is_cpu:
        # The default order keeps cores busy with independent work, and takes more memory for it.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        if jax.__version_info__ < (0, 11):
            # It removes barriers before common expressions are merged.
            disabled.append("cse_barrier_expander")
    flagged = re.findall(rf"--{_PASSES}=(\S+)", os.environ.get("XLA_FLAGS", ""))
    disabled += [users[_PASSES]] if users.get(_PASSES) else flagged
    return options | users | {_PASSES: ",".join(disabled)}


def launch_options(devices: Devices, candidate: Candidate) -> dict[str, Any]:
    """Puts convolutions into CUDA graphs. By default XLA leaves them out, and the short graphs
    between them take longer to launch than their kernels would."""
    is_users = _GRAPHS in os.environ.get("XLA_FLAGS", "")
    # A convolution that has never run can only be captured through the pool's hook.
    can_capture = devices.is_cuda and devices.arenas and jax.__version_info__ >= (0, 11)
    is_wanted = candidate.convolves and not is_users
    return {_GRAPHS: _WITH_CONVOLUTIONS} if can_capture and is_wanted else {}
