"""The code that errors and advice offer for a step that changes Flax NNX objects in place."""

from collections.abc import Sequence


def functional_form(
    function: str, objects: Sequence[str], others: Sequence[str], call: str, options: str = ""
) -> str:
    """Splits outside the step and merges inside it, which keeps shared variables shared.

    Args:
        objects: The names of the arguments that hold NNX objects.
        others: The names of the remaining ones.
        call: The arguments, as the step takes them.
        options: Those of `fit`, each after a comma.
    """
    names, rest = ", ".join(objects), "".join(f", {name}" for name in others)
    together = names if len(objects) == 1 else f"({names})"
    return (
        f"    def pure_step(graphdef, nnx_state{rest}):\n"
        f"        {names} = nnx.merge(graphdef, nnx_state)\n"
        f"        result = {function}({call})\n"
        f"        return nnx.state({together}), result\n"
        "\n"
        f"    fitted = fit(pure_step{options})\n"
        "\n"
        "    # For each step:\n"
        f"    nnx_state, result = fitted(*nnx.split({together}){rest})\n"
        f"    nnx.update({together}, nnx_state)"
    )


def typical_form(function: str, options: str = "") -> str:
    """For a step whose arguments aren't known."""
    objects = ["model", "optimizer"]
    return functional_form(function, objects, ["*batch"], "model, optimizer, *batch", options)


def fit_options(budget: object, policy: str, offload_state: bool, donates: bool) -> str:
    """The user's own, as they apply to `pure_step`."""
    text = "" if budget is None else f", {budget!r}"
    text += "" if policy == "auto" else f", policy={policy!r}"
    text += ", offload_state=True" if offload_state else ""
    return text + (", donate_argnums=1" if donates else "")
