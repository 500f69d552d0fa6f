"""`lenet` for one epoch of MNIST, as one writes it in plain JAX. Takes a data folder and a seed."""

import json
import sys
import time

import jax
import numpy as np
import optax
from jax import lax

BATCH = 54
SHAPES = (5, 5, 1, 20), (5, 5, 20, 50), (800, 500), (500, 10)
RATES = {0: 0.06, 200: 0.05, 600: 0.028, 800: 0.006, 1000: 0.001}

Array = jax.Array
Parameters = tuple[list[Array], list[Array]]

schedule = optax.join_schedules(list(map(optax.constant_schedule, RATES.values())), list(RATES)[1:])
optimizer = optax.chain(
    optax.clip_by_global_norm(5),
    optax.add_decayed_weights(5e-4, (True, False)),
    optax.sgd(schedule, 0.9, nesterov=True),
)


def read(folder: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    images = np.fromfile(f"{folder}/mnist_{split}_image.bin", np.uint8, offset=32)
    labels = np.fromfile(f"{folder}/mnist_{split}_label.bin", np.int32, offset=32)
    return images.reshape(-1, 28, 28, 1), labels


def xavier(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    fans = np.prod(shape[:-2]) * sum(shape[-2:])
    return rng.standard_normal(shape, np.float32) * np.float32(np.sqrt(2 / fans))


def logits(parameters: Parameters, images: Array) -> Array:
    (weights, biases), x = parameters, images / 255
    for weight, bias in zip(weights[:2], biases[:2], strict=True):
        x = lax.conv_general_dilated(
            x, weight, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
        )
        x = lax.reduce_window(x + bias, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return jax.nn.relu(x.reshape(len(x), -1) @ weights[2] + biases[2]) @ weights[3] + biases[3]


def step(parameters: Parameters, moments: optax.OptState, images: Array, labels: Array) -> tuple:
    def loss(parameters: Parameters) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            logits(parameters, images), labels
        ).mean()

    value, gradients = jax.value_and_grad(loss)(parameters)
    updates, moments = optimizer.update(gradients, moments, parameters)
    return optax.apply_updates(parameters, updates), moments, value


def main(folder: str, seed: int) -> None:
    rng, (images, labels) = np.random.default_rng(seed), read(folder, "train")
    biases = [np.zeros(shape[-1], np.float32) for shape in SHAPES]
    parameters = jax.tree.map(jax.numpy.array, ([xavier(rng, shape) for shape in SHAPES], biases))
    moments = optimizer.init(parameters)
    jitted = jax.jit(step, donate_argnums=(0, 1))
    jitted.lower(parameters, moments, images[:BATCH], labels[:BATCH]).compile()

    start, losses = time.perf_counter(), []
    for rows in rng.permutation(len(labels))[: len(labels) // BATCH * BATCH].reshape(-1, BATCH):
        parameters, moments, loss = jitted(parameters, moments, images[rows], labels[rows])
        losses.append(loss)
    losses = [float(loss) for loss in losses]
    seconds = time.perf_counter() - start

    images, labels = read(folder, "test")
    predict = jax.jit(lambda parameters, images: logits(parameters, images).argmax(1))
    predicted = np.concatenate([predict(parameters, batch) for batch in np.split(images, 20)])
    print(json.dumps({"train_seconds": seconds, "test_accuracy": (predicted == labels).mean()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
