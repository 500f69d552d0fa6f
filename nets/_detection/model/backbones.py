"""The networks that a detector is built on, each with its recipe."""

from dataclasses import dataclass

from ..._layers import (
    Chain,
    Conv,
    Dense,
    Deviation,
    Dropout,
    GlobalAverage,
    Layer,
    LocalResponseNorm,
    Pool,
    Relu,
    Residual,
    gaussian,
    he,
)
from ..._models import Recipe

VGG_STAGES = (64, 2), (128, 2), (256, 3), (512, 3), (512, 3)
"""Each stage's channels, and its number of convolutions."""


@dataclass(frozen=True, kw_only=True)
class Backbone:
    trunk: Layer
    """From an image to features at a stride of 16."""
    origin: float
    """Where in the image the first feature is centred, along either axis."""
    proposal_channels: int
    bins: int
    """The side that a region's features are resampled to."""
    head: Layer
    """From a region's resampled features to a vector."""
    recipe: Recipe


def _zf() -> Layer:
    """Zeiler and Fergus, arXiv 1311.2901, in py-faster-rcnn's form."""
    norm, pool = LocalResponseNorm(3, 5e-5, within_channel=True), Pool("max", 3, 2, "CENTRED")
    return Chain(
        Chain(Conv(96, 7, 2, "CENTRED"), Relu(), norm, pool),
        Chain(Conv(256, 5, 2, "CENTRED"), Relu(), norm, pool),
        Chain(Conv(384, 3), Relu(), Conv(384, 3), Relu(), Conv(256, 3), Relu()),
    )


def _vgg16() -> Layer:
    stages = [(Conv(channels, 3), Relu()) * depth for channels, depth in VGG_STAGES]
    pool = Pool("max", 2, 2, "SAME")
    return Chain(*(Chain(*stage, pool) for stage in stages[:-1]), Chain(*stages[-1]))


def _dense_head() -> Layer:
    return Chain(*(Dense(4096, gaussian(0.005)), Relu(), Dropout(0.5)) * 2)


def _resnet_stage(channels: int, stride: int, *, projects: bool = True) -> Layer:
    """Two residual blocks, without batch normalisation, since a batch is one image.

    Pretrained normalisations are folded into the convolutions. Without pretrained weights, a
    block's last convolution starts at zero, which keeps training stable.
    """

    def conv(size: int, stride: int = 1, deviation: Deviation = he) -> Layer:
        return Conv(channels, size, stride, "CENTRED", deviation=deviation)

    def block(stride: int, shortcut: Layer) -> Layer:
        body = Chain(conv(3, stride), Relu(), conv(3, deviation=gaussian(0)))
        return Chain(Residual(body, shortcut), Relu())

    return Chain(block(stride, conv(1, stride) if projects else Chain()), block(1, Chain()))


def _resnet18() -> Layer:
    return Chain(
        Chain(Conv(64, 7, 2, "CENTRED"), Relu(), Pool("max", 3, 2, "CENTRED")),
        _resnet_stage(64, 1, projects=False),
        _resnet_stage(128, 2),
        _resnet_stage(256, 2),
    )


_SGD_RECIPE = Recipe(
    batch_size=1, rate=0.001, schedule="step", warmup=0.05, weight_decay=5e-4, flip=True
)

BACKBONES = {
    "zf": Backbone(
        trunk=_zf(),
        origin=0.5,
        proposal_channels=256,
        bins=6,
        head=_dense_head(),
        recipe=_SGD_RECIPE,
    ),
    "vgg16": Backbone(
        trunk=_vgg16(),
        origin=8,
        proposal_channels=512,
        bins=7,
        head=_dense_head(),
        recipe=_SGD_RECIPE,
    ),
    "resnet18": Backbone(
        trunk=_resnet18(),
        origin=0.5,
        proposal_channels=256,
        bins=7,
        head=Chain(_resnet_stage(512, 2), GlobalAverage()),
        recipe=Recipe(
            batch_size=1,
            # The folded weights differ tenfold in scale, and momentum SGD learns far more slowly.
            solver="adamw",
            rate=1e-4,
            schedule="cosine",
            warmup=0.05,
            weight_decay=0.01,
            clip=10,
            flip=True,
        ),
    ),
}
