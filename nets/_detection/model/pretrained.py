"""A backbone's weights from a safetensors file, by timm's and torchvision's names."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from shoehorn.convert import DataError

from ..._layers import Tree
from .backbones import VGG_STAGES

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = ".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".caffemodel"
_HUB_FILE = "model.safetensors"
# ImageNet's classifier, and the normalisations' counters.
_UNUSED = re.compile(r"(fc|head\.fc|classifier\.6)\.(weight|bias)|.*\.num_batches_tracked")
_EPSILON = 1e-5
_EXAMPLES = {"resnet18": "timm/resnet18.a1_in1k", "vgg16": "timm/vgg16.tv_in1k"}


def absolute_source(source: str) -> str:
    """`--pretrained` as a checkpoint stores it, valid from any working folder."""
    return source if _is_on_hub(source) else str(Path(source).absolute())


def read_pretrained(source: str, network: str, like: Tree) -> Tree:
    """The parameters of the trunk and the head, shaped as those in `like`."""
    if network not in _READERS:
        raise DataError(
            f"timm and torchvision have no {network}, so --pretrained can't name its weights.\n"
            f"Leave the option out, or use {' or '.join(_READERS)}."
        )
    path = _download(source) if _is_on_hub(source) else Path(source)
    if not path.is_file():
        raise DataError(
            f"{source} is not a file.\nGive --pretrained a safetensors file, or a name on the "
            f"model hub such as {_EXAMPLES[network]}."
        )
    # The containers are new, so the readers may fill them in.
    parameters = jax.tree.map(lambda leaf: leaf, {part: like[part] for part in ("trunk", "head")})
    try:
        with safe_open(path, "numpy") as file:
            weights = _Weights(file, source, network)
            _READERS[network](weights, parameters)
    except SafetensorError:
        raise DataError(
            f"{source} is cut short, or is not a safetensors file.\nFetch it again. PyTorch's own "
            "files can be converted with safetensors.torch.save_file."
        ) from None
    weights.check_all_read()
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(parameters)):
        raise DataError(f"{source} gives weights that are NaN or infinite.\nName another file.")
    return parameters


def _is_on_hub(source: str) -> bool:
    looks_like_file = source.lower().endswith(_FILE_SUFFIXES) or Path(source).exists()
    return bool(_HUB_NAME.fullmatch(source)) and not looks_like_file


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise DataError(
            f"{name} is no file here, and fetching it from the model hub needs huggingface-hub.\n"
            'Run pip install ".[hub]" in Shoehorn\'s folder, or name a safetensors file.'
        ) from None
    try:
        return Path(hf_hub_download(name, _HUB_FILE))
    # Its errors include those of whichever HTTP client its version uses.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(
            f"{name} is no file here, and its {_HUB_FILE} can't be fetched from the model hub: "
            f"{reason}.\nCheck the name and the connection, or name a safetensors file."
        ) from None


class _Weights:
    """An open safetensors file, which tracks the tensors that haven't been read."""

    def __init__(self, file: Any, source: str, network: str) -> None:
        self._file, self._source, self._network = file, source, network
        self.unread = set(file.keys())

    def read(self, name: str, *shapes: tuple[int, ...]) -> NDArray[np.float32]:
        """Reads a tensor that has any of these shapes, and reshapes it to the first."""
        if name not in self.unread:
            raise self._mismatch_error(f"it has no {name}")
        self.unread.remove(name)
        tensor = self._file.get_slice(name)
        if (shape := tuple(tensor.get_shape())) not in shapes:
            raise self._mismatch_error(f"its {name} has the shape {shape}, and not {shapes[0]}")
        if (kind := tensor.get_dtype()) not in ("F16", "BF16", "F32", "F64"):
            raise self._mismatch_error(f"its {name} is quantised to {kind}")
        return self._file.get_tensor(name).astype(np.float32, copy=False).reshape(shapes[0])

    def kernel(self, name: str, like: Tree) -> NDArray[np.float32]:
        """Reads a convolution's kernel, from PyTorch's OIHW order into HWIO."""
        height, width, inputs, outputs = like.shape
        return self.read(name, (outputs, inputs, height, width)).transpose(2, 3, 1, 0).copy()

    def check_all_read(self) -> None:
        if extra := sorted(name for name in self.unread if not _UNUSED.fullmatch(name)):
            raise self._mismatch_error(f"it also has {extra[0]}")

    def _mismatch_error(self, reason: str) -> DataError:
        return DataError(
            f"{self._source} doesn't hold the weights of {self._network}: {reason}.\n"
            f"Name timm's or torchvision's, such as {_EXAMPLES[self._network]}."
        )


def _read_resnet18(weights: _Weights, parameters: Tree) -> None:
    """Fills in the parameters, with each batch normalisation folded into its convolution."""

    def fold(layer: Tree, conv: str, norm: str) -> None:
        kernel = weights.kernel(f"{conv}.weight", layer["weight"])
        scale, bias, mean, variance = (
            weights.read(f"{norm}.{part}", layer["bias"].shape)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        factor = scale / np.sqrt(variance + _EPSILON)
        layer.update(weight=kernel * factor, bias=bias - mean * factor)

    stem, *stages = parameters["trunk"]
    fold(stem[0], "conv1", "bn1")
    for number, stage in enumerate([*stages, parameters["head"][0]], 1):
        for place, ((body, shortcut), _) in enumerate(stage):
            block = f"layer{number}.{place}"
            fold(body[0], f"{block}.conv1", f"{block}.bn1")
            fold(body[2], f"{block}.conv2", f"{block}.bn2")
            if shortcut:
                fold(shortcut, f"{block}.downsample.0", f"{block}.downsample.1")


def _read_vgg16(weights: _Weights, parameters: Tree) -> None:
    # PyTorch's numbers count the ReLUs and the pooling too, which have no arrays.
    for number, layer in enumerate(layer for stage in parameters["trunk"] for layer in stage):
        if layer:
            layer["weight"] = weights.kernel(f"features.{number}.weight", layer["weight"])
            layer["bias"] = weights.read(f"features.{number}.bias", layer["bias"].shape)

    is_timm = "pre_logits.fc1.weight" in weights.unread
    names = ("pre_logits.fc1", "pre_logits.fc2") if is_timm else ("classifier.0", "classifier.3")
    channels = VGG_STAGES[-1][0]
    for name, layer in zip(names, filter(None, parameters["head"]), strict=True):
        inputs, outputs = layer["weight"].shape
        side = round((inputs / channels) ** 0.5)
        # timm keeps them as convolutions, and both flatten the channels first.
        weight = weights.read(f"{name}.weight", (outputs, channels, side, side), (outputs, inputs))
        layer["weight"] = weight.transpose(2, 3, 1, 0).copy().reshape(inputs, outputs)
        layer["bias"] = weights.read(f"{name}.bias", (outputs,))
        channels = outputs


_READERS: dict[str, Callable[[_Weights, Tree], None]] = {
    "resnet18": _read_resnet18,
    "vgg16": _read_vgg16,
}
