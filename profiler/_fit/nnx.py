"""Refuses a step whose changes to Flax NNX objects would be lost.

NNX objects are pytrees, so a traced step gets copies of them. `nnx.jit` carries the copies' changes
back to the caller's objects, and `jax.jit` doesn't.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _jax
from .dataflow import forwarded_inputs, outputs_feeding_rest

_MOST_NAMED = 3
_MEND = """put fit above nnx.jit, and give any donation or static arguments to that:

    @fit(budget=...)
    @nnx.jit
    def train_step(model, optimizer, batch): ..."""

_jax.hide_frames(__file__)


def refusing_lost_updates(function: Callable[..., Any], *, mend: str = "") -> Callable[..., Any]:
    """The function to trace in this one's place. It raises `TypeError` if the step changes an NNX
    object among its arguments and doesn't return the change, or changes any other.

    Args:
        mend: What the error says to do, where that isn't to use `nnx.jit`.
    """
    if "flax.nnx" not in sys.modules:
        return function

    @functools.wraps(function, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        step = _Call(function, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            # Flax says so with several types of exception.
            if "different trace level" not in str(error):
                raise
            error.add_note(
                "A step can't change NNX objects that it closes over, is bound to, or takes as "
                "static arguments.\n" + (mend or f"Make them ordinary arguments, and {_MEND}")
            )
            raise
        if lost := step.lost_updates(result):
            more = f" and {len(lost) - _MOST_NAMED:,} more" if len(lost) > _MOST_NAMED else ""
            raise TypeError(
                f"{_name(function)} changes {', '.join(lost[:_MOST_NAMED])}{more} in place, and "
                "only nnx.jit would carry that back to your NNX objects.\n"
                + (mend or f"So {_MEND}")
            )
        return result

    checked.__name__ = getattr(_unwrapped(function), "__name__", "step")
    return checked


def refuse_opaque_objects(leaves: Sequence[Any]) -> None:
    """Raises for an NNX object with `pytree=False`, which only `nnx.jit` takes as an argument."""
    for leaf in leaves if "flax.nnx" in sys.modules else ():
        if _is_nnx(leaf):
            raise TypeError(
                f"The NNX class {type(leaf).__name__} is no pytree, so only nnx.jit takes it as it "
                f"is.\nSo {_MEND}"
            ) from None


class _Call:
    """Remembers the NNX objects among a step's arguments as they are before it runs."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._function = function
        self._positional = _positional_names(function, len(args))
        self._arguments = dict(zip(self._positional, args, strict=True)) | kwargs
        self._objects = _objects_in(self._arguments)
        self._before = _arrays_of(self._objects)
        self._leaves = jax.tree.leaves(self._arguments)
        self._tree: Any = jax.tree.structure(self._arguments)

    def lost_updates(self, result: Any) -> list[str]:
        """The paths of the arrays that the step has replaced, and that its result lacks."""
        returned = set(map(id, jax.tree.leaves(result)))
        suspects = [
            place
            for place, array in _arrays_of(self._objects).items()
            if array is not self._before.get(place) and id(array) not in returned
        ]
        not_lost = self._not_lost() if suspects else set()
        return [place for place in suspects if place not in not_lost]

    def _not_lost(self) -> set[str]:
        """Traces the step again, for two kinds of array that only seem to be lost.

        NNX's transforms also replace those that they only read. And a step may return NNX objects
        that it has made from the changed ones, as with `optax.apply_updates`.
        """
        places: list[str] = []
        old_inputs: dict[str, int] = {}

        def again(*arrays: Any) -> list[Any]:
            fresh = iter(arrays)
            given = self._tree.unflatten(next(fresh) if _is_traced(x) else x for x in self._leaves)
            numbers, objects = {id(array): n for n, array in enumerate(arrays)}, _objects_in(given)
            for place, array in _arrays_of(objects).items():
                old_inputs[place] = numbers.get(id(array), -1)
            result = self._function(*[given.pop(name) for name in self._positional], **given)
            after = {p: array for p, array in _arrays_of(objects).items() if _is_traced(array)}
            places.extend(after)
            in_arguments = set(map(id, after.values()))
            returned = jax.tree.leaves(list(filter(_is_nnx, jax.tree.leaves(result, _is_nnx))))
            return [
                *after.values(),
                *(x for x in returned if _is_traced(x) and id(x) not in in_arguments),
            ]

        jaxpr = jax.make_jaxpr(again)(*filter(_is_traced, self._leaves))
        forwarded, feeding = forwarded_inputs(jaxpr), outputs_feeding_rest(jaxpr, len(places))
        return {
            place
            for number, place in enumerate(places)
            if forwarded[number] == old_inputs.get(place, -1) or number in feeding
        }


def _objects_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """The NNX objects among the arguments, by their paths, such as `state['model']`.

    A `State` isn't one. It is what `nnx.split` makes for a pure function, and nobody expects a
    change to it to come back, though `nnx.merge` shares its variables.
    """
    nnx, objects = sys.modules["flax.nnx"], {}
    for name, value in arguments.items():
        for path, part in jax.tree.leaves_with_path(value, is_leaf=_is_nnx):
            if isinstance(part, nnx.Pytree | nnx.Variable):
                objects[name + jax.tree_util.keystr(path)] = part
    return objects


def _arrays_of(objects: dict[str, Any]) -> dict[str, Any]:
    arrays = {}
    for place, node in objects.items():
        for path, array in jax.tree.leaves_with_path(node):
            arrays[place + jax.tree_util.keystr(path).removesuffix(".value")] = array
    return arrays


def _is_nnx(value: Any) -> bool:
    nnx = sys.modules["flax.nnx"]
    return isinstance(value, nnx.Pytree | nnx.Variable | nnx.State | nnx.FlatState)


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _name(function: Callable[..., Any]) -> str:
    """The function's name, as the user's code would call it."""
    if inspect.ismethod(function):
        return f"self.{function.__name__}"
    name = getattr(function, "__qualname__", "<lambda>").rpartition("<locals>.")[2]
    return "step" if name == "<lambda>" else name


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"argument_{number}" for number in range(len(names), count)]
