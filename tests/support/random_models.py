"""Language models with random weights and a token for each character, in Hugging Face's layout.

`PYTHONPATH=examples python tests/support/random_models.py FOLDER` writes a Llama of 111 million
weights.
"""

import json
import string
import sys
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from language_models import model_of
from safetensors.numpy import save_file

CHARACTERS = ["<s>", "<unk>", *string.printable]
# Of a head's eight frequencies, this keeps one, blends one and slows the others.
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LLAMA = {
    "model_type": "llama",
    "vocab_size": len(CHARACTERS),
    "max_position_embeddings": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "rope_scaling": LLAMA_3,
}
LARGER_LLAMA = LLAMA | {
    "hidden_size": 1024,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
GPT_2 = {
    "model_type": "gpt2",
    "vocab_size": len(CHARACTERS),
    "n_positions": 64,
    "n_embd": 32,
    "n_head": 2,
    "n_layer": 2,
}


def random_weights(config, dtype=np.float32):
    weights = {}
    for name, shape in model_of(config).shapes().items():
        # Unlike a Generator's, this stream is the same in every version of NumPy.
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        is_scale = len(shape) == 1 and name.endswith("weight")
        weights[name] = (is_scale + noise / shape[-1] ** 0.5).astype(dtype)
    return weights


def tokenizer_settings():
    """It starts a sequence as Llama's does, and truncates as some saved tokenizers do."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    vocabulary = {character: number for number, character in enumerate(CHARACTERS)}
    return {
        "version": "1.0",
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": 0, "content": "<s>", "special": True, **flags}],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>"},
        "decoder": {"type": "Fuse"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
    }


def write_model(folder, config, weights=None, shards=1):
    weights = weights or random_weights(config)
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer_settings(),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    places = dict.fromkeys(weights, "model.safetensors")
    if shards > 1:
        places = {name: f"model-{n % shards}.safetensors" for n, name in enumerate(weights)}
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    for file in set(places.values()):
        own = {name: array for name, array in weights.items() if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    return folder


if __name__ == "__main__":
    write_model(Path(sys.argv[1]), LARGER_LLAMA, random_weights(LARGER_LLAMA, jnp.bfloat16), 2)
