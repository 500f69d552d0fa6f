"""Training steps and clusters for the tests of `split`."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax


def cluster(devices, memory="1GiB", nodes=1, **more):
    return {
        "nodes": nodes,
        "devices_per_node": devices // nodes,
        "device_memory": memory,
        "device_tflops": 0.05,
        "intra_node_gb_per_s": 5,
        "inter_node_gb_per_s": 1,
    } | more


def perceptron(widths, rows, *, shapes_only=False):
    """A step, its state and its batch."""
    rng, optimizer = np.random.default_rng(0), optax.sgd(0.05, momentum=0.9)

    def array(*shape, scale=1):
        if shapes_only:
            return jax.ShapeDtypeStruct(shape, np.float32)
        return rng.standard_normal(shape, np.float32) * np.float32(scale)

    layers = [(array(a, b, scale=a**-0.5), array(b, scale=0)) for a, b in pairwise(widths)]

    def loss_of(layers, x, y):
        for weight, bias in layers:
            x = jnp.tanh(x @ weight + bias)
        return jnp.mean((x - y) ** 2)

    def step(state, x, y):
        loss, gradients = jax.value_and_grad(loss_of)(state[0], x, y)
        updates, optimizer_state = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), optimizer_state), loss

    momenta = jax.tree.map(
        lambda x: array(*x.shape, scale=0), jax.eval_shape(optimizer.init, layers)
    )
    return step, (layers, momenta), [array(rows, widths[0]), array(rows, widths[-1])]


def language_model(rows=8, width=16, words=24):
    """With all that ties stages together: a shared embedding, a long skip, one key, a penalty, a
    frozen layer, clipping, a moving average, and figures beside the loss."""
    rng = np.random.default_rng(0)
    optimizer = optax.chain(
        optax.clip_by_global_norm(0.5), optax.sgd(optax.linear_schedule(1, 0, 9))
    )

    def weight(*shape):
        return rng.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)

    def loss_of(own, frozen, key, batch):
        x = first = own["table"][batch["tokens"]] @ frozen
        for number, block in enumerate(own["blocks"]):
            kept = jax.random.bernoulli(jax.random.fold_in(key, number), 0.8, x.shape)
            x += jax.checkpoint(lambda x, w: jax.nn.gelu(x @ w))(jnp.where(kept, x, 0), block)
        noise = jax.vmap(jax.random.normal)(jax.random.split(key, len(x)))
        noise *= jax.vmap(jax.random.uniform)(batch["keys"])
        logits = own["heat"] * (x + first * noise[:, None, None]) @ own["table"].T
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["next"]).mean()
        penalty = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(own))
        return loss + 1e-3 * penalty, (logits.argmax(-1) == batch["next"]).sum()

    def step(state, batch):
        key, used = jax.random.split(state["key"])
        (loss, right), gradients = jax.value_and_grad(loss_of, has_aux=True)(
            state["own"], state["frozen"], used, batch
        )
        updates, optimizer_state = optimizer.update(gradients, state["optimizer"])
        own = optax.apply_updates(state["own"], updates)
        average = optax.incremental_update(own, state["average"], 0.1)
        shown = {"loss": loss, "perplexity": jnp.exp(loss), "right": right}
        shown |= {"gradient": optax.tree.norm(gradients), "size": optax.tree.norm(state["own"])}
        return state | {
            "own": own,
            "average": average,
            "optimizer": optimizer_state,
            "key": key,
        }, shown

    own = {
        "table": weight(words, width),
        "blocks": [weight(width, width) for _ in range(3)],
        "heat": np.float32(1),
    }
    state = {"own": own, "average": own, "frozen": weight(width, width), "key": jax.random.key(0)}
    tokens = rng.integers(0, words, (2, rows, 6), np.int32)
    batch = {"tokens": tokens[0], "next": tokens[1], "keys": jax.random.split(state["key"], rows)}
    return step, state | {"optimizer": optimizer.init(own)}, [batch]
