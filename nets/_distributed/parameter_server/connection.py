"""Starts or joins Ray, and keeps it from talking to anything else."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from unittest import mock

import ray

from shoehorn.convert import DataError

# Under `uv run`, Ray would pack the working folder, data included, and upload it to every node.
_UNDER_UV = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0", _UNDER_UV: "0"}
# Otherwise Ray swaps a loopback address for the one that reaches the internet.
_ONE_MACHINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_SECONDS_TO_ANSWER = 5


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Joins the Ray at `address` for the block, or without one starts a Ray on loopback."""
    os.environ.update(_QUIET)
    if address:
        _check_reachable(address)
        _init(address)
    else:
        os.environ.update(_ONE_MACHINE)
        # Ray's API server queries cloud metadata servers, even with the dashboard and usage
        # statistics off, so it is never started.
        with (
            mock.patch("ray._private.node.Node.start_api_server"),
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            # No actor asks for a CPU, and Ray would start an idle process for each.
            _init("local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=0)
    try:
        # Ray prints its own news of a lost process.
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ray.shutdown()


def _init(address: str, **options: Any) -> None:
    """Calls `ray.init` with no runtime environment, so that no folder is uploaded.

    The hook in `RAY_RUNTIME_ENV_HOOK` is skipped, since it could add the working folder too.
    """
    # Ray read the variable when it was imported.
    with mock.patch(f"ray._private.ray_constants.{_UNDER_UV}", False):
        ray.init(
            address,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _skip_env_hook=True,
            **options,
        )


def _check_reachable(address: str) -> None:
    """Fails quickly on a wrong address, which Ray itself would retry for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_ANSWER).close()
    except (OSError, ValueError, OverflowError) as error:
        raise DataError(
            f"No Ray answers at {address}: {error}.\n"
            "Give the HOST:PORT that ray start --head printed, or leave it out to start one here."
        ) from None
