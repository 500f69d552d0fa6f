"""Gives each value of a step on a mesh its sharding, by the same propagation that XLA runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .. import _jax
from .graph import Graph, Value
from .regions import evaluate_on_mesh


def with_shardings(graph: Graph, fixed: Mapping[Value, Any]) -> Graph:
    """Fills in `sharded_avals`, from the `fixed` shardings of the arguments and returned values. A
    slice has its array's sharding."""
    mesh = graph.mesh
    assert mesh
    known = {**fixed, **{v: _constant_sharding(a, mesh) for v, a in graph.constants.items()}}
    known |= {value: known[where.array] for value, where in graph.slices.items()}
    sharded_avals = {
        value: _sharded_aval(graph.avals[value], sharding) for value, sharding in known.items()
    }
    if not graph.holds_only_arrays:
        return replace(graph, sharded_avals=sharded_avals)

    made = [value for op in graph.ops for value in op.outputs]
    inputs = sorted(known.keys() - set(made))

    def all_values(*given: Any) -> list[Any]:
        env = evaluate_on_mesh(graph, graph.ops, dict(zip(inputs, given, strict=True)))
        return [env[value] for value in made]

    jitted = jax.jit(all_values, out_shardings=[known.get(v) for v in made], keep_unused=True)
    avals, specs = _jax.propagate_shardings(jitted, [sharded_avals[value] for value in inputs])
    named_meshes = (getattr(sharding, "mesh", mesh) for sharding in known.values())
    meshes = list(dict.fromkeys([mesh, *named_meshes]))
    found = {
        value: _sharded_aval(aval, _on_a_mesh(spec, aval, meshes))
        for value, aval, spec in zip(made, avals, specs, strict=True)
    }
    return replace(graph, sharded_avals=found | sharded_avals)


def _sharded_aval(aval: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    weak_type = getattr(aval, "weak_type", False)
    with _jax.x64_if_needed([aval.dtype]):
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=weak_type)


def _constant_sharding(array: Any, mesh: Mesh) -> Any:
    is_placed = isinstance(array, jax.Array) and array.committed
    return array.sharding if is_placed else NamedSharding(mesh, PartitionSpec())


def _on_a_mesh(axes: Sequence[tuple[str, ...]], aval: Any, meshes: Sequence[Mesh]) -> NamedSharding:
    """The propagated sharding, on a mesh that has its axes. A wrong guess is still correct, since
    XLA reshards a value for the copy that asks for it."""
    typed = aval.sharding.mesh
    meshes = sorted(meshes, key=lambda mesh: mesh.shape_tuple != typed.shape_tuple)
    if typed.are_all_axes_explicit:
        return NamedSharding(meshes[0], aval.sharding.spec)
    # A random key has one axis more in XLA.
    spec = PartitionSpec(*(names or None for names in axes[: aval.ndim]))
    for mesh in meshes:
        if all(name in mesh.axis_names for names in axes for name in names):
            return NamedSharding(mesh, spec)
    return NamedSharding(meshes[0], PartitionSpec())
