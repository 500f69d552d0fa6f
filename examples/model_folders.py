"""Reads and writes models as Hugging Face lays them out, with NumPy arrays for weights."""

import json
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from language_models import HEAD
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

CONFIG, WEIGHTS = "config.json", "model.safetensors"
COPIED = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
]
SAVED = {CONFIG, WEIGHTS, *COPIED}
# transformers reads `format`. The other entry tells a later run that it may replace the file.
METADATA = {"format": "pt", "tuned_with": "shoehorn"}
# Older checkpoints have attention masks and rotary frequencies among their weights.
BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")


def find(source, name):
    """A file of a folder, or of a model on the hub. None if there is no such file."""
    if Path(source).is_dir():
        path = Path(source, name)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(source, name))
    except EntryNotFoundError:
        return None
    except Exception as error:  # Each version of the client has other classes.
        reason = " ".join(str(error).split())
        raise ValueError(f"{source} is no folder, and the hub can't give it: {reason}") from None


def read(source, name, parse):
    path = find(source, name)
    if not path:
        raise ValueError(f"Found no {name} for {source}. Check the name, and the connection.")
    try:
        return parse(path)
    except Exception as error:  # tokenizers raises no subclass.
        raise ValueError(f"{path} can't be read: {error}") from None


def read_json(path):
    return dict(json.loads(path.read_bytes()))


def read_tokenizer(path):
    settings = read_json(path) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    # From tokenizers 1.0 on, only a compiled one encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def read_arrays(path):
    # A mapped file would be in memory beside the arrays.
    arrays = load_file(path, backend="pread")
    return {name: array for name, array in arrays.items() if not BUFFER.search(name)}


def read_weights(source, model):
    """In the types that the files have, and checked against the model's shapes."""
    files, index = [WEIGHTS], f"{WEIGHTS}.index.json"
    if not find(source, WEIGHTS) and find(source, index):
        files = read(source, index, lambda path: set(read_json(path)["weight_map"].values()))
    weights = {}
    for file in sorted(files):
        for name, array in read(source, file, read_arrays).items():
            weights[name if name.startswith((model.prefix, HEAD)) else model.prefix + name] = array

    if model.is_tied and HEAD in weights:
        head = weights.pop(HEAD)
        if not np.array_equal(head, weights.setdefault(model.embedding, head)):
            raise ValueError(f"{source} has a head of its own, but its {CONFIG} ties the head.")
    expected, found = model.shapes(), {name: array.shape for name, array in weights.items()}
    for name in expected | found:
        if expected.get(name) != found.get(name):
            raise ValueError(
                f"{source} doesn't match its {CONFIG}: {name} is {found.get(name, 'absent')}, "
                f"and should be {expected.get(name, 'absent')}."
            )
    return weights


def check_replaceable(folder, source):
    """A model is saved only where nothing is, or over one that an earlier run saved."""
    if folder.resolve() == Path(source).resolve():
        raise ValueError(f"Saving to {folder} would replace the model itself. Give another --out.")
    if not folder.exists() and not folder.is_symlink():
        return
    with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, "numpy") as file:
        has_other_files = {path.name for path in folder.iterdir()} - SAVED
        if file.metadata() == METADATA and not has_other_files and not folder.is_symlink():
            return
    raise ValueError(f"{folder} holds something that no run saved there. Give another --out.")


def save(folder, config, weights, copied):
    """An earlier model stays until the new one is whole."""
    weights = {name: np.ascontiguousarray(array) for name, array in weights.items()}
    dtype = max(weights.values(), key=np.size).dtype.name
    with tempfile.TemporaryDirectory(prefix="saving-", dir=folder.parent) as temporary:
        new = Path(temporary)
        for path in copied:
            shutil.copyfile(path, new / path.name)
        config = config | {"dtype": dtype, "torch_dtype": dtype}
        (new / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        save_file(weights, new / WEIGHTS, METADATA)
        shutil.copymode(new / CONFIG, new / WEIGHTS)  # safetensors lets only the owner read it.
        folder.mkdir(exist_ok=True)
        for name in SAVED:
            if (new / name).exists():
                (new / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
