"""The steps that the benchmarks run. Each is `step(state, *batch) -> (state, loss)`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from shoehorn.nets._layers import Built, Chain, Layer, Rng
from shoehorn.nets._models import NETWORKS, Model

Tree = Any
Mark = Callable[[Callable[..., Any]], Callable[..., Any]]
"""What a peer puts around each block, such as `jax.checkpoint`."""


class Work(NamedTuple):
    step: Callable[..., tuple[Tree, jax.Array]]
    arguments: Callable[[], tuple[Tree, ...]]


class Workload(NamedTuple):
    build: Callable[[int, Mark], Work]
    batch_size: int
    shares: tuple[int, ...]
    """The budgets that `fit` is tried at, in percent of `jax.jit`'s need."""


class Gpt(NamedTuple):
    layers: int
    width: int
    heads: int
    tokens: int
    vocabulary: int
    dtype: str
    is_scanned: bool = False


GPT2_SMALL = Gpt(12, 768, 12, 1024, 50304, "bfloat16")
SCANNED_BILLION = Gpt(18, 2048, 16, 2048, 50304, "bfloat16", is_scanned=True)


@dataclass(frozen=True)
class _Marked:
    layer: Layer
    mark: Mark

    def build(self, shape: Any, rng: Rng) -> Built:
        return self.layer.build(shape, rng)

    def apply(self, parameters: Tree, running: Tree, x: jax.Array, training: bool) -> Any:
        return self.mark(partial(self.layer.apply, training=training))(parameters, running, x)


def network(name: str, batch_size: int, mark: Mark) -> Work:
    plain = NETWORKS[name]
    blocks: Any = plain.layers(plain.classes)
    marked = replace(plain, layers=lambda _: Chain(*(_Marked(b, mark) for b in blocks.layers)))
    model, rng = Model(marked, plain.image_shape, plain.classes), np.random.default_rng(0)
    images = rng.integers(0, 256, (batch_size, *plain.image_shape), np.uint8)
    labels = rng.integers(0, plain.classes, batch_size, np.int32)
    on_host = model.initial_state(), images, labels
    return Work(model.train_step, lambda: jax.tree.map(jnp.array, on_host))


def _trained(
    loss: Callable[..., jax.Array],
    parameters: Tree,
    *batch: Any,
    optimizer: optax.GradientTransformation | None = None,
) -> Work:
    optimizer = optimizer or optax.adam(1e-3)

    def step(state: Tree, *batch: Any) -> tuple[Tree, jax.Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters, *batch)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    def arguments() -> tuple[Tree, ...]:
        on_device, *rest = jax.tree.map(jnp.array, (parameters, *batch))
        return (on_device, optimizer.init(on_device)), *rest

    return Work(step, arguments)


class _Random:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def __call__(self, *shape: int, deviation: float = 1) -> Any:
        return self.rng.standard_normal(shape, np.float32) * np.float32(deviation)

    def weights(self, *shape: int) -> Any:
        return self(*shape, deviation=math.prod(shape[:-1]) ** -0.5)


def transformer(size: Gpt, attention: Any, batch_size: int, mark: Mark) -> Work:
    """Pre-norm with tied embeddings and no biases, under AdamW with clipping."""
    random, width = _Random(), size.width
    initial = partial(random, deviation=0.02)

    def normalised(x: jax.Array, gain: jax.Array) -> jax.Array:
        return (jax.nn.standardize(x.astype(jnp.float32)) * gain).astype(size.dtype)

    def block(own: Tree, x: jax.Array) -> jax.Array:
        def times(x: jax.Array, name: str) -> jax.Array:
            return x @ own[name].astype(size.dtype)

        heads = times(normalised(x, own["attention_gain"]), "heads")
        query, key, value = jnp.split(
            heads.reshape(batch_size, size.tokens, -1, width // size.heads), 3, 2
        )
        mixed = jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation=attention
        )
        x += times(mixed.reshape(x.shape), "merge")
        return x + times(jax.nn.gelu(times(normalised(x, own["dense_gain"]), "widen")), "narrow")

    def loss(parameters: Tree, text: jax.Array) -> jax.Array:
        embedding = parameters["embedding"].astype(size.dtype)
        x = embedding[text[:, :-1]] + parameters["positions"].astype(size.dtype)
        if size.is_scanned:
            x, _ = lax.scan(lambda x, own: (mark(block)(own, x), None), x, parameters["blocks"])
        else:
            for own in parameters["blocks"]:
                x = mark(block)(own, x)
        logits = (normalised(x, parameters["gain"]) @ embedding.T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    ones = np.ones(width, np.float32)
    parameters = {
        "embedding": initial(size.vocabulary, width),
        "positions": initial(size.tokens, width),
        "gain": ones,
        "blocks": [
            {
                "attention_gain": ones,
                "heads": initial(width, 3 * width),
                "merge": initial(width, width),
                "dense_gain": ones,
                "widen": initial(width, 4 * width),
                "narrow": initial(4 * width, width),
            }
            for _ in range(size.layers)
        ],
    }
    if size.is_scanned:
        parameters["blocks"] = jax.tree.map(lambda *own: np.stack(own), *parameters["blocks"])
    text = random.rng.integers(0, size.vocabulary, (batch_size, size.tokens + 1), np.int32)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
    return _trained(loss, parameters, text, optimizer=optimizer)


def unet(batch_size: int, mark: Mark) -> Work:
    """Four levels on 96x96 images, with two normalised convolutions in each block."""
    random, widths = _Random(), (16, 32, 64, 128)

    @mark
    def block(kernels: Tree, x: jax.Array) -> jax.Array:
        for kernel in kernels:
            x = lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.silu(jax.nn.standardize(x, (1, 2)))
        return x

    def loss(parameters: Tree, images: jax.Array, masks: jax.Array) -> jax.Array:
        down, up, head = parameters
        skips = [block(down[0], images)]
        for kernels in down[1:]:
            pooled = lax.reduce_window(skips[-1], -np.inf, lax.max, *[(1, 2, 2, 1)] * 2, "VALID")
            skips.append(block(kernels, pooled))
        x = skips.pop()
        for kernels in up:
            x = block(kernels, jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1))
        return optax.sigmoid_binary_cross_entropy(x @ head, masks).mean()

    def kernels(inputs: int, outputs: int) -> Tree:
        return [random.weights(3, 3, inputs, outputs), random.weights(3, 3, outputs, outputs)]

    down = [kernels(*pair) for pair in zip((3, *widths), widths, strict=False)]
    up = [kernels(3 * width, width) for width in widths[-2::-1]]
    images = random(batch_size, 96, 96, 3)
    masks = (images[..., :1] > 0).astype(np.float32)
    return _trained(loss, (down, up, random.weights(widths[0], 1)), images, masks)


def recurrent(batch_size: int, mark: Mark) -> Work:
    """An LSTM of 256 units over 512 steps, with a prediction at each."""
    random, units, features = _Random(), 256, 32

    def loss(parameters: Tree, series: jax.Array) -> jax.Array:
        def cell(carry: Tree, x: jax.Array) -> tuple[Tree, jax.Array]:
            hidden, memory = carry
            gates = x @ parameters["input"] + hidden @ parameters["hidden"]
            keep, take, show, new = jnp.split(gates, 4, -1)
            memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(take) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(show) * jnp.tanh(memory)
            return (hidden, memory), hidden

        _, hidden = lax.scan(mark(cell), (jnp.zeros((batch_size, units)),) * 2, series[:-1])
        return jnp.mean((hidden @ parameters["output"] - series[1:]) ** 2)

    parameters = {
        "input": random.weights(features, 4 * units),
        "hidden": random.weights(units, 4 * units),
        "output": random.weights(units, features),
    }
    return _trained(loss, parameters, random(513, batch_size, features))


def scanned_layers(batch_size: int, mark: Mark) -> Work:
    """24 residual perceptrons whose weights are stacked."""
    random, depth, width = _Random(), 24, 128

    def layer(x: jax.Array, own: Tree) -> tuple[jax.Array, None]:
        return x + jax.nn.gelu(jax.nn.standardize(x) @ own[0]) @ own[1], None

    def loss(stacked: Tree, x: jax.Array) -> jax.Array:
        return jnp.mean(lax.scan(mark(layer), x, stacked)[0] ** 2)

    shapes = (depth, width, 4 * width), (depth, 4 * width, width)
    return _trained(loss, [random.weights(*shape) for shape in shapes], random(batch_size, width))


def simulation(batch_size: int, mark: Mark) -> Work:
    """Fits the stiffness of a membrane of 64x64 pendulums, through 4,000 steps."""
    random = _Random()

    def loss(stiffness: jax.Array, angles: jax.Array) -> jax.Array:
        def advance(carry: Tree, _: None) -> tuple[Tree, None]:
            angle, speed = carry
            around = sum(jnp.roll(angle, shift, axis) for shift in (-1, 1) for axis in (1, 2))
            speed += 0.01 * (stiffness * (around - 4 * angle) - jnp.sin(angle) - 0.1 * speed)
            return (angle + 0.01 * speed, speed), None

        (angle, _), _ = lax.scan(mark(advance), (angles, jnp.zeros_like(angles)), length=4000)
        return jnp.mean(angle**2)

    return _trained(loss, 1 + random(64, 64, deviation=0.1), random(batch_size, 64, 64))


def wide(batch_size: int, mark: Mark) -> Work:
    """24 dense layers of 1,024 units. Its weights and Adam's moments are most of its memory."""
    random = _Random()

    def loss(weights: Tree, x: jax.Array) -> jax.Array:
        for weight in weights:
            x = mark(lambda x, weight: jnp.tanh(x @ weight))(x, weight)
        return jnp.mean(x**2)

    return _trained(loss, [random.weights(1024, 1024) for _ in range(24)], random(batch_size, 1024))


def flax_transformer(batch_size: int, mark: Mark) -> Work:
    """Six blocks of Flax's own layers, on 256 tokens."""
    import flax_model

    random = _Random()
    text = random.rng.integers(0, flax_model.VOCABULARY, (batch_size, 257), np.int32)
    shapes = jax.eval_shape(flax_model.Transformer().init, jax.random.key(0), text[:, 1:])
    parameters = jax.tree.map(lambda leaf: random(*leaf.shape, deviation=0.02), shapes)
    return _trained(mark(flax_model.loss), parameters, text)


WORKLOADS = {
    **{
        name: Workload(partial(network, name), own.recipe.batch_size, (60, 40))
        for name, own in NETWORKS.items()
    },
    "resnet50": Workload(partial(network, "resnet50"), 128, (75, 50, 30, 20)),
    "gpt2-cudnn": Workload(partial(transformer, GPT2_SMALL, "cudnn"), 16, (75, 55)),
    "gpt2-xla": Workload(partial(transformer, GPT2_SMALL, "xla"), 16, (50, 30)),
    "scanned-billion": Workload(partial(transformer, SCANNED_BILLION, "cudnn"), 8, (35,)),
    "transformer": Workload(
        partial(transformer, Gpt(6, 192, 6, 256, 2048, "float32"), "xla"), 8, (35,)
    ),
    "flax-transformer": Workload(flax_transformer, 16, (35,)),
    "unet": Workload(unet, 16, (35,)),
    "recurrent": Workload(recurrent, 64, (35,)),
    "scanned-layers": Workload(scanned_layers, 1024, (35,)),
    "simulation": Workload(simulation, 4, (10,)),
    "wide": Workload(wide, 64, (35,)),
}
