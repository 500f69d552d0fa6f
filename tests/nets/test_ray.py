"""What Ray is told when it starts. No test here starts it."""

import os
from unittest import mock

import pytest

ray = pytest.importorskip("ray")


@pytest.mark.parametrize("address", [None, "127.0.0.1:6379"])
@pytest.mark.parametrize("is_under_uv", [True, False])
def test_the_working_folder_is_never_packed(address, is_under_uv):
    from shoehorn.nets._distributed.parameter_server import connection

    settled, worker = [], ray._private.worker
    hooks = "ray._private.runtime_env.uv_runtime_env_hook"

    def init(*_, runtime_env=None, _skip_env_hook=False, **__):
        settled.append(worker._maybe_modify_runtime_env(runtime_env, _skip_env_hook))

    with (
        mock.patch.dict(os.environ, RAY_RUNTIME_ENV_HOOK=f"{hooks}.hook"),
        mock.patch(f"{hooks}._get_uv_run_cmdline", return_value=["uv", "run"] * is_under_uv),
        mock.patch(f"{hooks}.hook", return_value={"working_dir": "."}),
        mock.patch.multiple(ray, init=init, shutdown=mock.DEFAULT),
        mock.patch.object(connection, "_check_reachable"),
    ):
        init()
        with connection.connected(address):
            assert settled == [{"working_dir": "."}, None]
