"""CuPy, PyTorch and JAX on one pool, in one process."""

from importlib.util import find_spec

import jax
import pytest

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "gpu" or not (find_spec("cupy") and find_spec("torch")),
    reason="It needs a GPU, CuPy and PyTorch.",
)

OPENING = """
        from shoehorn.profiler import install
        from shoehorn.profiler.pool import Tier, copy, share_with_cupy, share_with_torch
        import cupy, jax, jax.numpy as jnp, numpy as np, torch

        share_with_torch()
        pool = install(limit="2GiB")
        share_with_cupy()
        COUNT = 1 << 24
"""


def test_each_library_reuses_blocks_that_another_is_still_working_on(python):
    program = f"""{OPENING}
        import itertools
        from jax import lax

        cupy_stream, torch_stream = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
        cupy_stream.use()
        torch.cuda.set_stream(torch_stream)
        spin = cupy.RawKernel('''extern "C" __global__ void spin() {{
            for (long long end = clock64() + 200000000; clock64() < end;) {{}} }}''', "spin")
        square = jnp.eye(2048)
        filled = jax.jit(lambda value: jnp.full(COUNT, value, jnp.int32))

        @jax.jit
        def late_maximum(array, square):
            delay = lax.fori_loop(0, 1000, lambda _, x: x @ square, square)[0, 0]
            return (array * delay.astype(jnp.int32)).max()

        # Each makes an array, and has its stream read it only after a long wait.
        def in_cupy(value):
            array = cupy.full(COUNT, value, cupy.int32)
            spin((1,), (1,), ())
            return array.data.ptr, array.max()

        def in_torch(value):
            array = torch.full((COUNT,), value, dtype=torch.int32, device="cuda")
            torch.cuda._sleep(200_000_000)
            return array.data_ptr(), array.max()

        def in_jax(value):
            array = filled(value)
            return array.unsafe_buffer_pointer(), late_maximum(array, square)

        # JAX copies from the host on yet another stream.
        def to_jax(value):
            array = jax.device_put(on_host[value])
            return array.unsafe_buffer_pointer(), late_maximum(array, square)

        on_host = [np.full(COUNT, value, np.int32) for value in range(3)]
        libraries = in_cupy, in_torch, in_jax
        pairs = [*itertools.permutations(libraries, 2), (in_cupy, to_jax), (in_torch, to_jax)]
        for library in (*libraries, to_jax):
            int(library(0)[1])
        for first, second in pairs:
            (address, early), (reused, late) = first(1), second(2)
            print(first.__name__, second.__name__, address == reused, int(early), int(late))
    """
    lines = python(program).splitlines()
    assert [line.split()[2:] for line in lines] == [["True", "1", "2"]] * 8, lines


def test_they_train_side_by_side_under_one_limit(python):
    program = f"""{OPENING}
        from concurrent.futures import ThreadPoolExecutor
        from shoehorn.profiler import fit
        from steps import mlp_arguments, mlp_step

        def in_cupy():
            with cupy.cuda.Stream(non_blocking=True):
                sums = [(cupy.ones(n << 12, cupy.int32) * n).sum() for n in range(1, 2000)]
                return [int(total) for total in sums] == [n * n << 12 for n in range(1, 2000)]

        def in_torch():
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.manual_seed(0)
                layers = [torch.nn.Conv2d(3, 64, 3), torch.nn.ReLU(), torch.nn.Conv2d(64, 1, 3)]
                model = torch.nn.Sequential(*layers).cuda()
                optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
                for step in range(200):
                    loss = model(torch.ones(8 + step % 3, 3, 64, 64, device="cuda")).square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    losses.append(loss.detach())
                return float(losses[-1]) < float(losses[0]) / 100

        step, (weights, x) = fit(mlp_step, "60%", policy="offload"), mlp_arguments()
        alone = float(step(weights, x)[1])
        with ThreadPoolExecutor() as threads:
            others, losses = [threads.submit(in_cupy), threads.submit(in_torch)], set()
            while not all(other.done() for other in others):
                losses.add(float(step(weights, x)[1]))
        print(*(other.result() for other in others), losses == {{alone}})
    """
    assert python(program) == "True True True\n"


def test_arrays_count_once_and_a_refusal_is_each_librarys_own_error(python):
    program = f"""{OPENING}
        before = pool.stats().live_bytes
        kept = cupy.empty(1 << 29, "u1"), torch.empty(1 << 29, dtype=torch.uint8, device="cuda")
        print(pool.stats().live_bytes - before == 1 << 30, Tier.device().stats() == pool.stats())
        try:
            cupy.empty(3 << 29, "u1")
        except cupy.cuda.memory.OutOfMemoryError as error:
            print("512.0 MiB at" in str(error.__cause__))
        try:
            torch.empty(3 << 29, dtype=torch.uint8, device="cuda")
        except RuntimeError as error:
            print(str(error).startswith("CUDA out of memory. There is no room for 1.50 GiB"))
        del kept
        torch.cuda.empty_cache()
        print(pool.stats().reserved_bytes < 1 << 26)

        side, ones = torch.cuda.Stream(), torch.ones(COUNT, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            least = ones.min()
        ones.record_stream(side)
        del ones
        torch.zeros(COUNT, device="cuda")
        side.synchronize()
        print(float(least) == 1)

        block, pinned = Tier.device().allocate(4 * COUNT), Tier.pinned().allocate(4 * COUNT)
        np.frombuffer(pinned, np.int32)[:] = 3
        view = torch.as_tensor(block, device="cuda").view(torch.int32)
        view.copy_(torch.frombuffer(pinned, dtype=torch.int32), non_blocking=True)
        cupy.asarray(block).view(cupy.int32)[...] += 1
        copy(pinned, block)
        print(set(np.unique(np.frombuffer(pinned, np.int32))) == {{4}})
    """
    assert python(program).split() == ["True"] * 7


def test_the_pool_goes_on_after_jax_has_shut_down(python):
    program = """
        import gc, jax, jax.extend, numpy as np
        from shoehorn.profiler import install
        from shoehorn.profiler.pool import Tier, copy
        from shoehorn.profiler.pool._xla import pool

        install()
        jax.numpy.ones(1 << 22).block_until_ready()
        # The pool's own references to the devices would keep JAX's client.
        pool._pool = None
        jax.extend.backend.clear_backends()
        gc.collect()
        device, host = Tier.device().allocate(1 << 24), Tier.host().allocate(1 << 24)
        np.asarray(host)[:] = 7
        copy(device, host)
        np.asarray(host)[:] = 0
        copy(host, device)
        print(np.asarray(host).min())
    """
    assert python(program) == "7\n"
