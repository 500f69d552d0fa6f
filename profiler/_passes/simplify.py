"""If-conversion: turns a `cond` around large, light work into a selection, which can be tiled.

Optimisers put their update under a `cond`, to skip a step or to gather several. Work that only
passes over its operands is cheap enough to do for every branch, and to choose from afterwards.
"""

from jax import lax

from .._ir import CHEAP, ELEMENTWISE, Builder, Graph, Op, bodies_of, once_per_graph


@once_per_graph
def inline_branches(graph: Graph, tile_bytes: int) -> Graph:
    """Inlines each light `cond` that reads or writes a value larger than `tile_bytes`."""

    def is_worth_inlining(op: Op) -> bool:
        return (
            op.name == "cond"
            and any(graph.sizes[value] > tile_bytes for value in op.inputs + op.outputs)
            and all(map(graph.can_offload, op.outputs))
            and _is_light(op)
        )

    # Inlining one brings out those inside it.
    while chosen := set(filter(is_worth_inlining, graph.ops)):
        builder = Builder(graph)
        for op in graph.ops:
            if op in chosen:
                select_among_branches(op, builder)
            else:
                builder.ops.append(op)
        graph = builder.finish(graph)
    return graph


def _is_light(op: Op) -> bool:
    if not op.equation or op.name != "cond":
        return op.name in CHEAP or op.name in ELEMENTWISE or op.name.startswith("reduce_")
    # Another platform's branch may not even compile here.
    return not op.equation.params.get("branches_platforms") and all(
        _is_light(inner) for branch in bodies_of(op) for inner in branch.ops
    )


def select_among_branches(op: Op, builder: Builder) -> None:
    """Adds all branches of a `cond` to the builder, and a `select_n` for each output."""
    assert op.equation
    (index, *operands), callers = op.operands, (op.equation, *op.callers)
    results = [
        builder.inline(branch, operands, callers) for branch in op.equation.params["branches"]
    ]
    for output, *cases in zip(op.outputs, *results, strict=True):
        choice = builder.trace(lax.select_n, [index, *cases], callers)
        (chosen,) = builder.inline(choice, [index, *cases], callers, verbatim=True)
        builder.ops.append(Op(None, (chosen,), (output,), callers))
