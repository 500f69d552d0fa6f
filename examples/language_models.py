"""GPT-2 and Llama in plain JAX. Nothing here knows of budgets.

A model is made from its `config.json`. Its weights are a flat dictionary, with the names and
layouts of Hugging Face's checkpoints. A layer with `lora_a` and `lora_b` beside its `weight` has a
low-rank adapter (Hu et al. 2021, https://arxiv.org/abs/2106.09685).
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

HEAD = "lm_head.weight"
ACTIVATIONS = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def model_of(config):
    kind = choice(config, "model_type", ["gpt2", "llama"])
    for setting in "auto_map", "quantization_config", "sliding_window":
        choice(config, setting, [None])
    try:
        return GPT2(config) if kind == "gpt2" else Llama(config)
    except KeyError as error:
        raise ValueError(f"config.json lacks the setting {error}.") from None


def choice(config, setting, implemented, default=None):
    value = config.get(setting, default)
    if value not in list(implemented):
        listed = ", ".join(map(repr, implemented))
        raise ValueError(f"config.json has {setting}={value!r}. This example implements: {listed}.")
    return value


def compute_dtype():
    """GPUs have bfloat16 from Ampere on. Norms, residuals and the loss stay in float32."""
    device = jax.devices()[0]
    is_ampere = device.platform == "gpu" and float(device.compute_capability) >= 8
    return jnp.bfloat16 if is_ampere else jnp.float32


def attention(q, k, v):
    batch, length, _, head_dim = q.shape
    has_kernel = q.dtype == jnp.bfloat16 and head_dim % 8 == 0 and head_dim <= 128
    implementation = "cudnn" if has_kernel else "xla"
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
    return mixed.reshape(batch, length, -1)


class Decoder:
    """What the two architectures share."""

    def logits(self, weights, hidden):
        dtype, head = compute_dtype(), weights[self.embedding if self.is_tied else HEAD]
        return (hidden.astype(dtype) @ head.astype(dtype).T).astype(jnp.float32)

    def linear(self, weights, name, x):
        x = x.astype(compute_dtype())
        matrix = weights[f"{name}.weight"].astype(x.dtype)
        y = x @ (matrix if self.has_inputs_first else matrix.T)
        if f"{name}.lora_a" in weights:
            a, b = weights[f"{name}.lora_a"], weights[f"{name}.lora_b"]
            y += x @ a.astype(x.dtype) @ b.astype(x.dtype)
        if f"{name}.bias" in weights:
            y += weights[f"{name}.bias"].astype(x.dtype)
        return y

    def shapes(self):
        """Of all the weights, by name."""
        shapes = {self.embedding: (self.vocabulary, self.width), **self.other_shapes()}
        if not self.is_tied:
            shapes[HEAD] = (self.vocabulary, self.width)
        for name, (inputs, outputs, has_bias) in self.linear_layers().items():
            shape = (inputs, outputs) if self.has_inputs_first else (outputs, inputs)
            shapes[f"{name}.weight"] = shape
            if has_bias:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes

    def new_adapters(self, rank, rng):
        """For each linear layer but the head. They start out changing nothing."""
        adapters = {}
        for name, (inputs, outputs, _) in self.linear_layers().items():
            adapters[f"{name}.lora_a"] = np.float32(rng.normal(0, inputs**-0.5, (inputs, rank)))
            adapters[f"{name}.lora_b"] = np.zeros((rank, outputs), np.float32)
        return adapters

    def merge_adapters(self, weights, adapters):
        """In place and in NumPy, so that neither the device nor the host holds a second model."""
        for name in self.linear_layers():
            change = np.asarray(adapters[f"{name}.lora_a"]) @ np.asarray(adapters[f"{name}.lora_b"])
            matrix = weights[f"{name}.weight"]
            matrix[:] = matrix + (change if self.has_inputs_first else change.T)


class GPT2(Decoder):
    prefix, embedding, has_inputs_first = "transformer.", "transformer.wte.weight", True

    def __init__(self, config):
        choice(config, "add_cross_attention", [False], False)
        choice(config, "pruned_heads", [{}, None])
        choice(config, "scale_attn_by_inverse_layer_idx", [False], False)
        choice(config, "scale_attn_weights", [True], True)
        self.activate = ACTIVATIONS[choice(config, "activation_function", ACTIVATIONS, "gelu_new")]
        self.vocabulary, self.context = config["vocab_size"], config["n_positions"]
        self.width, self.heads = config["n_embd"], config["n_head"]
        self.inner = config.get("n_inner") or 4 * self.width
        self.blocks = [f"transformer.h.{number}" for number in range(config["n_layer"])]
        self.epsilon = config.get("layer_norm_epsilon", 1e-5)
        self.is_tied = config.get("tie_word_embeddings", True)

    def hidden(self, weights, tokens):
        x = weights[self.embedding][tokens].astype(jnp.float32)
        x += weights["transformer.wpe.weight"][: tokens.shape[1]]
        for block in self.blocks:
            y = self.norm(weights, f"{block}.ln_1", x)
            y = self.linear(weights, f"{block}.attn.c_attn", y)
            q, k, v = (part.reshape(*tokens.shape, self.heads, -1) for part in jnp.split(y, 3, -1))
            x += self.linear(weights, f"{block}.attn.c_proj", attention(q, k, v))
            y = self.norm(weights, f"{block}.ln_2", x)
            y = self.activate(self.linear(weights, f"{block}.mlp.c_fc", y))
            x += self.linear(weights, f"{block}.mlp.c_proj", y)
        return self.norm(weights, "transformer.ln_f", x)

    def norm(self, weights, name, x):
        x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + self.epsilon)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear_layers(self):
        """Each one's inputs, outputs, and whether it has a bias."""
        layers = {}
        for block in self.blocks:
            layers[f"{block}.attn.c_attn"] = self.width, 3 * self.width, True
            layers[f"{block}.attn.c_proj"] = self.width, self.width, True
            layers[f"{block}.mlp.c_fc"] = self.width, self.inner, True
            layers[f"{block}.mlp.c_proj"] = self.inner, self.width, True
        return layers

    def other_shapes(self):
        shapes = {"transformer.wpe.weight": (self.context, self.width)}
        norms = [f"{block}.ln_{number}" for block in self.blocks for number in (1, 2)]
        for name in [*norms, "transformer.ln_f"]:
            shapes[f"{name}.weight"] = shapes[f"{name}.bias"] = (self.width,)
        return shapes


class Llama(Decoder):
    prefix, embedding, has_inputs_first = "model.", "model.embed_tokens.weight", False

    def __init__(self, config):
        self.activate = ACTIVATIONS[choice(config, "hidden_act", ACTIVATIONS, "silu")]
        self.vocabulary, self.context = config["vocab_size"], config["max_position_embeddings"]
        self.width, self.inner = config["hidden_size"], config["intermediate_size"]
        self.heads = config["num_attention_heads"]
        self.key_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or self.width // self.heads
        self.blocks = [f"model.layers.{number}" for number in range(config["num_hidden_layers"])]
        self.epsilon = config.get("rms_norm_eps", 1e-6)
        self.is_tied = config.get("tie_word_embeddings", False)
        self.attention_bias = config.get("attention_bias", False)
        self.mlp_bias = config.get("mlp_bias", False)
        self.frequencies = rotary_frequencies(config, self.head_dim)

    def hidden(self, weights, tokens):
        x = weights[self.embedding][tokens].astype(jnp.float32)
        by_head = (*tokens.shape, -1, self.head_dim)
        for block in self.blocks:
            y = self.norm(weights, f"{block}.input_layernorm", x)
            q = self.linear(weights, f"{block}.self_attn.q_proj", y).reshape(by_head)
            k = self.linear(weights, f"{block}.self_attn.k_proj", y).reshape(by_head)
            v = self.linear(weights, f"{block}.self_attn.v_proj", y).reshape(by_head)
            y = attention(self.rotate(q), self.rotate(k), v)
            x += self.linear(weights, f"{block}.self_attn.o_proj", y)
            y = self.norm(weights, f"{block}.post_attention_layernorm", x)
            gate = self.activate(self.linear(weights, f"{block}.mlp.gate_proj", y))
            y = gate * self.linear(weights, f"{block}.mlp.up_proj", y)
            x += self.linear(weights, f"{block}.mlp.down_proj", y)
        return self.norm(weights, "model.norm", x)

    def norm(self, weights, name, x):
        x *= jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + self.epsilon)
        return x * weights[f"{name}.weight"]

    def rotate(self, x):
        angles = jnp.arange(x.shape[1])[:, None, None] * self.frequencies
        cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        rotated = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(rotated, -1).astype(x.dtype)

    def linear_layers(self):
        queries, keys = self.heads * self.head_dim, self.key_heads * self.head_dim
        layers = {}
        for block in self.blocks:
            layers[f"{block}.self_attn.q_proj"] = self.width, queries, self.attention_bias
            layers[f"{block}.self_attn.k_proj"] = self.width, keys, self.attention_bias
            layers[f"{block}.self_attn.v_proj"] = self.width, keys, self.attention_bias
            layers[f"{block}.self_attn.o_proj"] = queries, self.width, self.attention_bias
            layers[f"{block}.mlp.gate_proj"] = self.width, self.inner, self.mlp_bias
            layers[f"{block}.mlp.up_proj"] = self.width, self.inner, self.mlp_bias
            layers[f"{block}.mlp.down_proj"] = self.inner, self.width, self.mlp_bias
        return layers

    def other_shapes(self):
        shapes = {"model.norm.weight": (self.width,)}
        for block in self.blocks:
            shapes[f"{block}.input_layernorm.weight"] = (self.width,)
            shapes[f"{block}.post_attention_layernorm.weight"] = (self.width,)
        return shapes


def rotary_frequencies(config, head_dim):
    # Since transformers 5, `rope_parameters` holds both `rope_scaling` and `rope_theta`.
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    choice(rope, "partial_rotary_factor", [1, None])
    frequencies = rope.get("rope_theta", 10_000.0) ** -(np.arange(0, head_dim, 2) / head_dim)
    if choice(rope, "rope_type", ["default", "llama3"], rope.get("type", "default")) == "llama3":
        # Waves that turn few times within the original context are slowed, and fast ones are kept.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        bounds = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, bounds, (1 / rope["factor"], 1))
    return frequencies.astype(np.float32)
