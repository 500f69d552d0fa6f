"""A fitted step under a transformation: `jax.eval_shape` works, and all that would run it raises.

`jax.eval_shape` traces just as `jax.jit` does, so the two are told apart by what happens later.
"""

from typing import Any, NoReturn

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .. import _jax

_nested = core.Primitive("nested_fit")
_nested.multiple_results = True


def only_for_shapes(jitted: Any, args: Any, kwargs: Any) -> Any:
    leaves, tree = jax.tree.flatten(jitted.eval_shape(*args, **kwargs))
    tracers = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.core.Tracer)]
    return jax.tree.unflatten(tree, _nested.bind(*tracers, avals=tuple(map(jax.typeof, leaves))))


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "A fitted step was called under jit, grad, vmap or the like, where it can't manage memory."
        "\nWrap the outermost function in fit, as in fit(jax.grad(loss))."
    )


# The effect keeps it from being dropped as dead code, when only the step's own effects count.
_nested.def_effectful_abstract_eval(lambda *_, avals: (avals, {_jax.debug_effect}))
_nested.def_impl(_refuse)
mlir.register_lowering(_nested, _refuse)
ad.primitive_jvps[_nested] = batching.fancy_primitive_batchers[_nested] = _refuse
