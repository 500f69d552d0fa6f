"""Llama 3's shapes with random weights, as plain JAX, and steps that fine-tune them with AdamW."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

Tree = Any
Place = Callable[[np.ndarray], Any] | None
"""What is done with each matrix as it is made. None is for tracing their shapes."""
COMPUTE = jnp.bfloat16
_ROPE_BASE, _DEVIATION = 500_000.0, 0.02
_PERIOD, _TOKENS_IN_CHUNK = 1_000_003, 2048


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int
    is_tied: bool
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128_256

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Of one layer."""
        width, keys = self.width, self.width // self.heads * self.key_heads
        shapes = {"query": (width, width), "key": (width, keys), "value": (width, keys)}
        shapes |= {"merge": (width, width), "down": (self.hidden, width)}
        return shapes | dict.fromkeys(("gate", "up"), (width, self.hidden))


LLAMA_1B, LLAMA_8B = Llama(16, 2048, 8192, True), Llama(32, 4096, 14_336, False)


class Tuning(NamedTuple):
    model: Llama
    dtype: str
    """Of the weights and of the optimiser's state."""
    sequences: int
    tokens: int
    rank: int = 0
    """Of the adapters on every matrix of the layers. Without any, all weights are tuned."""
    clips: bool = False
    is_scanned: bool = False

    @property
    def optimizer(self) -> optax.GradientTransformation:
        adamw = optax.adamw(1e-4)
        return optax.chain(optax.clip_by_global_norm(1.0), adamw) if self.clips else adamw

    @property
    def flops(self) -> float:
        """Of a step's products and attention, with nothing computed twice."""
        model = self.model
        weights = model.layers * sum(map(math.prod, model.matrices.values()))
        weights += model.vocabulary * model.width
        attention = 7 * model.layers * model.width * self.tokens
        return self.sequences * self.tokens * ((4 if self.rank else 6) * weights + attention)

    def weights(self, place: Place = None) -> Tree:
        model, normal = self.model, _normals(self.dtype, place)
        ones = partial(jnp.ones, dtype=self.dtype)

        def layer(*depth: int) -> Tree:
            gains = {name: ones((*depth, model.width)) for name in ("attention_gain", "mlp_gain")}
            return gains | {name: normal(*depth, *own) for name, own in model.matrices.items()}

        tables = ("embedding",) if model.is_tied else ("embedding", "head")
        weights = {name: normal(model.vocabulary, model.width) for name in tables}
        return weights | {"gain": ones(model.width), "layers": self._layers(layer)}

    def adapters(self) -> Tree:
        normal = _normals("float32", jnp.asarray)

        def layer(*depth: int) -> Tree:
            return {
                name: (normal(*depth, inputs, self.rank), jnp.zeros((*depth, self.rank, outputs)))
                for name, (inputs, outputs) in self.model.matrices.items()
            }

        return self._layers(layer)

    def text(self) -> jax.Array:
        shape = self.sequences, self.tokens + 1
        return jax.random.randint(jax.random.key(1), shape, 0, self.model.vocabulary)

    def step(self, by_hand: bool, state: Tree, frozen: Tree, text: jax.Array) -> Any:
        """`by_hand` checkpoints each block, and takes the loss in chunks."""

        def loss(tuned: Tree) -> jax.Array:
            weights, adapters = (frozen, tuned) if self.rank else (tuned, None)
            return self._loss(by_hand, weights, adapters, text)

        tuned, moments = state
        value, gradients = jax.value_and_grad(loss)(tuned)
        updates, moments = self.optimizer.update(gradients, moments, tuned)
        return (optax.apply_updates(tuned, updates), moments), value

    def _layers(self, layer: Callable[..., Tree]) -> Tree:
        depth = self.model.layers
        return layer(depth) if self.is_scanned else [layer() for _ in range(depth)]

    def _loss(self, by_hand: bool, weights: Tree, adapters: Tree, text: jax.Array) -> jax.Array:
        block = partial(_block, self.model)
        block = jax.checkpoint(block) if by_hand else block
        x = weights["embedding"][text[:, :-1]].astype(COMPUTE)
        if self.is_scanned:
            x, _ = lax.scan(lambda x, own: (block(x, *own), None), x, (weights["layers"], adapters))
        else:
            for number, own in enumerate(weights["layers"]):
                x = block(x, own, adapters and adapters[number])
        x = _normalised(x, weights["gain"])
        head = weights["embedding" if self.model.is_tied else "head"].astype(COMPUTE)

        def losses(x: jax.Array, labels: jax.Array) -> jax.Array:
            logits = (x @ head.T).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

        if not by_hand:
            return losses(x, text[:, 1:]).mean()
        chunk = min(_TOKENS_IN_CHUNK, self.tokens)
        chunks = x.reshape(-1, chunk, x.shape[-1]), text[:, 1:].reshape(-1, chunk)
        return lax.map(lambda own: jax.checkpoint(losses)(*own), chunks).mean()


def _normals(dtype: str, place: Place) -> Callable[..., Any]:
    """Each array repeats one long series from a start of its own, since drawing billions of
    numbers would take minutes."""
    rng = np.random.default_rng(0)
    series = (_DEVIATION * rng.standard_normal(_PERIOD, np.float32)).astype(jnp.dtype(dtype))

    def normal(*shape: int) -> Any:
        start = rng.integers(_PERIOD)
        return place(np.resize(np.roll(series, start), shape)) if place else jnp.zeros(shape, dtype)

    return normal


def _normalised(x: jax.Array, gain: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return (x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * gain).astype(COMPUTE)


def _rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * _ROPE_BASE ** (-jnp.arange(half) / half)
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(COMPUTE)


def _block(model: Llama, x: jax.Array, own: Tree, adapters: Tree) -> jax.Array:
    def times(x: jax.Array, name: str) -> jax.Array:
        y = x @ own[name].astype(COMPUTE)
        if adapters is None:
            return y
        down, up = (matrix.astype(COMPUTE) for matrix in adapters[name])
        return y + x @ down @ up

    y = _normalised(x, own["attention_gain"])
    query, key, value = (
        times(y, name).reshape(*x.shape[:2], -1, model.width // model.heads)
        for name in ("query", "key", "value")
    )
    kernel: Any = "xla" if jax.default_backend() == "cpu" else "cudnn"
    mixed = jax.nn.dot_product_attention(
        _rotated(query), _rotated(key), value, is_causal=True, implementation=kernel
    )
    x += times(mixed.reshape(x.shape), "merge")
    y = _normalised(x, own["mlp_gain"])
    return x + times(jax.nn.silu(times(y, "gate")) * times(y, "up"), "down")
