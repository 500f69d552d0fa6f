"""The places where JAX makes XLA take memory, and the user's lines that lead there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import (
    compiler,
    source_info_util,
    traceback_util,
    tree_util,
    xla_bridge,
)
from jax._src.interpreters import pxla
from jax._src.lib import _jax as _jaxlib
from jax._src.lib import xla_client

from .hooks import Wrap, around_jitted_calls

Launcher = Any
"""What runs one executable from Python."""

Where = tuple[Any, tuple[Any, ...]]
"""A traceback and the named scopes around it. It is quick to get and to hash."""


def where() -> Where:
    """The user's current place. In a backward pass outside `jit`, it is the forward operation's."""
    source = source_info_util._source_info_context.context
    return source.traceback or xla_client.Traceback.get_traceback(), source.name_stack.stack


def scope_text(place: Where) -> str:
    return str(source_info_util.NameStack(place[1]))


def places(traceback: Any) -> list[tuple[str, int, str]]:
    """The file, line and function of each frame that JAX takes for the user's, outermost first."""
    frames = source_info_util.user_frames(traceback)
    return [(frame.file_name, frame.start_line, frame.function_name) for frame in frames][::-1]


def hide_frames(file: str) -> None:
    """Leaves that file out of JAX's source lines and its filtered tracebacks."""
    source_info_util.register_exclusion(file)
    traceback_util.register_exclusion(file)


def forget_executables(jitted: Any) -> None:
    """Clears the C++ cache, so that the next call goes through Python. Nothing is compiled
    again."""
    jitted._clear_cache()


def executable_of(launcher: Launcher) -> Any:
    return launcher.xla_executable


def parameters_of(launcher: Launcher, arguments: Sequence[Any]) -> list[Any]:
    """The arguments in the order of the executable's parameters, with None for each token."""
    used = [x for number, x in enumerate(arguments) if number in launcher.kept_var_idx]
    return [None] * _token_count(launcher) + used


def _token_count(launcher: Launcher) -> int:
    """The tokens that order its effects, which come first among its parameters and its results."""
    return len(launcher.ordered_effects)


@contextmanager
def replacing(owner: Any, name: str, wrap: Wrap) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def when_backends_start(wrap: Wrap) -> AbstractContextManager[None]:
    """Wraps the first thing that JAX does whenever it is asked for its back ends."""
    return replacing(xla_bridge, "_discover_and_register_pjrt_plugins", wrap)


@contextmanager
def intercepting(
    *,
    jitted: Wrap,
    launch: Wrap,
    returned: Callable[[Any], Callable[[Sequence[Any]], None] | None],
    put: Wrap,
    copy: Wrap,
    compile: Wrap,
) -> Iterator[None]:
    """Wraps each way in which JAX makes XLA take memory.

    Args:
        jitted: The call of a jitted or compiled function.
        launch: The launch of an executable from Python, which C++ takes over after the first.
        returned: Is given that executable, and says what C++ calls with each launch's results.
    """

    def with_notice(fast_path: Callable[..., Any]) -> Callable[..., Any]:
        def make(executable: Any, tree: Any, *rest: Any) -> Any:
            if notify := returned(executable):
                tree = tree_util.dispatch_registry.flatten(_Notice(notify, tree))[1]
            return fast_path(executable, tree, *rest)

        return make

    with (
        around_jitted_calls(jitted),
        replacing(pxla.ExecuteReplicated, "__call__", launch),
        replacing(pxla, "MeshExecutableFastpathData", with_notice),
        replacing(xla_client, "batched_device_put", put),
        replacing(xla_client, "batched_copy_array_to_devices_with_sharding", copy),
        replacing(compiler, "compile_or_get_cached", compile),
    ):
        # Every function's next call goes through Python. Nothing is traced or compiled again.
        _jaxlib.PjitFunctionCache.clear_all()
        try:
            yield
        finally:
            _jaxlib.PjitFunctionCache.clear_all()


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class _Notice:
    """A pytree node that calls `notify` with a launch's results. Rebuilding the results' tree is
    the only time that C++ dispatch calls back into Python."""

    notify: Callable[[Sequence[Any]], None]
    tree: Any

    def tree_flatten(self) -> tuple[list[int], "_Notice"]:
        return [0] * self.tree.num_leaves, self

    @staticmethod
    def tree_unflatten(notice: "_Notice", leaves: Sequence[Any]) -> Any:
        notice.notify(leaves)
        return notice.tree.unflatten(leaves)
